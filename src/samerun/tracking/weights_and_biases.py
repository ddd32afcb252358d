"""Weights & Biases. Its history cannot be truncated, so a line is sent once a checkpoint has made it final."""

import html
import io
import json
import threading
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any

from samerun.base.errors import require_package
from samerun.base.files import write_text
from samerun.base.pictures import Picture
from samerun.engine.state import Status
from samerun.tracking.history import Line
from samerun.tracking.tracker import Tracker

_SECONDS_BETWEEN_PREVIEWS = 10.0
_LINES_BETWEEN_SAVES = 100


class WandB(Tracker):
    """`options` go to `wandb.init`. Between checkpoints, the newest numbers are shown under `live/`.

    W&B cannot delete steps, so a line is sent once a checkpoint has made it final. A resume keeps the run's id, and
    `resume_from` gets a new one. Steps repeat after a rollback or a damaged checkpoint, and up to 100 lines can after a
    kill during sending.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        require_package("wandb", "wandb")
        self._options = {"project": project, **options}
        self._id: str = self._options.pop("id", None) or uuid.uuid4().hex[:12]
        self._run: Any = None
        self._sending = threading.Lock()

    def open(self, folder: Path | None, lines: int) -> int:
        self._folder, self._sent = folder, lines
        self._waiting: deque[Line] = deque()
        self._previewed_at = -_SECONDS_BETWEEN_PREVIEWS
        if folder is None:
            return self._sent
        self._state_file = folder / "wandb" / "samerun.json"
        self._state_file.parent.mkdir(exist_ok=True)
        state: Any = (
            json.loads(self._state_file.read_bytes()) if self._state_file.exists() else {"id": self._id, "lines": 0}
        )
        self._id, self._sent = state["id"], min(state["lines"], self._sent)
        return int(state["lines"])

    def write(self, lines: list[Line]) -> None:
        self._waiting.extend(lines)
        # Skip the preview while the checkpoint thread is sending, so that training never waits for the lock.
        is_due = lines and time.monotonic() - self._previewed_at >= _SECONDS_BETWEEN_PREVIEWS
        if is_due and self._sending.acquire(blocking=False):
            try:
                numbers = {
                    name: value for line in lines for name, value in line.items() if isinstance(value, int | float)
                }
                self._started().log({f"live/{name}": value for name, value in numbers.items()})
                self._previewed_at = time.monotonic()
            finally:
                self._sending.release()

    def saved(self, lines: int) -> None:
        with self._sending:
            while self._sent < lines and self._waiting:
                line = self._waiting.popleft()
                self._started().log({name: _converted(value) for name, value in line.items() if value is not None})
                self._sent += 1
                if self._sent == lines or self._sent % _LINES_BETWEEN_SAVES == 0:
                    self._save_state()

    def ended(self, status: Status) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            if status == "paused":
                run.mark_preempting()  # which W&B heeds only with an exit code other than 0
            run.finish(exit_code=int(status in ("paused", "failed")))

    def _started(self) -> Any:
        if self._run is None:
            import wandb

            self._save_state()
            ours: dict[str, Any] = {"resume": "allow", "reinit": "create_new"}
            if self._folder is not None:
                ours |= {"dir": self._folder, "name": self._folder.resolve().name}
            self._run = wandb.init(id=self._id, **ours | self._options)
            self._run.define_metric("live/*", step_metric="live/step")
            self._run.define_metric("*", step_metric="step", step_sync=False)
        return self._run

    def _save_state(self) -> None:
        if self._folder is not None:
            write_text(self._state_file, json.dumps({"id": self._id, "lines": self._sent}))


def _converted(value: Any) -> Any:
    import wandb
    from PIL import Image

    if isinstance(value, Picture):
        return wandb.Image(Image.open(io.BytesIO(value.png)))
    return wandb.Html(f"<pre>{html.escape(value)}</pre>", inject=False) if isinstance(value, str) else value
