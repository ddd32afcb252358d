"""Printing. Control characters in users' data are escaped, and any locale works."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from samerun.base.errors import NonFiniteError, SamerunError, SpikeError, StorageError
from samerun.parallel.place import rank
from samerun.tracking import logs


def show(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """What goes to standard output comes from rank 0 alone."""
    if stream is None and rank():
        return
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(logs.printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)


def reporting_errors(work: Callable[[], object]) -> int:
    """Runs `work` and returns the exit status. A samerun error is printed once, however many ranks raise it."""
    try:
        with logs.to_terminal("info", rank()):
            work()
    except SamerunError as error:
        world = sys.modules.get("samerun.parallel.world")  # only loaded if this is a command that needs torch
        if world is None or world.joined().is_first_to_say(str(error)):
            show(f"Error: {error}", sys.stderr)
        return 1 if isinstance(error, NonFiniteError | SpikeError | StorageError) else 2
    return 0


def rows(values: Mapping[str, Any], indent: str = "") -> str:
    """Names and values in two columns."""
    width = max(map(len, values), default=0)
    lines = (f"{indent}{name:<{width}}  {_cell(value, len(indent) + width + 2)}" for name, value in values.items())
    return "\n".join(map(str.rstrip, lines))


def _cell(value: Any, column: int) -> str:
    """A matrix has a line for each row."""
    if not (isinstance(value, list) and value and isinstance(value[0], list)):
        return number(value)
    width = max(len(number(entry)) for row in value for entry in row)
    return f"\n{' ' * column}".join(" ".join(number(entry).rjust(width) for entry in row) for row in value)


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
