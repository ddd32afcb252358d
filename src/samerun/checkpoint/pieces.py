"""The tensors of a checkpoint. Each rank writes its pieces to a file, and any layout can read from those.

The files are safetensors with the offsets that torch's distributed checkpointer gives them, so it reads them too.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from samerun.parallel import shards

_OFFSETS_IN, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


class Piece(NamedTuple):
    values: torch.Tensor
    offsets: tuple[int, ...]  # of its first element in the unsharded tensor

    @property
    def box(self) -> shards.Box:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.values.shape, strict=True))


def write(pieces: Mapping[str, Piece], path: Path) -> None:
    offsets = {name: {_OFFSETS: piece.offsets} for name, piece in pieces.items()}
    has_parts = any(any(piece.offsets) for piece in pieces.values())
    metadata = {_OFFSETS_IN: json.dumps(offsets)} if has_parts else None
    save_file({name: piece.values for name, piece in pieces.items()}, path, metadata)


class Pieces:
    """The tensors in a checkpoint's files. They are memory-mapped, so only what is asked for is read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[Piece]] = {}
        for path in paths:
            with safe_open(path, framework="pt") as file:
                offsets = json.loads((file.metadata() or {}).get(_OFFSETS_IN, "{}"))
                for name in file.keys():  # noqa: SIM118
                    values = file.get_tensor(name)
                    start = offsets[name][_OFFSETS] if offsets else [0] * values.ndim
                    self._pieces.setdefault(name, []).append(Piece(values, tuple(start)))

    def read(self, name: str, like: torch.Tensor | None = None) -> torch.Tensor:
        """A copy: this rank's part if `like` is sharded and has the same shape, and else the whole."""
        boxes = [piece.box for piece in self._pieces[name]]
        shape = tuple(max(span.stop for span in spans) for spans in zip(*boxes, strict=True))
        if like is None or not shards.is_sharded(like) or like.shape != shape:
            return self._read_box(name, tuple(slice(0, size) for size in shape))
        return shards.from_local(like, self._read_box(name, shards.box(like)).reshape(shards.local(like).shape))

    def mapped(self, name: str, scratch: Path) -> torch.Tensor:
        """The whole tensor, on disk rather than in memory. Several pieces are joined in a file under `scratch`."""
        if len(self._pieces[name]) == 1:
            return self._pieces[name][0].values
        path = scratch / f"{len(list(scratch.iterdir()))}.safetensors"
        save_file({name: self.read(name)}, path)
        return load_file(path)[name]

    def _read_box(self, name: str, box: shards.Box) -> torch.Tensor:
        pieces = self._pieces[name]
        result = pieces[0].values.new_empty([span.stop - span.start for span in box])
        for piece in pieces:
            common = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, piece.box, strict=True)]
            if all(start < stop for start, stop in common):
                result[_within(box, common)] = piece.values[_within(piece.box, common)]
        return result


def _within(box: shards.Box, spans: list[tuple[int, int]]) -> shards.Box:
    return tuple(
        slice(start - outer.start, stop - outer.start) for outer, (start, stop) in zip(box, spans, strict=True)
    )
