"""One call of `fit`, from taking the run folder to leaving the run finished, paused or failed."""

import logging
import signal
from contextlib import suppress

from samerun.base import seeds
from samerun.base.errors import DataError, NonFiniteError, StorageError
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.base.signals import pausing_on_signals
from samerun.checkpoint.format import Checkpoint
from samerun.engine.engine import Engine
from samerun.engine.events import Events
from samerun.tracking import logs
from samerun.training import modes, resume
from samerun.training.archive import Archive
from samerun.training.contents import Contents
from samerun.training.loop import GoBack, Loop
from samerun.training.premises import premises
from samerun.training.recorder import Recorder
from samerun.training.setup import Job
from samerun.training.state import TrainerState
from samerun.training.stepper import Stepper
from samerun.training.update import Updater

logger = logging.getLogger(__name__)


class Fit:
    def __init__(self, engine: Engine, state: TrainerState, job: Job) -> None:
        setup = job.setup
        self._engine = engine
        self._state = state
        self._job = job
        self._standing = setup.standing
        layout = self._layout = setup.executor.layout
        model, scheduler = setup.executor.model, setup.plan.schedule.scheduler
        self._contents = Contents(engine, model, job.optimizer, scheduler, setup.scale, setup.standing, layout)
        keep, export, peers = setup.checkpoints.keep, self._contents.export, layout.world.background_peers
        self._archive = None if setup.folder is None else Archive(setup.folder, keep, export, peers)

    def run(self, start: resume.Start) -> list[signal.Signals]:
        """Returns the signals that any rank has received."""
        setup, engine, layout = self._job.setup, self._engine, self._layout
        runtime = setup.executor.runtime
        engine.should_terminate = engine.should_interrupt = False
        engine.log_buffer = LogBuffer(Timers(layout.device))
        modes.enter_training(setup.executor.model)
        with engine.scope as scope:
            signals = scope.enter_context(pausing_on_signals(engine.interrupt))
            scope.enter_context(logs.to_terminal(runtime.log_level, layout.peers.rank))
            if self._archive is not None:
                self._contents.require_saveable()
                scope.callback(self._archive.spare.clear)
                scope.enter_context(
                    premises(self._archive, setup.checkpoints.mirror, layout, lambda: self._standing.finished)
                )
            scope.enter_context(layout.activated())
            scope.enter_context(seeds.preserved())
            scope.enter_context(engine.log_buffer.listening())
            scope.callback(setup.note_what_is_left, self._job.optimizer)
            self._take_up_and_train(start)
        return [each for received in layout.peers.gather("the end of fit", signals) for each in received]

    def _take_up_and_train(self, start: resume.Start) -> None:
        job, standing = self._job, self._standing
        loop, checkpoint = self._taken_up(start)
        job.setup.executor.keep_settings_of(standing.conditions)
        job.setup.scale.is_enabled = job.setup.executor.precision == "fp16"
        self._engine.scope.enter_context(job.setup.executor.activated())
        standing.finished &= loop.is_over
        if standing.finished:
            how = "was ended early" if standing.terminated else "is already finished"
            logger.info("This run %s at step %d. There is nothing to train.", how, self._state.iteration)
        else:
            resume.announce(job, self._contents, checkpoint, start)
        self._recorder.open(has_work=not standing.finished)
        if (watchdog := self._layout.world.watchdog) is not None:
            watchdog.last_words = lambda reason: self._recorder.record("failed", error=reason)
        try:
            self._state.status = "finished" if standing.finished else "running"
            self._state.is_starting_again = checkpoint is not None or self._state.epoch > 0
            loop.announce(Events.STARTED)
            self._state.is_starting_again = False
            if not standing.finished:
                loop = self._train(loop)
            self._recorder.record("finished" if standing.finished else "paused")
            loop.announce(Events.COMPLETED if standing.finished else Events.INTERRUPT)
        except BaseException as error:
            self._fail(self._recorder, error)
            raise
        self._recorder.close()
        self._recorder.write_report()

    def _taken_up(self, start: resume.Start) -> tuple[Loop, Checkpoint | None]:
        job, setup = self._job, self._job.setup
        rates, checkpoint = resume.take_up(job, self._contents, self._archive, start)
        updater = Updater(setup.executor, job.optimizer, setup.step, setup.plan.max_grad_norm, setup.scale)
        stepper = Stepper(setup.executor, updater, job.train, setup.plan.seed, self._standing.fitted_sizes)
        self._recorder = Recorder(job, self._contents, self._archive, checkpoint.step if checkpoint else None)
        return Loop(self._engine, self._state, job, stepper, rates, self._recorder), checkpoint

    def _train(self, loop: Loop) -> Loop:
        """Returns the loop that came to an end, which is another one after a rollback."""
        if unclaimed := self._engine.parts.unclaimed:
            logger.warning("The checkpoint has state for %s, which this run no longer has.", ", ".join(unclaimed))
            unclaimed.clear()
        while (step := self._train_or_go_back(loop)) is not None:
            loop = self._rolled_back(step)
        self._recorder.save_and_wait()
        self._recorder.show_time()
        if self._standing.finished:
            logger.info("Finished at step %d.", self._state.iteration)
        elif self._archive is None:
            logger.warning("Paused at step %d. Nothing is saved, since there is no run_dir.", self._state.iteration)
        else:
            logger.info("Paused and saved at step %d. Start it again to go on.", self._state.iteration)
        return loop

    def _train_or_go_back(self, loop: Loop) -> int | None:
        try:
            with self._recorder.progress.shown():
                loop.train()
                if not loop.is_paused:
                    loop.finish()
        except GoBack as wish:
            return int(wish.args[0])
        return None

    def _rolled_back(self, step: int) -> Loop:
        """As a resume from that checkpoint would be, without being another start."""
        archive, conditions = self._archive, self._standing.conditions
        assert archive is not None
        archive.background.wait()
        self._recorder.close()
        self._engine.take_logged()
        self._layout.peers.from_first("a rollback", lambda: archive.roll_back_to(step))
        loop, _ = self._taken_up(resume.Start(None, None, accept_changes=True))
        self._standing.conditions = conditions
        self._engine.parts.unclaimed.clear()
        self._recorder.open(has_work=True, is_a_start=False)
        return loop

    def _fail(self, recorder: Recorder, error: BaseException) -> None:
        watchdog = self._layout.world.watchdog
        elsewhere = watchdog and watchdog.blame(error)
        can_save = isinstance(error, NonFiniteError | DataError) and (watchdog is None or error.is_on_every_rank)
        try:
            if can_save and not self._standing.mid_step and self._state.in_epoch and self._state.status == "running":
                recorder.save_and_wait()
            elif self._archive is not None and not isinstance(error, SystemExit):
                self._archive.background.wait()
        finally:
            with suppress(StorageError):  # the first error is the one to show
                recorder.record("failed", error=elsewhere.reason if elsewhere else f"{type(error).__name__}: {error}")
            with suppress(StorageError):
                recorder.close()
            if isinstance(error, Exception):
                recorder.write_report()
        if isinstance(error, Exception):
            self._engine.fire_event(Events.EXCEPTION_RAISED, error)
