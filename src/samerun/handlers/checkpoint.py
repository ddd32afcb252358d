"""The trainer's checkpoints, for a plain engine."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from samerun.base import seeds
from samerun.base.durations import Cadence, Duration
from samerun.base.errors import ConfigError, ResumeError, listing, require_count
from samerun.base.hidden import state_of_generator
from samerun.checkpoint.attributes import WATCHED_STEPS
from samerun.checkpoint.background import Background
from samerun.checkpoint.codec import Snapshot, is_saveable
from samerun.checkpoint.finding import store_of
from samerun.checkpoint.format import Checkpoint as Saved
from samerun.checkpoint.format import Needs
from samerun.engine import replicas
from samerun.engine.engine import Engine
from samerun.engine.events import DataPass, Events, Phase
from samerun.handlers.loader_state import LoaderState, set_generator_state
from samerun.handlers.rank_agreement import OWN_FOLDER, require_same_start
from samerun.handlers.script_state import ScriptState
from samerun.parallel.place import rank
from samerun.tracking.engine_log import EngineLog
from samerun.tracking.folder import RunFolder

logger = logging.getLogger(__name__)


class Checkpoint:
    """Saves `objects` under `folder`, and resumes from there when the engine starts.

    With them go the engine's position, its metrics and handlers, the global random generators and the data's own.

    A resume reads the current pass again up to its position. Weights that are not finite are never saved. Unlike a
    `Trainer`, it does not pause on signals, verify a resume, or compare optimizer settings: the saved ones apply.

    - With `persistent_workers=True` the order resumes exactly, and what the workers draw at random does not.
    - If a handler has replaced the data, call `set_data` with it again in a handler of `STARTED`.
    - A generator in a global variable or a closure is not found. Keep it on the dataset, or `register` its owner.
    """

    def __init__(
        self, objects: Mapping[str, Any], folder: str | os.PathLike[str], *, every: str | int = "1 epoch", keep: int = 3
    ) -> None:
        require_count("keep", keep)
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise ConfigError(
                    f"Cannot save {name!r}: a {type(each).__name__} has no state_dict and load_state_dict."
                )
        self._objects = dict(objects)
        self._folder = RunFolder(folder)
        self._store = store_of(self._folder)
        self._every = Duration.parse(every, "Checkpoint's every", clock=True)
        self._keep = keep
        self._background = Background()
        self._at_pass_start: dict[str, Any] | None = None  # the generators when this pass over the data began
        self._restored_generators: dict[str, Any] | None = None
        self._set_aside: dict[str, Any] | None = None
        self._saved_at: tuple[Any, ...] | None = None
        self._loader = LoaderState(None)
        self._awaits_data = False  # the checkpoint is of data that a handler had set
        self._unmatched: set[str] = set()  # the generators of the data that a resume could not restore
        self._has_warned_of_workers = False

    def attach(self, engine: Engine) -> None:
        if engine.keeps_history:
            raise ConfigError("A Trainer saves by itself. Give it run_dir and checkpoints=sr.Checkpoints(...).")
        self._objects = {name: each for name, each in self._objects.items() if each is not engine}
        engine.run_dir = self._folder.path
        engine.parts.add_handler(self)
        engine.add_phase(Events.STARTED, Phase.RESTORE, self._resume)
        engine.add_phase(DataPass.STARTED, Phase.RESTORE, self._start_pass)
        engine.add_phase(DataPass.CAUGHT_UP, Phase.RESTORE, self._catch_up)
        engine.add_phase(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, Phase.CHECKPOINT, self._save_if_due)
        engine.add_phase(Events.STARTED, Phase.CHECKPOINT, self._finish_starting)
        # Before the user's handlers, which run again when a finished run is started again.
        engine.add_phase(Events.INTERRUPT | Events.COMPLETED, Phase.PREPARE, self._save_and_wait)

    def _resume(self, engine: Engine) -> None:
        try:
            engine.scope.enter_context(self._folder.owned())
        except ResumeError as error:
            if replicas.process_count() == 1:
                raise
            raise ResumeError(f"{error} If that is another rank of this run: {OWN_FOLDER}") from None
        self._follow_data(engine)
        self._script = ScriptState(engine, self._objects)
        engine.scope.callback(self._background.wait)
        self._store.clear_interrupted()
        checkpoint = self._store.resume_point(ever_completed="checkpoint" in self._folder.read_record())
        if checkpoint is not None:
            self._restore(engine, checkpoint)
            logger.info("Resuming from iteration %d (%s).", checkpoint.step, checkpoint.path)
        require_same_start(engine)
        if self._every.unit == "seconds" and replicas.process_count() > 1 and rank() == 0:
            logger.warning(
                "Checkpoint(every=%r) goes by each process's own clock, so the ranks may save different iterations "
                "and then cannot resume together. Give it in steps or epochs.",
                str(self._every),
            )
        self._infinite_by_design = self._script.non_finite()
        self._watching = engine.scope.enter_context(ExitStack())
        self._watching.enter_context(self._script.starting(checkpoint))
        self._cadence = Cadence(self._every, engine.state.epoch_length, engine.state.planned_steps())

    def _finish_starting(self, engine: Engine) -> None:
        self._watching.close()
        self._save_and_wait(engine)

        first = engine.state.iteration
        for event, handler in (
            (Events.ITERATION_STARTED, lambda: self._watching.enter_context(self._script.attributes.watching_a_step())),
            (Events.ITERATION_COMPLETED, lambda: self._watching.close()),
        ):
            engine.scope.enter_context(
                engine.add_phase(event(after=first, before=first + WATCHED_STEPS + 1), Phase.RESTORE, handler)
            )

    def _restore(self, engine: Engine, checkpoint: Saved) -> None:
        state, counters = engine.state, checkpoint.section("engine")
        self._awaits_data = counters.get("has_replaced_data", False)
        lengths = state.epoch_length, counters["epoch_length"]
        if None not in lengths and lengths[0] != lengths[1] and not self._awaits_data:
            raise ResumeError(
                f"The run in {self._folder.path} has epochs of {counters['epoch_length']} iterations, and this one "
                f"of {state.epoch_length}. Use the same data and batch size, or another folder."
            )
        self._script.restore(checkpoint)
        engine.load_state_dict(counters | {"max_epochs": state.max_epochs, "max_iters": state.max_iters})
        state.status, state.is_starting_again = "running", True
        state.metrics.update(checkpoint.section("results"))
        engine.attached_metrics.load_state_dict(checkpoint.section("metrics"))
        engine.parts.load_state_dict(checkpoint.section("parts"))
        generators = checkpoint.section("generators")
        self._at_pass_start = generators["at_sweep"]
        self._restored_generators = generators["now"]
        engine.should_terminate = checkpoint.section("terminated") or engine.should_terminate
        self._saved_at = self._moment(engine)

    def _resume_data(self, engine: Engine, saved: dict[str, Any]) -> None:
        loader = self._follow_data(engine)
        self._awaits_data &= not engine.has_replaced_data
        held = set(saved["loader"]["generators"]) if "loader" in saved else set()
        self._unmatched = held if self._awaits_data else held ^ loader.generators().keys()
        engine.cursor.rereads_whole_pass = "loader" in saved and loader.depends_on_earlier_passes
        self._set_generators(saved, of_loader=not self._awaits_data)

    def _start_pass(self, engine: Engine, is_resumed: bool) -> None:
        if self._awaits_data and not engine.has_replaced_data:
            raise ResumeError(
                f"The run in {self._folder.path} was reading data that a handler had set, and a checkpoint holds no "
                "data. Call engine.set_data() with it in a handler of STARTED: the run then goes on where it stopped."
            )
        if self._unmatched:
            logger.warning(
                "The generator %s is not in both the checkpoint and the data, so the batches from here on may differ "
                "from an unbroken run's. For an exact resume, create it before the run and keep it on the loader.",
                listing(sorted(self._unmatched), most=3),
            )
        self._awaits_data, self._unmatched = False, set()
        if is_resumed and self._at_pass_start is not None:  # draw the same shuffle again, then go on as saved
            self._set_aside = self._capture(engine)
            self._set_generators(self._at_pass_start)
        else:
            self._at_pass_start = self._capture(engine)

    def _catch_up(self) -> None:
        if self._set_aside is not None:
            self._set_generators(self._set_aside)
            self._set_aside = None

    def _follow_data(self, engine: Engine) -> LoaderState:
        if self._loader.data is not engine.state.dataloader:
            self._loader = LoaderState(engine.state.dataloader)
        if self._loader.has_persistent_workers and not self._has_warned_of_workers:
            self._has_warned_of_workers = True
            logger.warning(
                "With persistent_workers, the workers' generators carry on from pass to pass, where a checkpoint "
                "cannot reach them. A resume keeps the order of the samples, but not what the dataset or collate_fn "
                "draws at random. If they draw, set persistent_workers=False for an exact resume."
            )
        return self._loader

    def _capture(self, engine: Engine) -> dict[str, Any]:
        rng = {"rng": state_of_generator(seeds.rng())} if seeds.has_rng() else {}
        return seeds.capture() | rng | {"loader": self._follow_data(engine).capture()}

    def _set_generators(self, saved: dict[str, Any], *, of_loader: bool = True) -> None:
        if "loader" in saved and of_loader:
            self._loader.restore(saved["loader"])
        if "rng" in saved:
            set_generator_state(seeds.rng(), saved["rng"])
        seeds.restore(saved)

    def _save_if_due(self, engine: Engine) -> None:
        state = engine.state
        self._background.check()
        ends_epoch = state.epoch_iteration == state.epoch_length or engine.should_terminate_single_epoch
        is_last_in_epoch = state.in_epoch and ends_epoch  # wait for the epoch's end
        is_due = self._cadence.is_due(state.iteration, None if state.in_epoch else state.epoch)
        if not is_last_in_epoch and (is_due or self._cadence.has_run_out()):
            self._save(engine)

    def _save_and_wait(self, engine: Engine) -> None:
        if self._restored_generators is not None:  # now, since other handlers of STARTED may have drawn
            self._resume_data(engine, self._restored_generators)
            self._restored_generators = None
        self._save(engine)
        self._background.wait()
        self._folder.record(
            status="failed" if engine.state.is_spoiled else engine.state.status,
            total_steps=engine.state.planned_steps(),
        )

    def _save(self, engine: Engine) -> None:
        step = engine.state.iteration
        if self._saved_at == self._moment(engine) or engine.state.is_spoiled:
            return
        if spoiled := self._script.non_finite() - self._infinite_by_design:
            logger.warning("Iteration %d is not saved: %s is NaN or infinite.", step, listing(sorted(spoiled), most=3))
            return
        self._background.wait()
        snapshot = Snapshot.of(
            {
                **self._script.sections(),
                "engine": engine.state_dict() | {"has_replaced_data": engine.has_replaced_data or self._awaits_data},
                "terminated": engine.should_terminate,
                "results": {name: value for name, value in sorted(engine.state.metrics.items()) if is_saveable(value)},
                "metrics": engine.attached_metrics.state_dict(),
                "parts": engine.parts.state_dict(),
                "generators": {"now": self._capture(engine), "at_sweep": self._at_pass_start},
            }
        )
        confirmations = [history.settle() for history in engine.parts.of_kind(EngineLog)]

        def write() -> None:
            self._store.write(snapshot, step, Needs(best_step=None, permanent=False))
            self._folder.record(checkpoint=step, step=step)
            for confirm in confirmations:
                confirm()
            self._store.prune(self._keep)

        self._background.start(write)
        self._saved_at = self._moment(engine)
        self._cadence.restart_clock()

    def _moment(self, engine: Engine) -> tuple[Any, ...]:
        return engine.state.iteration, engine.state.epoch, engine.state.in_epoch, engine.should_terminate
