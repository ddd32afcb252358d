"""The icosahedral grid, its convolution, and the segment recipe on the globe."""

from pathlib import Path

import numpy as np
import pictures
import pytest
import scipy.sparse.csgraph
import scipy.spatial
import torch
import toys
from processes import refuse, succeed

import samerun as sr
from samerun.recipes.segment import icosahedron, signals
from samerun.recipes.segment.config import Model
from samerun.recipes.segment.unet import ChebyshevConvolution, SphereUNet, Stencil

EXAMPLE = Path(__file__).parents[2] / "examples" / "storms.yaml"


def test_unread_arrays_missing_values_and_resampling_are_noted():
    Path("maps").mkdir(), Path("maps/about.pdf").touch()
    data = np.ones((3, 16, 32, 2))
    data[0, :2, 0] = np.nan
    np.savez("maps/a.npz", Data=data, labels=np.arange(3 * 16 * 32).reshape(3, 16, 32) % 2, weights=data)
    assert pictures.noted("segment", "data.train=maps") == [
        "Files left out, since they are not .npz: 1 (maps/about.pdf)",
        "Files whose array 'weights' is not read: 1 (maps/a.npz)",
        "NaN or infinite values read as their channel's mean: 4 (first: maps/a.npz)",
        "Maps resampled to the 642 vertices of level 3: 3 (first: maps/a.npz)",
    ]


def laplacian_from_scipy(level):
    """Of the edges of the convex hull, which knows nothing of how the grid was made."""
    vertices = icosahedron.grid(level).vertices
    faces, adjacent = scipy.spatial.ConvexHull(vertices).simplices, np.zeros((len(vertices),) * 2)
    adjacent[faces, np.roll(faces, 1, axis=1)] = 1
    return scipy.sparse.csgraph.laplacian(np.maximum(adjacent, adjacent.T), normed=True)


@pytest.mark.parametrize(("level", "count"), list(enumerate([12, 42, 162, 642, 2562, 10242])))
def test_the_grid_has_the_right_counts_and_starts_with_the_level_below(level, count):
    vertices, faces, edges = icosahedron.grid(level)
    assert (len(np.unique(vertices.round(9), axis=0)), len(edges), len(faces)) == (count, 30 * 4**level, 20 * 4**level)
    assert np.bincount(edges.flatten()).tolist() == [5] * 12 + [6] * (count - 12)
    np.testing.assert_allclose(icosahedron.points_at(*icosahedron.coordinates(level)), vertices, atol=1e-7)
    coarse = icosahedron.grid(max(level - 1, 0)).vertices
    np.testing.assert_array_equal(vertices[: len(coarse)], coarse)


@pytest.mark.parametrize("level", range(4))
def test_the_laplacian_is_scipys_and_the_convolution_a_chebyshev_polynomial_of_it(level):
    values, vectors = np.linalg.eigh(laplacian_from_scipy(level))
    assert values[0] == pytest.approx(0, abs=1e-9)
    assert values[-1] <= icosahedron.LARGEST_EIGENVALUE
    sr.seed(0)
    convolution, x = ChebyshevConvolution(1, 1, terms=4), torch.randn(len(values), 1, 1)
    response = np.polynomial.chebyshev.chebval(values / 0.75 - 1, convolution.mix.weight[0].tolist())
    expected = vectors @ (response * (vectors.T @ x.numpy()[:, 0, 0])) + convolution.mix.bias.item()
    found = convolution(x, Stencil(*icosahedron.scaled_laplacian(level)))
    np.testing.assert_allclose(found.detach()[:, 0, 0], expected, atol=1e-5)


def test_the_convolution_and_the_whole_u_net_commute_with_all_sixty_rotations():
    Rotation, corners = scipy.spatial.transform.Rotation, icosahedron.grid(0)
    edges = [*corners.edges, *corners.edges[:, ::-1]]  # a rotation for each edge that the first can be laid on
    vertices = icosahedron.grid(2).vertices
    sr.seed(0)
    x, model = torch.randn(1, 2, 162), SphereUNet(2, 3, Model(depth=3, width=4, kernel_size=3), level=2)
    convolution, laplacian = ChebyshevConvolution(2, 3, terms=4), model.laplacians[0]
    layers = [model, lambda x: convolution(x.permute(2, 0, 1), laplacian).permute(1, 2, 0)]
    orders = set()
    for edge in edges:
        turned = Rotation.align_vectors(corners.vertices[edge], corners.vertices[edges[0]])[0].apply(vertices)
        order = icosahedron.nearest(vertices, turned)
        np.testing.assert_allclose(vertices[order], turned, atol=1e-9)
        orders.add(tuple(order))
        for layer in layers:
            torch.testing.assert_close(layer(x[:, :, order]), layer(x)[:, :, order], rtol=0, atol=1e-4)
    assert len(orders) == 60
    shuffled = torch.randperm(162)
    assert not torch.allclose(model(x[:, :, shuffled]), model(x)[:, :, shuffled], atol=0.01)


def weather(points):
    """A smooth signal of two channels, and its classes."""
    return np.stack([points[..., 0], points[..., 1] * points[..., 2]], axis=-1), np.digitize(
        points[..., 0], [-0.3, 0.4]
    )


def forms():
    x, y = weather(icosahedron.grid(3).vertices)
    (north, east), order = icosahedron.coordinates(3), np.random.RandomState(0).permutation(642)
    lat, lon = np.linspace(-90, 90, 181), np.arange(-180, 180.0)
    on_a_map = weather(icosahedron.points_at(lat[:, None], lon))
    by_default = weather(icosahedron.points_at(np.arange(89.5, -90, -1)[:, None], np.arange(360.0)))
    return {
        "indices": {"data": x, "labels": y},
        "one-hot, channels first": {"data": x.T, "labels": np.eye(3)[y].T},
        "a stack": {"x": x[None], "y": np.eye(3, dtype=bool)[y][None]},
        "another order": {"data": x[order], "labels": y[order], "lat": north[order], "lon": east[order]},
        "a map": {"data": on_a_map[0], "labels": on_a_map[1], "lat": lat, "lon": lon},
        "a map from the north": {"data": by_default[0], "labels": by_default[1]},
    }


@pytest.mark.parametrize("form", forms())
def test_every_form_of_array_gives_the_signal_at_the_vertices_and_takes_labels_back(form):
    arrays, (x, y) = forms()[form], weather(icosahedron.grid(3).vertices)
    np.savez("one.npz", **arrays)
    found, is_map = signals.read(Path("one.npz"), 3, needs_labels=True), "map" in form
    np.testing.assert_allclose(found.inputs[0], x, atol=0.01 if is_map else 1e-6)
    assert (found.labels[0] == y).mean() >= (0.99 if is_map else 1)
    if "labels" in arrays and "one-hot" not in form:
        assert (found.as_in_the_file(y[None]) == arrays["labels"]).mean() >= (0.95 if is_map else 1)


def write_globes():
    Path("globes").mkdir()
    for number in range(9):
        x, y = weather(scipy.spatial.transform.Rotation.random(rng=number).apply(icosahedron.grid(2).vertices))
        x[number] = np.nan
        np.savez(f"globes/{number}.npz", data=x, labels=10 * y)
    return "data.train=globes"


def test_it_is_the_same_run_however_it_is_run(monkeypatch):
    pictures.assert_same_however_it_is_run(["segment", write_globes(), "data.valid_fraction=0.3"], monkeypatch)


def test_the_example_warms_up_decays_in_steps_and_on_a_plateau_and_stops_early_on_one_class():
    words = [write_globes(), "data.class_names.10=cyclone", "model.width=8", "train.batch_size=1"]
    outcome = succeed(
        "train",
        EXAMPLE,
        *words,
        "handlers.early_stopping.min_delta=0.01",
        "handlers.reduce_on_plateau.threshold=0.01",
        "run_dir=run",
    )
    rates = toys.curve("run", "lr")
    assert rates[:9] == pytest.approx([*np.arange(1, 9) / 800, 0.01])
    assert "valid/ap/cyclone is on a plateau" in outcome.err
    assert "Stopping early: valid/ap/cyclone" in outcome.err
    assert max(toys.curve("run", "valid/ap/cyclone")) > 0.9
    succeed("predict", "run", "--data", "globes", "--out", "out")
    assert (np.load("out/4.npz")["labels"] == np.load("globes/4.npz")["labels"]).mean() > 0.85


def test_the_built_in_data_says_that_it_is_generated():
    outcome = succeed("train", "segment", "train.steps=1", "model.width=4", "run_dir=run")
    assert "not real weather" in outcome.err
    assert toys.curve("run", "valid/ap/river")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": np.zeros((100, 2)), "labels": np.zeros(100)}, "12, 42, 162"),
        ({"data": np.zeros((162, 2))}, "its classes labels"),
        ({"data": np.zeros((162, 2)), "labels": np.zeros(42)}, "do not fit its data"),
        ({"data": np.zeros((162, 3)), "labels": np.zeros(162)}, "has 3 channels"),
        ({"data": np.zeros((20, 162)), "labels": np.ones((20, 162))}, "data[..., None]"),
        ({"data": np.zeros((3, 4, 2)), "labels": np.zeros((3, 4)), "lat": [-1, 0, 1], "lon": range(4)}, "in degrees"),
        ({"data": np.array([{}]), "labels": np.zeros(162)}, "of plain arrays"),
    ],
)
def test_a_bad_file_is_named(arrays, message):
    words = write_globes()
    np.savez("globes/odd.npz", **arrays)
    said = refuse("train", "segment", words)
    assert ("odd.npz" in said, message in said) == (True, True), said
