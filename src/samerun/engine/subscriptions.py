"""A handler bound to an event, and the handle that takes it off again."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from samerun.base.errors import ConfigError
from samerun.engine.events import EventFilter, Phase


@dataclass(frozen=True, eq=False)
class Subscription:
    handler: Callable[..., Any]
    event_filter: EventFilter | None
    takes_engine: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    phase: Phase


class Handle:
    """Removes a handler on `remove()`, or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def takes_engine(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `handler` has room for the engine before `args`. Refuses one that fits neither way."""
    if not callable(handler):
        raise TypeError(f"A handler must be callable, not {handler!r}.")
    try:
        signature = inspect.signature(handler)
    except ValueError:  # some built-in functions do not tell
        return True
    for leading in ((None,), ()):
        try:
            signature.bind(*leading, *args, **kwargs)
        except TypeError:
            continue
        return bool(leading)
    raise ConfigError(
        f"The handler {getattr(handler, '__name__', handler)}{signature} cannot be called with "
        f"{len(args)} positional arguments and {sorted(kwargs) or 'no keywords'}, with or without the engine first."
    )
