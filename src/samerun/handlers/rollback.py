"""Going back to before a spike in the loss, and passing over the batches that caused it."""

import logging
import math
import statistics
from typing import Any

from samerun.base.errors import ConfigError, SpikeError, listing, require_count
from samerun.base.log_buffer import log
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LEAST_HISTORY = 10
# Late in a run, one hard sample is many deviations. So a loss is also measured against what the run has gained:
# it is high if it undoes a tenth of that, and a spike at once only if it is far worse than when the run began.
_HIGH, _FAR_WORSE = 0.1, 2.0
_HIGH_IN_A_ROW = 3
_SAME_TROUBLE_WITHIN = 10  # steps


class RollBackOnSpike(Handler):
    """Goes back to a checkpoint from before a spike in the loss, and skips the batches to blame.

    From the tenth update on, a loss is high if it is `threshold` standard deviations above the mean of the last
    `window` updates, and undoes a tenth of what the run has gained. A spike is three high losses in a row, a single one
    that undoes twice the run's gain, or one that is not finite.

    It keeps the last two of the checkpoints that it makes every `every` steps. Timed ones are never used, or the clock
    would decide the result. The first try skips the spike's batches and the one before. If another spike comes within
    ten steps, the next reaches twice as far back. After `tries`, it raises `SpikeError`.

    A sampler or a stream that changes itself from pass to pass needs a `state_dict` or `set_epoch` to be taken back.
    """

    def __init__(self, *, every: int = 100, window: int = 50, threshold: float = 8.0, tries: int = 4) -> None:
        require_count("every", every)
        require_count("window", window, least=_LEAST_HISTORY)
        require_count("tries", tries)
        if not threshold > 0:
            raise ConfigError(f"threshold is a number of standard deviations, and must be above 0, not {threshold!r}.")
        self._every, self._window, self._threshold, self._tries = every, window, threshold, tries
        self._losses: list[float] = []
        self._high: list[float] = []  # the latest high losses, kept out of the mean until they prove to be no spike
        self._highest_mean, self._full_size = -math.inf, 1
        self._terms: list[str] | None = None  # the loss terms that it follows, under an update_fn
        # These outlast a rollback.
        self._anchors: list[int] = [0]  # the steps whose checkpoints the run may go back to
        self._spikes: list[dict[str, Any]] = []  # each with its step, its loss, its try and the first step to blame
        self._is_going_back = self._has_begun = False

    def checkpoint_steps(self) -> list[int]:
        return self._anchors

    def skips_non_finite(self, trainer: Trainer, names: list[str]) -> bool:
        return True

    def skips_batch(self, trainer: Trainer) -> bool:
        step = trainer.state.iteration
        if not (spikes := [each for each in self._spikes if each["first"] <= step <= each["step"]]):
            return False
        samples = sorted((each for own in trainer.gather(trainer.state.samples) for each in own), key=_in_order)
        log("rollback/spike_step", spikes[-1]["step"])
        log("rollback/samples", ", ".join(map(str, samples)))
        return True

    def rolls_back_to(self, trainer: Trainer, loss: float | None) -> int | None:
        step = trainer.state.iteration
        if loss is not None and math.isfinite(loss) and trainer.update_fn is not None:
            loss = self._without_occasional_terms(trainer.state.output)
        if loss is not None and self._is_spike(loss, trainer.state.batch_size):
            return self._blame(step, loss)
        if step % self._every == 0:
            self._anchors = [*self._anchors[-1:], step]
        return None

    def resume_settings(self) -> dict[str, Any]:
        return {"RollBackOnSpike.rule": [self._every, self._window, self._threshold]}

    def state_dict(self) -> dict[str, Any]:
        recent = {"losses": self._losses, "high": self._high, "highest": self._highest_mean, "size": self._full_size}
        return recent | {"terms": self._terms, "anchors": self._anchors, "spikes": self._spikes}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """After a kill in the middle of a rollback, the run meets the same spike again and decides the same."""
        self._losses, self._high, self._terms = saved["losses"], saved["high"], saved.get("terms")
        self._highest_mean, self._full_size = saved["highest"], saved["size"]
        if not self._is_going_back:
            self._anchors, self._spikes = saved["anchors"], saved["spikes"]
        self._is_going_back, self._has_begun = False, True

    def before_update(self, trainer: Trainer) -> None:
        if (
            not self._has_begun and trainer.state.iteration > 1
        ):  # it was added to a run that has no step 0 to go back to
            self._anchors = []
        self._has_begun = True

    def _without_occasional_terms(self, output: dict[str, float]) -> float | None:
        """A term that only some updates have, such as a lazy penalty, would look like a spike each time."""
        terms = output.keys() - {"loss"}
        if self._terms is None or terms < set(self._terms):
            self._terms, self._losses, self._high, self._highest_mean = sorted(terms), [], [], -math.inf
        if not terms.issuperset(self._terms):
            return None
        return output["loss"] - sum(output[name] for name in sorted(terms.difference(self._terms)))

    def _is_spike(self, loss: float, size: int) -> bool:
        """A loss that is no spike is added to the recent ones."""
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
            raise (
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
