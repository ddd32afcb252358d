"""One call of `fit`, from taking the run folder to leaving the run finished, paused or failed."""

import logging
from contextlib import ExitStack, suppress

from samerun.base import seeds
from samerun.base.errors import DataError, NonFiniteError, StorageError
from samerun.base.signals import pausing_on_signals
from samerun.engine.engine import Engine
from samerun.engine.events import Events
from samerun.tracking import logs
from samerun.training import modes, resume
from samerun.training.archive import Archive
from samerun.training.contents import Contents
from samerun.training.loop import Loop
from samerun.training.recorder import Recorder
from samerun.training.setup import Job
from samerun.training.state import TrainerState
from samerun.training.update import Updater

logger = logging.getLogger(__name__)


class Fit:
    def __init__(self, engine: Engine, state: TrainerState, job: Job) -> None:
        setup = job.setup
        modes.enter_training(setup.executor.model)
        self._engine = engine
        self._state = state
        self._job = job
        self._updater = Updater(setup.executor, job.optimizer, setup.step, setup.plan.max_grad_norm, setup.scaler)
        model, scheduler = setup.executor.model, setup.plan.schedule.scheduler
        self.contents = Contents(engine, model, job.optimizer, scheduler, setup.scaler, setup.parts, setup.standing)
        keep, export = setup.checkpoints.keep, self.contents.export
        self._archive = None if setup.folder is None else Archive(setup.folder, keep, export)

    def run(self, start: resume.Start) -> None:
        setup, engine = self._job.setup, self._engine
        runtime, layout = setup.executor.runtime, setup.executor.layout
        engine.should_terminate = engine.should_interrupt = False
        with ExitStack() as stack:
            signals = stack.enter_context(pausing_on_signals(engine.interrupt))
            stack.enter_context(logs.to_terminal(runtime.log_level))
            if setup.folder is not None:
                self.contents.require_saveable()
                stack.enter_context(setup.folder.owned())
                stack.enter_context(logs.to_file(setup.folder.log, layout.rank))
            stack.enter_context(layout.activated(runtime.deterministic))
            stack.enter_context(seeds.preserved(layout.device))
            stack.callback(setup.note_what_is_left, self._job.optimizer)
            self._take_up_and_train(start)
        if signals:
            raise SystemExit(128 + signals[0])

    def _take_up_and_train(self, start: resume.Start) -> None:
        standing = self._job.setup.standing
        rates, checkpoint = resume.take_up(self._job, self.contents, self._archive, start)
        recorder = Recorder(self._job, self.contents, self._archive, checkpoint.step if checkpoint else None)
        loop = Loop(self._engine, self._state, self._job, self._updater, rates, recorder)
        standing.finished &= loop.is_over
        if not standing.finished:
            resume.announce(self._job, self.contents, checkpoint, start)
        recorder.open(has_work=not standing.finished)
        try:
            self._state.status = "finished" if standing.finished else "running"
            if standing.finished:
                self._say_finished_before()
                loop.fire(Events.STARTED)
            else:
                self._train(loop, recorder)
        except BaseException as error:
            self._fail(recorder, error)
            raise
        recorder.close("finished" if standing.finished else "paused")
        loop.fire(Events.COMPLETED if standing.finished else Events.INTERRUPT)

    def _train(self, loop: Loop, recorder: Recorder) -> None:
        with recorder.progress.shown():
            loop.train()
            if not self._engine.should_interrupt:
                loop.finish()
        recorder.save_and_wait()
        if self.contents.unclaimed:
            logger.warning(
                "The checkpoint has state for %s, which nothing has registered.", list(self.contents.unclaimed)
            )
        if self._job.setup.standing.finished:
            logger.info("Finished at step %d.", self._state.iteration)
        elif self._archive is None:
            logger.warning("Paused at step %d. Nothing is saved, since there is no run_dir.", self._state.iteration)
        else:
            logger.info("Paused and saved at step %d. Start it again to go on.", self._state.iteration)

    def _fail(self, recorder: Recorder, error: BaseException) -> None:
        is_between_steps = isinstance(error, NonFiniteError | DataError) and not self._job.setup.standing.mid_step
        try:
            if is_between_steps and self._state.in_epoch:
                recorder.save_and_wait()
            elif self._archive is not None and not isinstance(error, SystemExit):
                self._archive.background.wait()
        finally:
            with suppress(StorageError):  # the first error is the one to show
                recorder.close("failed", error)
        if isinstance(error, Exception):
            self._engine.fire_event(Events.EXCEPTION_RAISED, error)

    def _say_finished_before(self) -> None:
        how = "was ended early" if self._job.setup.standing.terminated else "is already finished"
        logger.info("This run %s at step %d. There is nothing to train.", how, self._state.iteration)
