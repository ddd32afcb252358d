"""One checkpoint on disk: `state.json`, a safetensors file per rank, and the manifest."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import ConfigError, listing
from samerun.base.files import writing
from samerun.checkpoint import pieces, sealed
from samerun.checkpoint.codec import Snapshot, decode
from samerun.parallel.peers import ALONE, Peers

STATE = "state.json"


class Needs(NamedTuple):
    """What pruning must keep because of a checkpoint. These fields are stored in its manifest."""

    best_step: int | None
    permanent: bool
    anchors: Sequence[int] = ()  # the steps that a rollback may return to

    @classmethod
    def of(cls, manifest: sealed.Manifest) -> "Needs":
        return cls(manifest["best_step"], manifest["permanent"], manifest.get("anchors", []))

    @property
    def steps(self) -> set[int]:
        return {step for step in (self.best_step, *self.anchors) if step is not None}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that was complete and undamaged when it was opened or written."""

    path: Path
    step: int
    needs: Needs
    checksum: str
    tensor_files: tuple[str, ...]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls._of(path, sealed.verify(path))

    @classmethod
    def write(cls, path: Path, snapshot: Snapshot, step: int, needs: Needs, peers: Peers = ALONE) -> "Checkpoint":
        """A collective. Each rank writes its own file, and rank 0 writes the manifest once all are on disk."""
        staging, own_file = sealed.staging_for(path), f"tensors-{peers.rank:05d}.safetensors"
        synced: dict[str, sealed.Entry] = {}

        def write_own() -> tuple[str, sealed.Entry, dict[str, int]]:
            with writing(path):
                pieces.write(snapshot.pieces, staging / own_file)
                written = {name: piece.values.numel() for name, piece in snapshot.pieces.items()}
                return own_file, sealed.sync_and_hash(staging / own_file), written

        def seal() -> Checkpoint:
            _require_complete(snapshot, [written for _, _, written in shares])
            with writing(path):
                (staging / STATE).write_text(json.dumps(snapshot.tree, allow_nan=False), encoding="utf-8")
            publication.close()
            return cls._of(path, sealed.read_manifest(path))

        with ExitStack() as publication:
            publishing = sealed.publishing(path, synced, step=step, **needs._asdict())
            peers.from_first("the start of a checkpoint", lambda: publication.enter_context(publishing))
            shares = peers.gather_results("the files of a checkpoint", write_own)
            synced.update((name, entry) for name, entry, _ in shares)
            return peers.from_first("the manifest of a checkpoint", seal)

    def section(self, name: str, like: Any = None) -> Any:
        """One part of the saved state. Of a tensor that is sharded in `like`, only this rank's part is read."""
        return decode(self._tree()[name], functools.cache(self._pieces().read), like)

    def has_section(self, name: str) -> bool:
        return name in self._tree()

    def mapped_section(self, name: str, scratch: Path) -> Any:
        """Like `section`, with unsharded, memory-mapped tensors. They are valid while `scratch` exists."""
        mapped = functools.cache(functools.partial(self._pieces().mapped, scratch=scratch))
        return decode(self._tree()[name], lambda key, like: mapped(key))

    def _tree(self) -> Any:
        return json.loads((self.path / STATE).read_bytes())

    def _pieces(self) -> pieces.Pieces:
        return pieces.Pieces(self.path / name for name in self.tensor_files)

    @classmethod
    def _of(cls, path: Path, manifest: sealed.Manifest) -> "Checkpoint":
        files = tuple(name for name in manifest["files"] if name.endswith(".safetensors"))
        return cls(path, manifest["step"], Needs.of(manifest), manifest["checksum"], files)


def _require_complete(snapshot: Snapshot, shares: list[dict[str, int]]) -> None:
    written: Counter[str] = Counter()
    for share in shares:
        written.update(share)
    if gaps := [name for name, size in snapshot.sizes.items() if name not in written or written[name] != size]:
        raise ConfigError(
            f"Cannot save {listing(gaps, most=3)}: the ranks' shards do not cover the whole tensor. "
            "Every rank must have the same sharded tensors in its state, and save at the same step."
        )
