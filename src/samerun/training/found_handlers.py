"""Saving the objects with a `state_dict` that event handlers use, although nobody has registered them."""

import inspect
import logging
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samerun.base import hidden
from samerun.checkpoint.codec import require_saveable
from samerun.engine.engine import Engine
from samerun.engine.state import State

logger = logging.getLogger(__name__)

_SAVED_OTHERWISE = (nn.Module, Optimizer, Engine, State, Iterable)  # what is iterable is data, which has its position


def register_stateful_handlers(engine: Engine, models: Iterable[Any], saved_already: Iterable[Any]) -> None:
    """Those that its handlers or an evaluator's are or can reach, and those that are attributes of the `models`."""
    roots = [*engine.event_handlers(), *(each for model in models for each in vars(model).values())]
    engines = [each for each in _reachable(roots) if isinstance(each, Engine) and each is not engine]
    known = list(saved_already)
    for each in (engine, *engines):
        known += [*each.attached_metrics.values(), *each.attached_metrics.sources(), *handlers_in(each)]
    roots += [handler for each in engines for handler in each.event_handlers()]
    for each in _reachable(roots, but=known):
        has_state = all(inspect.isroutine(getattr(type(each), name, 0)) for name in ("state_dict", "load_state_dict"))
        if has_state and not isinstance(each, _SAVED_OTHERWISE):
            engine.parts.add_handler(FoundHandler(each, engine.state), kind=type(each))


def handlers_in(engine: Engine) -> list[Any]:
    """Its registered objects that have state, as the user made them."""
    parts = (part.handler if isinstance(part, FoundHandler) else part for part in engine.parts.values())
    return [each for each in parts if hasattr(each, "state_dict")]


class FoundHandler:
    """The user did not ask for it to be saved, so state that cannot be is a warning and no error."""

    def __init__(self, handler: Any, state: State) -> None:
        self.handler, self._state, self._has_warned = handler, state, False

    def state_dict(self) -> Any:
        try:
            require_saveable(saved := self.handler.state_dict(), "")
            return saved
        except Exception as error:
            # Until the handlers of STARTED have run, it may have no state yet.
            if self._state.epoch > 0 and not (self._state.is_starting_again or self._has_warned):
                self._has_warned, name = True, type(self.handler).__name__
                message = (
                    "The state_dict of %s, which a handler uses, is not saved, so a resumed run may differ. %s: %s"
                )
                logger.warning(message, name, type(error).__name__, error)
        return None

    def load_state_dict(self, saved: Any) -> None:
        if saved is not None:
            self.handler.load_state_dict(saved)


def _reachable(roots: list[Any], but: Iterable[Any] = ()) -> list[Any]:
    return list(hidden.reachable({str(at): each for at, each in enumerate(roots)}, but).values())
