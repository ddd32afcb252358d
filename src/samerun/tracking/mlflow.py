"""MLflow. Its metrics cannot be truncated, so a line is sent once a checkpoint has made it final."""

import io
import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from samerun.base.errors import require_package
from samerun.base.iterables import chunks
from samerun.base.pictures import Picture
from samerun.engine.state import Status
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import Line, read_backwards
from samerun.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

# Tags. The server knows how far it has been told, so a kill between two requests repeats nothing.
_RUN, _LINES, _STEP = "samerun.run", "samerun.lines", "samerun.step"
_METRICS_IN_A_REQUEST, _LONGEST_PARAM = 900, 6000
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "paused": "KILLED"}


class MLflow(Tracker):
    """Sends the settings, metrics and samples to an MLflow run, at each checkpoint. A resume continues that run.

    `experiment` and `tracking_uri` default to MLflow's own settings, and `name` to the run folder's. MLflow cannot
    delete steps, so a run that goes back to an earlier checkpoint gets a new MLflow run with its true history.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require_package("mlflow", "mlflow")
        self._experiment, self._uri, self._name, self._tags = experiment, tracking_uri, name, dict(tags or {})
        self._id: str | None = None
        self._keys: dict[str, str] = {}
        self._sending = threading.Lock()

    def open(self, folder: Path | None, lines: int) -> int:
        import mlflow

        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # or a dead server holds training for minutes
        self._client = mlflow.MlflowClient(self._uri)
        self._folder = None if folder is None else RunFolder(folder)
        self._waiting: deque[Line] = deque()
        self._has_params, held = False, 0
        if self._folder is not None:
            self._id, held = self._continued(self._folder, lines)
        elif self._id is None:
            self._id = self._new_run(self._name, {})
        self._client.update_run(self._id, "RUNNING")
        self._sent = min(held, lines)
        return held

    def write(self, lines: list[Line]) -> None:
        self._waiting.extend(lines)

    def saved(self, lines: int) -> None:
        from mlflow.entities import Metric, RunTag

        with self._sending:
            metrics, now = [], round(1000 * time.time())
            while self._sent < lines and self._waiting:
                line = self._waiting.popleft()
                step = line.get("step", 0)
                for name, value in line.items():
                    if isinstance(value, str | Picture):
                        self._send_sample(f"samples/step-{step:08d}/{self._key(name).replace('/', '-')}", value)
                    elif value is not None and name != "step" and (name != "epoch" or "train/loss" in line):
                        metrics.append(Metric(self._key(name), float(value), now, step))
                self._sent += 1
                upcoming = len(self._waiting[0]) if self._sent < lines and self._waiting else _METRICS_IN_A_REQUEST
                if len(metrics) + upcoming >= _METRICS_IN_A_REQUEST:
                    *first, last = [*chunks(metrics, _METRICS_IN_A_REQUEST)] or [[]]
                    for each in first:
                        self._client.log_batch(self._id, each)
                    tags = [RunTag(_LINES, str(self._sent)), RunTag(_STEP, str(step))]
                    self._client.log_batch(self._id, last, tags=tags)
                    metrics = []
            self._send_params()

    def ended(self, status: Status) -> None:
        if status in _STATUSES:
            self._send_params()
            self._client.update_run(self._id, _STATUSES[status])

    def _continued(self, folder: RunFolder, lines: int) -> tuple[str, int]:
        """The id of the folder's run on the server, and how many lines that has."""
        record = folder.read_record()
        identity = f"{record['id']}{record.get('resumed_from', {}).get('checksum', '')}"
        for run in self._client.search_runs([self._experiment_id()], f"tags.`{_RUN}` = '{identity}'"):
            held, step = (int(run.data.tags.get(key, 0)) for key in (_LINES, _STEP))
            if held <= lines or step <= next(read_backwards(folder.history), {}).get("step", 0):
                return run.info.run_id, held
            logger.warning("MLflow has steps up to %d, which this run has undone. It goes on in a new run there.", step)
            self._client.set_tag(run.info.run_id, _RUN, "superseded")
            self._client.update_run(run.info.run_id, "KILLED")
        return self._new_run(self._name or folder.path.resolve().name, {_RUN: identity}), 0

    def _new_run(self, name: str | None, tags: dict[str, str]) -> str:
        return str(self._client.create_run(self._experiment_id(), tags=self._tags | tags, run_name=name).info.run_id)

    def _experiment_id(self) -> str:
        if (name := self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")) is None:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))

    def _send_params(self) -> None:
        """MLflow refuses a new value for a parameter, so a setting that has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        if self._folder is None or self._has_params:
            return
        known = self._client.get_run(self._id).data.params
        given = {self._key(key): value[:_LONGEST_PARAM] for key, value in self._folder.settings().items()}
        new = [Param(key, value) for key, value in given.items() if key not in known]
        changed = [RunTag(f"changed.{key}", value) for key, value in given.items() if known.get(key, value) != value]
        self._client.log_batch(self._id, params=new, tags=changed)
        self._has_params = bool(given)

    def _send_sample(self, path: str, value: str | Picture) -> None:
        from PIL import Image

        if isinstance(value, Picture):
            self._client.log_image(self._id, Image.open(io.BytesIO(value.png)), f"{path}.png")
        else:
            self._client.log_text(self._id, value.encode(errors="replace").decode(), f"{path}.txt")

    def _key(self, name: str) -> str:
        """MLflow takes few characters in a name, and none that reads as a path to elsewhere."""
        if name not in self._keys:
            key = "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w\-. /]", "_", name)[:230].split("/"))
            while key in self._keys.values():
                key += "_"
            if key != name:
                logger.warning("MLflow cannot take the name %r, and gets it as %r.", name, key)
            self._keys[name] = key
        return self._keys[name]
