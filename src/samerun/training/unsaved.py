"""Warning of state that the user's code keeps where no checkpoint holds it."""

import functools
import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from samerun.base import hidden, nested
from samerun.base.errors import listing
from samerun.base.modules import is_users
from samerun.checkpoint import weights
from samerun.checkpoint.state import CheckpointState
from samerun.engine.events import Events
from samerun.parallel.shards import is_sharded
from samerun.training.found_handlers import FoundHandler, handlers_in

logger = logging.getLogger(__name__)

# A resume may skip these. They are rare enough to look at everything before and after their handlers.
_WATCHED_EVENTS = (Events.EPOCH_STARTED, Events.EVALUATION_COMPLETED, Events.EPOCH_COMPLETED)
_WATCHED_CALLS = 2

# A plain loader, a TensorDataset or a Subset of one, where only the data as the user gave it leads there.
_DESCRIPTION = re.compile(r"train(\.(dataset|sampler|batch_sampler))*\.(tensors|indices|batch_size|drop_last)\b")
_STEERS_THE_RUN = {"terminate", "param_groups"}


class UnsavedState:
    """Warns once of each change that a resume would lose."""

    def __init__(self, live: CheckpointState, read_in_training: dict[str, Any], saved: list[Any]) -> None:
        """`read_in_training` are the step, the dataset and so on. `saved` is what checkpoints hold, beside `parts`."""
        self._engine, self._model, self._attributes, self._peers = (
            live.engine,
            live.model,
            live.attributes,
            live.layout.peers,
        )
        self._read_in_training, self._saved = read_in_training, saved
        self._outline = weights.outline(live.model)
        self._may_have_changed_shape = True
        self._last_digests: dict[str, str] = {}
        self._outside: dict[str, tuple[nn.Module, str]] = {}  # the modules that no checkpoint holds
        self._calls: Counter[int] = Counter()
        self._told: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """From when the handlers of STARTED have run, since every start runs those."""
        held = {str(at): each for at, each in enumerate([*self._saved, *handlers_in(self._engine)])}
        self._saved = list(hidden.reachable(held, through_code=False).values())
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
            self._compare_around(event, lambda: self._engine.fire_event(event, through=self._call))
            self._may_have_changed_shape = True
        else:
            self._engine.fire_event(
                event, through=self._call_after_step if event is Events.ITERATION_COMPLETED else None
            )
        if self._may_have_changed_shape and self._engine.state.status == "running":
            self._check_shape()

    def _call_after_step(self, handler: Any, call: Callable[[], Any]) -> None:
        """Only a handler's first calls are watched, since looking takes longer than a small step."""
        self._calls[id(handler)] += 1
        if self._calls[id(handler)] > _WATCHED_CALLS:
            call()
        else:
            self._compare_around(Events.ITERATION_COMPLETED, lambda: self._call(handler, call))

    def _compare_around(self, event: Events, work: Callable[[], None]) -> None:
        before = self._digests()
        work()
        earlier, self._last_digests = self._last_digests, (after := self._digests())
        differing = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        if news := self._news(path for path in differing if _DESCRIPTION.match(path)):
            logger.warning(
                "A handler of %s has changed %s, which the trainer read when fit began and does not read again, so "
                "that has no effect. Make the change in a Dataset or a Sampler of your own, in its set_epoch(epoch).",
                event.name,
                listing(news, most=4),
            )
        # What the steps change too is a running total, which the handler only resets.
        changed = [path for path, digest in before.items() if earlier.get(path) == digest != after.get(path, digest)]
        if news := self._news(path for path in changed if not path.startswith("len(")):
            logger.warning(
                "A handler of %s has changed %s, which no checkpoint holds, so a resumed run may differ. Keep it in "
                "an attribute of the model, or in an object with a state_dict that is given to trainer.register.",
                event.name,
                listing(news, most=4),
            )

    def _call(self, handler: Any, call: Callable[[], Any]) -> None:
        """What a handler sets that is one of STARTED too, a resume sets again."""
        if not self._engine.has_event_handler(handler, Events.STARTED):
            call()
            return
        before = self._digests()
        with self._attributes.watching_a_start():
            call()
        self._told.update(path for path, digest in self._digests().items() if before.get(path) != digest)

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
        """All ranks call this together."""
        self._check_shape()
        self._compare_ranks()
        changed = [path for path, (module, before) in self._outside.items() if self._fingerprint(module) != before]
        outermost = (path for path in changed if not path.startswith(tuple(f"{other}." for other in changed)))
        if news := self._news(outermost):
            logger.warning(
                "%s has changed, and no checkpoint holds it, so a resumed run will differ. Give it to "
                "trainer.register, or make it part of the model.",
                listing(news, most=4),
            )

    def _compare_ranks(self) -> None:
        if self._peers.size == 1:
            return
        found = {name: part.state_dict() for name, part in self._engine.parts.items() if isinstance(part, FoundHandler)}
        whole = {name: each for name, each in found.items() if not any(map(is_sharded, nested.leaves(each)))}
        first, *others = self._peers.gather(
            "the handlers' state", {name: hidden.fingerprint(whole[name]) for name in whole}
        )
        if news := self._news(
            name for name in first if any(each.get(name, first[name]) != first[name] for each in others)
        ):
            logger.warning(
                "The state of %s differs between the ranks, and a resume gives all of them rank 0's. Let it follow "
                "what all ranks share, such as trainer.state.output or what trainer.gather returns.",
                listing(name.removeprefix("handlers/") for name in news),
            )

    def _digests(self) -> dict[str, str]:
        """Of what training reads, and of what is kept by handlers that can stop it or set its learning rate."""
        handlers = self._engine.event_handlers(*_WATCHED_EVENTS, Events.ITERATION_COMPLETED)
        roots = {**self._read_in_training, **by_name(filter(_steers_the_run, handlers))} if handlers else {}
        outside = (each for module, _ in self._outside.values() for each in (*module.parameters(), *module.buffers()))
        found = hidden.reachable(roots, but=[*self._saved, *outside])
        found = {
            path: each for path, each in found.items() if not (hidden.is_a_time(each) or path.endswith(".training"))
        }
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
