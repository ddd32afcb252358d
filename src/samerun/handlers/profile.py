"""A torch.profiler trace of a few steps."""

import logging
import os
from pathlib import Path

from torch import profiler

from samerun.base.errors import ConfigError, require_count
from samerun.base.files import writing
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.parallel.place import rank

logger = logging.getLogger(__name__)


class Profile:
    """Traces `steps` steps, after the first `skip`, into `folder` or the run's `profile/`. Perfetto opens the file."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, skip: int = 5, steps: int = 3) -> None:
        require_count("skip", skip, least=0)
        require_count("steps", steps)
        self._folder = None if folder is None else Path(folder).expanduser()
        self._skip = skip
        self._steps = steps
        self._profiler: profiler.profile | None = None

    def attach(self, engine: Engine) -> None:
        folder = self._folder or (engine.run_dir / "profile" if engine.keeps_history and engine.run_dir else None)
        if folder is None:
            raise ConfigError("Profile needs a folder, since there is no run_dir.")
        of_rank = f"-rank-{rank()}" if rank() else ""
        self._path = folder / f"steps-{self._skip + 1}-{self._skip + self._steps}{of_rank}.trace.json"
        engine.add_phase(Events.GET_BATCH_STARTED, Phase.PREPARE, self._start)
        engine.add_phase(Events.ITERATION_COMPLETED(once=self._skip + self._steps), Phase.LOG, self._stop)

    def _start(self, engine: Engine) -> None:
        if self._profiler is None and self._skip <= engine.state.iteration < self._skip + self._steps:
            self._profiler = profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()
            engine.scope.callback(self._stop)  # if the run ends first

    def _stop(self) -> None:
        if self._profiler is not None:
            running, self._profiler = self._profiler, None
            running.stop()
            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                running.export_chrome_trace(str(self._path))
            logger.info("Wrote the profile %s.", self._path)
