"""Going back to before a spike in the loss, and passing over the batches that caused it."""

import logging
import math
import statistics
from typing import Any

from samerun.base.errors import ConfigError, SpikeError, listing, require_count
from samerun.base.log_buffer import log
from samerun.data.spec import is_plain_iterator
from samerun.parallel.peers import on_every_rank
from samerun.training.handler import Handler
from samerun.training.setup import Job

logger = logging.getLogger(__name__)

_LEAST_HISTORY = 10
# Late in a run, one hard sample is many deviations. So a loss is also measured against what the run has gained:
# it is high if it undoes a tenth of that, and a spike at once only if it is far worse than when the run began.
_HIGH, _FAR_WORSE = 0.1, 2.0
_HIGH_IN_A_ROW = 3
_SAME_TROUBLE_WITHIN = 10  # steps


class RollBackOnSpike(Handler):
    """A loss is high at `threshold` deviations above the mean of the last `window` updates. It is a spike if it stays
    so, is far worse than when the run began, or is not finite.

    The run has a checkpoint every `every` steps, goes back to one from before the spike, and skips the spike's batches
    and the one before. If the spike comes straight back, it reaches twice as far, up to `tries` times in all.
    """

    def __init__(self, *, every: int = 100, window: int = 50, threshold: float = 8.0, tries: int = 4) -> None:
        require_count("every", every)
        require_count("window", window, least=_LEAST_HISTORY)
        require_count("tries", tries)
        if not threshold > 0:
            raise ConfigError(f"threshold is a number of standard deviations, and must be above 0, not {threshold!r}.")
        self._every, self._window, self._threshold, self._tries = every, window, threshold, tries
        self._losses: list[float] = []
        self._high: list[float] = []  # the latest, which stay out of the mean until it is known what they are
        self._highest_mean, self._full_size = -math.inf, 1
        # These outlast a rollback.
        self._anchors: list[int] = [0]
        self._spikes: list[dict[str, Any]] = []  # each with its step, its loss, its try and the first step to blame
        self._is_going_back = self._has_begun = False

    def prepare(self, job: Job) -> None:
        if job.setup.folder is None:
            raise ConfigError("RollBackOnSpike goes back to a checkpoint, so the Trainer needs a run_dir.")
        if is_plain_iterator(job.train.dataset):
            raise ConfigError("RollBackOnSpike reads data again, which an iterator cannot. Pass a list or an iterable.")
        self._layout = job.setup.executor.layout

    def anchors(self) -> list[int]:
        return self._anchors

    def skips_non_finite(self) -> bool:
        return True

    def skips_batch(self, engine: Any) -> bool:
        step = engine.state.iteration
        if not (spikes := [each for each in self._spikes if each["first"] <= step <= each["step"]]):
            return False
        own = [sample for micro in engine.state.global_batch.micro_batches for sample in micro.samples]
        samples = sorted(
            (each for share in self._layout.gather("a skipped batch", own) for each in share), key=_in_order
        )
        log("rollback/spike_step", spikes[-1]["step"])
        log("rollback/samples", ", ".join(map(str, samples)))
        return True

    def goes_back_to(self, engine: Any, loss: float | None) -> int | None:
        step = engine.state.iteration
        if loss is not None and self._is_spike(loss, engine.state.global_batch.size):
            return self._blame(step, loss)
        if step % self._every == 0:
            self._anchors = [*self._anchors[-1:], step]
        return None

    def resume_settings(self) -> dict[str, Any]:
        return {"RollBackOnSpike.rule": [self._every, self._window, self._threshold]}

    def state_dict(self) -> dict[str, Any]:
        recent = {"losses": self._losses, "high": self._high, "highest": self._highest_mean, "size": self._full_size}
        return recent | {"anchors": self._anchors, "spikes": self._spikes}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """After a kill in the middle of a rollback, the run meets the same spike again and decides the same."""
        self._losses, self._high = saved["losses"], saved["high"]
        self._highest_mean, self._full_size = saved["highest"], saved["size"]
        if not self._is_going_back:
            self._anchors, self._spikes = saved["anchors"], saved["spikes"]
        self._is_going_back, self._has_begun = False, True

    def before_update(self, engine: Any) -> None:
        if not self._has_begun and engine.state.iteration > 1:  # it was added to a run that has no step 0 to go back to
            self._anchors = []
        self._has_begun = True

    def _is_spike(self, loss: float, size: int) -> bool:
        """A loss that is none joins the recent ones."""
        if not math.isfinite(loss):
            return True
        self._full_size = max(self._full_size, size)
        if len(self._losses) >= _LEAST_HISTORY:
            mean = statistics.fmean(self._losses)
            deviation = math.sqrt(statistics.fmean((each - mean) * (each - mean) for each in self._losses))
            self._highest_mean = max(self._highest_mean, mean)
            gain = self._highest_mean - mean
            excess = (loss - mean) * size / self._full_size  # as the same samples would raise a whole batch
            if excess > max(self._threshold * deviation, _HIGH * gain):
                if excess > _FAR_WORSE * gain or len(self._high) + 1 == _HIGH_IN_A_ROW:
                    return True
                self._high = [*self._high, loss]
                return False
        self._losses, self._high = [*self._losses, *self._high, loss][-self._window :], []
        return False

    def _blame(self, step: int, loss: float) -> int:
        again = self._spikes and abs(step - self._spikes[-1]["step"]) <= _SAME_TROUBLE_WITHIN
        tries = self._spikes[-1]["try"] + 1 if again else 1
        if tries > self._tries or not self._anchors:
            steps = listing(each["step"] for each in self._spikes[-self._tries :])
            why = (
                f"although the run has gone back from spikes at steps {steps}"
                if self._anchors
                else "too early to go back"
            )
            raise on_every_rank(
                SpikeError(
                    f"The loss spikes to {loss:.4g} at step {step}, {why}. The checkpoints are intact. "
                    f"`samerun replay RUN --step {step}` shows its samples. If they are sound, lower the learning rate "
                    "and go on with --accept-changes, or give RollBackOnSpike more tries."
                )
            )
        began = min(step - len(self._high), self._spikes[-1]["step"] if again else step)
        first = max(began - 2**tries, self._anchors[0]) + 1
        self._anchors = [anchor for anchor in self._anchors if anchor < first]
        self._spikes.append({"step": step, "loss": loss, "try": tries, "first": first})
        self._is_going_back = True
        message = "The loss spikes to %.4g at step %d. The run goes back to step %d, and skips steps %d to %d."
        logger.warning(message, loss, step, self._anchors[-1], first, step)
        return self._anchors[-1]


def _in_order(sample: Any) -> tuple[int, str]:
    """Numbers by their size, and whatever else a sampler may give."""
    return len(str(sample)), str(sample)
