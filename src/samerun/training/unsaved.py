"""State that the user's code keeps outside the model: saving what has a `state_dict`, and warning of the rest."""

import functools
import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from samerun.base import hidden
from samerun.base.errors import listing
from samerun.base.modules import is_users
from samerun.checkpoint import weights
from samerun.checkpoint.codec import is_saveable
from samerun.engine.engine import Engine
from samerun.engine.events import Events

logger = logging.getLogger(__name__)

# A resume may skip these. They are rare enough to look at everything before and after their handlers.
_WATCHED_EVENTS = (Events.EPOCH_STARTED, Events.EVALUATION_COMPLETED, Events.EPOCH_COMPLETED)

# A plain loader, a TensorDataset or a Subset of one, where only the data as the user gave it leads there.
_DESCRIPTION = re.compile(r"train(\.(dataset|sampler|batch_sampler))*\.(tensors|indices|batch_size|drop_last)\b")
_STEERS_THE_RUN = {"terminate", "param_groups"}


def register_stateful_handlers(engine: Engine, saved_already: list[Any]) -> None:
    """Save each object with a `state_dict` that a handler, or one of an evaluator, is, belongs to or names."""
    known = [*saved_already, *engine.attached_metrics.values(), *engine.attached_metrics.sources()]
    known += [part.handler if isinstance(part, FoundHandler) else part for part in engine.parts.values()]
    found = [each for handler in engine.event_handlers() for each in _objects_of(handler)]
    evaluators = [each for each in found if isinstance(each, Engine) and each is not engine]
    known += [each for other in evaluators for each in (*other.attached_metrics.values(), *other.parts.values())]
    found += [each for other in evaluators for handler in other.event_handlers() for each in _objects_of(handler)]
    for each in found:
        has_state = all(
            inspect.isroutine(getattr(type(each), name, None)) for name in ("state_dict", "load_state_dict")
        )
        is_saved_otherwise = isinstance(
            each, nn.Module | Optimizer | Dataset | DataLoader | Engine | type(engine.state)
        )
        if has_state and not is_saved_otherwise and not any(each is other for other in known):
            known.append(each)
            engine.parts.add_handler(FoundHandler(each), kind=type(each))


class FoundHandler:
    """The user did not ask for it to be saved, so state that cannot be is a warning and no error."""

    def __init__(self, handler: Any) -> None:
        self.handler, self._has_warned = handler, False

    def state_dict(self) -> Any:
        if is_saveable(state := self.handler.state_dict()):
            return state
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The state_dict of %s, which a handler uses, is not saved, so a resumed run may differ. Let it return "
                "only tensors, arrays, numbers, texts, and lists and dicts of those.",
                type(self.handler).__name__,
            )
        return None

    def load_state_dict(self, saved: Any) -> None:
        if saved is not None:
            self.handler.load_state_dict(saved)


class UnsavedState:
    """Warns once of each change that a resume would lose."""

    def __init__(self, engine: Engine, model: nn.Module, read_in_training: dict[str, Any], saved: list[Any]) -> None:
        """`read_in_training` are the step, the dataset and so on. `saved` is what checkpoints hold, beside `parts`."""
        self._engine, self._model, self._read_in_training, self._saved = engine, model, read_in_training, saved
        self._outline = weights.outline(model)
        self._may_have_changed_shape = True
        self._last_digests: dict[str, str] = {}
        self._outside: dict[str, tuple[nn.Module, str]] = {}  # the modules that no checkpoint holds
        self._told: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """From when the handlers of STARTED have run, since every start runs those."""
        stateful = (part.handler if isinstance(part, FoundHandler) else part for part in self._engine.parts.values())
        held = [*self._saved, *(each for each in stateful if hasattr(each, "state_dict"))]
        self._saved = list(
            hidden.reachable({str(at): each for at, each in enumerate(held)}, through_code=False).values()
        )
        self._saved_ids = set(map(id, self._saved))
        kinds = dict.fromkeys(map(type, self._model.modules()))  # whose methods may read globals
        self._read_in_training = (
            by_name(each for kind in kinds for each in hidden.users_methods(kind)) | self._read_in_training
        )
        roots = {**self._read_in_training, **by_name(self._engine.event_handlers())}
        found = hidden.reachable(roots, but=self._saved).items()
        self._outside = {path: (each, self._fingerprint(each)) for path, each in found if isinstance(each, nn.Module)}
        self._last_digests, parts = self._digests(), set(self._model.modules())

        def note(module: nn.Module, *rest: Any) -> None:
            self._may_have_changed_shape |= module in parts

        # torch tells of each new parameter or submodule, so the model need not be searched at every step.
        with on_new_parameter(note), on_new_module(note):
            yield

    def fire(self, event: Events) -> None:
        """Fire the event, and see what its handlers change."""
        if event in _WATCHED_EVENTS:
            self._fire_and_compare(event)
        else:
            self._engine.fire_event(event)
        if self._may_have_changed_shape and self._engine.state.status == "running":
            self._check_shape()

    def _fire_and_compare(self, event: Events) -> None:
        before = self._digests()
        self._engine.fire_event(event)
        earlier, self._last_digests = self._last_digests, (after := self._digests())
        self._may_have_changed_shape = True
        differing = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        if news := self._news(path for path in differing if _DESCRIPTION.match(path)):
            logger.warning(
                "A handler of %s has changed %s, which the trainer read when fit began and does not read again, so "
                "that has no effect. Make the change in a Dataset or a Sampler of your own, in its set_epoch(epoch).",
                event.name,
                listing(news, most=4),
            )
        if any(
            self._engine.has_event_handler(each.func, Events.STARTED) for each in self._engine.event_handlers(event)
        ):
            return  # a resume runs it too
        # What the steps change too is a running total, which the handler only resets.
        changed = [path for path, digest in before.items() if earlier.get(path) == digest != after.get(path, digest)]
        if news := self._news(path for path in changed if not path.startswith("len(")):
            logger.warning(
                "A handler of %s has changed %s, which no checkpoint holds, so a resumed run may differ. Keep it in "
                "an attribute of the model, or in an object with a state_dict that is given to trainer.register.",
                event.name,
                listing(news, most=4),
            )

    def _check_shape(self) -> None:
        self._may_have_changed_shape, before, now = False, self._outline, weights.outline(self._model)
        changes = {
            name: f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
            for name in {**before, **now}
            if before.get(name) not in (now.get(name), "present") or name not in before
        }
        self._outline = now
        if changes and self._news(["the model's shape"]):
            logger.warning(
                "The model has changed at step %d: %s. A new start builds it as it was, so the run cannot resume from "
                "here on as the same run. Build the final model from the start and use Freeze, or end this run here "
                "and start another with init_from.",
                self._engine.state.iteration,
                listing(changes.values(), most=3),
            )

    def check_before_saving(self) -> None:
        self._check_shape()
        changed = [path for path, (module, before) in self._outside.items() if self._fingerprint(module) != before]
        outermost = (path for path in changed if not path.startswith(tuple(f"{other}." for other in changed)))
        if news := self._news(outermost):
            logger.warning(
                "%s has changed, and no checkpoint holds it, so a resumed run will differ. Give it to "
                "trainer.register, or make it part of the model.",
                listing(news, most=4),
            )

    def _digests(self) -> dict[str, str]:
        """Of what training reads, and of what is kept by handlers that can stop it or set its learning rate."""
        handlers = self._engine.event_handlers(*_WATCHED_EVENTS)
        roots = {**self._read_in_training, **by_name(filter(_steers_the_run, handlers))} if handlers else {}
        found = hidden.reachable(roots, but=[*self._saved, *(module for module, _ in self._outside.values())])
        # The trainer calls set_epoch itself.
        numbered = {path for path, each in found.items() if hasattr(type(each), "set_epoch")}
        kept = {path: each for path, each in found.items() if re.sub(r"\.\w*epoch\w*$", "", path) not in numbered}
        return hidden.digests(kept, most=1024)

    def _fingerprint(self, module: nn.Module) -> str:
        tensors = (*module.parameters(), *module.buffers())
        return hidden.fingerprint([each for each in tensors if id(each) not in self._saved_ids])

    def _news(self, paths: Any) -> list[str]:
        news = [path for path in paths if path not in self._told]
        self._told.update(news)
        return news


def _objects_of(handler: Any) -> list[Any]:
    if isinstance(handler, functools.partial):
        return [*_objects_of(handler.func), *handler.args, *handler.keywords.values()]
    if inspect.isfunction(handler):
        return list(hidden.variables_of(inspect.unwrap(handler)).values()) if is_users(handler) else []
    owner = getattr(handler, "__self__", handler)
    is_plain = is_users(type(owner)) and not hasattr(owner, "state_dict")
    return [owner, *(getattr(owner, "__dict__", {}).values() if is_plain else ())]


def _steers_the_run(handler: functools.partial[Any]) -> bool:
    owner = handler.func
    is_function = inspect.isfunction(owner) and is_users(owner)
    code = [owner] if is_function else hidden.users_methods(type(getattr(owner, "__self__", owner)))
    return any(not _STEERS_THE_RUN.isdisjoint(hidden.names_in(each)) for each in code)


def by_name(handlers: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for each in handlers:
        inner = getattr(each, "func", each)
        name = getattr(inner, "__name__", type(inner).__name__)
        named[f"{name} {len(named)}" if name in named else name] = each
    return named
