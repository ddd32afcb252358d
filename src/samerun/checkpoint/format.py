"""One checkpoint on disk: `state.json`, a safetensors file per rank, and the manifest."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from samerun.checkpoint import sealed
from samerun.checkpoint.codec import Snapshot, decode

STATE = "state.json"
# Tensors have flat names that no layout changes, so torch's distributed checkpointer can reshard them.
TENSORS = "tensors-00000.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was whole when it was opened or written."""

    path: Path
    step: int
    best_step: int | None
    permanent: bool
    checksum: str

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls._of(path, sealed.verify(path))

    @classmethod
    def write(cls, path: Path, snapshot: Snapshot, step: int, best_step: int | None, permanent: bool) -> "Checkpoint":
        with sealed.publishing(path, step=step, best_step=best_step, permanent=permanent) as staging:
            save_file(snapshot.tensors, staging / TENSORS)
            (staging / STATE).write_text(json.dumps(snapshot.tree, allow_nan=False), encoding="utf-8")
        return cls._of(path, sealed.read_manifest(path))

    def section(self, name: str) -> Any:
        """One part of the saved state. Only its own tensors are read."""
        tree = json.loads((self.path / STATE).read_bytes())
        with safe_open(self.path / TENSORS, framework="pt") as file:

            @functools.cache
            def fetch(key: str) -> torch.Tensor:
                return torch.clone(file.get_tensor(key))  # off the mapped file, which will be pruned

            return decode(tree[name], fetch)

    @classmethod
    def _of(cls, path: Path, manifest: sealed.Manifest) -> "Checkpoint":
        return cls(path, manifest["step"], manifest["best_step"], manifest["permanent"], manifest["checksum"])
