"""Printing. Text from users' files is shown as text, on any terminal and in any locale."""

import sys
from collections.abc import Mapping
from typing import Any, TextIO

from samerun.tracking.logs import printable


def show(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def rows(values: Mapping[str, Any], indent: str = "") -> str:
    """Names and values in two columns."""
    width = max(map(len, values), default=0)
    return "\n".join(f"{indent}{name:<{width}}  {number(value)}".rstrip() for name, value in values.items())


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
