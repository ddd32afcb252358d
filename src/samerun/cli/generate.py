"""`samerun generate`."""

from collections.abc import Sequence
from pathlib import Path

from samerun.cli.output import show
from samerun.experiments.generating import answer
from samerun.experiments.writer import Writer
from samerun.parallel.world import join
from samerun.readers import changes
from samerun.readers.conversations.prompts import find_files


def generate_command(
    model: str, overrides: Sequence[str], weights: str | None, recipe: str | None, data: Path, out: Path
) -> None:
    join()
    with changes.recording():
        find_files([data])  # a wrong path is told before the model loads
    answer(Writer(model, overrides, weights, recipe), data, out)
    show(f"Wrote {out}")
