"""The icosahedral grid. Each level has the vertices of the one before, and then the midpoint of each of its edges."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

Array = np.ndarray
Sparse = tuple[Array, Array]  # a matrix, as the columns and the values of each row; a value of 0 is padding

# No eigenvalue of the normalised Laplacian is above this, since every edge is in two triangles.
LARGEST_EIGENVALUE = 1.5


class Grid(NamedTuple):
    vertices: Array  # on the unit sphere
    faces: Array
    edges: Array  # each with its lower vertex first, and sorted


def vertex_count(level: int) -> int:
    return int(10 * 4**level + 2)


def level_of(count: int) -> int | None:
    return next((level for level in range(12) if vertex_count(level) == count), None)


@functools.cache
def grid(level: int) -> Grid:
    vertices, faces = _subdivided(grid(level - 1)) if level else _icosahedron()
    return Grid(vertices, faces, np.unique(_sides(faces), axis=0))


def coordinates(level: int) -> tuple[Array, Array]:
    """The latitude and the longitude of each vertex, in degrees."""
    x, y, z = grid(level).vertices.T
    return np.degrees(np.arcsin(z.clip(-1, 1))), np.degrees(np.arctan2(y, x)) % 360


def points_at(latitudes: Array, longitudes: Array) -> Array:
    north, east = np.broadcast_arrays(np.radians(latitudes), np.radians(longitudes))
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)


def nearest(candidates: Array, points: Array) -> Array:
    """For each of `points`, the index of the closest candidate."""
    from sklearn.neighbors import KDTree

    found: Array = KDTree(candidates).query(points.reshape(-1, 3), return_distance=False)
    return found.reshape(points.shape[:-1])


def scaled_laplacian(level: int) -> Sparse:
    """The normalised Laplacian, I - D^-1/2 A D^-1/2, with its eigenvalues moved to between -1 and 1."""
    columns, is_neighbour = _neighbourhoods(level)
    degrees = is_neighbour.sum(1)
    laplacian = is_neighbour / -np.sqrt(degrees[:, None] * degrees[columns])
    laplacian[:, 0] = 1
    scaled = 2 * laplacian / LARGEST_EIGENVALUE
    scaled[:, 0] -= 1
    return columns, scaled


def pooling(level: int) -> Sparse:
    """To the level below: a mean of each vertex and the midpoints around it, which it shares with a neighbour."""
    columns, is_neighbour = (each[: vertex_count(level - 1)] for each in _neighbourhoods(level))
    weights = is_neighbour / 2
    weights[:, 0] = 1
    return columns, weights / weights.sum(1, keepdims=True)


def unpooling(level: int) -> Sparse:
    """From the level below: a midpoint is the mean of the ends of its edge."""
    kept = np.arange(vertex_count(level - 1))
    columns = np.concatenate([np.stack([kept, kept], axis=1), grid(level - 1).edges])
    return columns, np.full(columns.shape, 0.5)


def _neighbourhoods(level: int) -> Sparse:
    """Each vertex itself and then its five or six neighbours, and which entries are those."""
    edges, count = grid(level).edges, vertex_count(level)
    starts, ends = np.unique(np.concatenate([edges, edges[:, ::-1]]), axis=0).T
    columns = np.tile(np.arange(count)[:, None], 7)
    columns[starts, 1 + np.arange(len(starts)) - np.searchsorted(starts, starts)] = ends
    return columns, columns != columns[:, :1]


def _icosahedron() -> tuple[Array, Array]:
    """The north pole, a ring of five from longitude 0, a ring of five from longitude 36, and the south pole."""
    ring = np.degrees(np.arctan(0.5))
    latitudes, longitudes = [90, *[ring] * 5, *[-ring] * 5, -90], [0, *range(0, 360, 72), *range(36, 360, 72), 0]
    vertices = points_at(np.array(latitudes), np.array(longitudes))
    are_close = vertices @ vertices.T > 0.4
    triples = itertools.combinations(range(12), 3)
    return vertices, np.array([each for each in triples if are_close[np.ix_(each, each)].all()])


def _subdivided(coarse: Grid) -> tuple[Array, Array]:
    midpoints = coarse.vertices[coarse.edges].sum(1)
    midpoints /= np.linalg.norm(midpoints, axis=1, keepdims=True)
    edge_of_side = np.unique(_sides(coarse.faces), axis=0, return_inverse=True)[1]
    (a, b, c), (ab, bc, ca) = coarse.faces.T, len(coarse.vertices) + edge_of_side.reshape(-1, 3).T
    faces = np.concatenate([np.stack(each, 1) for each in ((a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca))])
    return np.concatenate([coarse.vertices, midpoints]), faces


def _sides(faces: Array) -> Array:
    return np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
