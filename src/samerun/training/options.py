"""The trainer's options. `Runtime` is how a run executes; `Plan` is what it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from samerun.base.durations import Duration, seconds_in
from samerun.base.errors import ConfigError, require_choice, require_count


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How the run executes. Any of this may change between two starts, except what `bitwise` holds fixed."""

    micro_batch_size: int | Literal["auto"] | None = None
    eval_batch_size: int | None = None
    device: str | torch.device = "auto"
    mixed_precision: Literal["auto", "bf16", "fp16"] | None = None
    compile: bool = False
    deterministic: bool | Literal["auto"] = "auto"
    bitwise: bool = False
    threads: int | None = None
    shard: bool = False
    shard_size: int | None = None
    tensor_parallel: int = 1
    tensor_plan: Mapping[str, Any] | None = None
    recompute: bool = False
    timeout: str | float = "30 minutes"
    progress: bool = True
    log_level: str = "info"
    timeout_seconds: float = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.micro_batch_size != "auto":
            require_count('micro_batch_size, unless it is "auto",', self.micro_batch_size)
        require_count("eval_batch_size", self.eval_batch_size)
        require_count("threads", self.threads)
        require_count("shard_size", self.shard_size)
        require_count("tensor_parallel", self.tensor_parallel or 0)
        if not isinstance(self.shard, bool):
            raise ConfigError(f"shard must be True or False, not {self.shard!r}. A number of ranks is shard_size.")
        if self.tensor_plan is not None and not (isinstance(self.tensor_plan, Mapping) and self.tensor_plan):
            raise ConfigError(f'tensor_plan must be a dict such as {{"up": "colwise"}}, not {self.tensor_plan!r}.')
        object.__setattr__(self, "timeout_seconds", seconds_in(self.timeout, "timeout"))
        require_choice("mixed_precision", self.mixed_precision, (None, "auto", "bf16", "fp16"))
        if isinstance(self.deterministic, str) and self.deterministic != "auto":
            raise ConfigError(f'deterministic must be True, False or "auto", not {self.deterministic!r}.')
        require_choice("log_level", str(self.log_level).lower(), ("debug", "info", "warning", "error"))
        if not isinstance(self.bitwise, bool):
            raise ConfigError(f"bitwise must be True or False, not {self.bitwise!r}.")
        if self.bitwise and (reason := self._why_not_bitwise()):
            raise ConfigError(f"bitwise=True {reason}")

    def _why_not_bitwise(self) -> str | None:
        if self.fixed_micro_batch_size is None:
            basis = "the free memory" if self.micro_batch_size else "the number of processes"
            return (
                f"needs a fixed micro_batch_size. With {self.micro_batch_size!r}, the split of a batch depends on "
                f"{basis}, and the bits on the split. Set a number, such as batch_size over the most processes "
                "that the run will have."
            )
        if self.tensor_parallel > 1:
            return (
                f"cannot hold with tensor_parallel={self.tensor_parallel}, which splits the sums within a layer over "
                "the ranks. To split the weights, use shard=True instead."
            )
        if not self.deterministic:
            return "needs deterministic kernels, which deterministic=False switches off. Leave that out."
        return None

    @property
    def threads_of_a_new_run(self) -> int | None:
        """Launchers choose torch's threads by the number of processes, so `bitwise` cannot leave it to them."""
        return self.threads or (1 if self.bitwise else None)

    @property
    def fixed_micro_batch_size(self) -> int | None:
        return None if isinstance(self.micro_batch_size, str) else self.micro_batch_size


@dataclass(frozen=True)
class Plan:
    """The batches, the length and the evaluations of a run."""

    batch_size: int | None
    epochs: int | None
    steps: int | None
    epoch_length: int | None
    seed: int
    evaluate_every: Duration | None
    evaluate_first: bool

    def __post_init__(self) -> None:
        for name, least in (("batch_size", 1), ("epochs", 0), ("steps", 0), ("epoch_length", 1)):
            require_count(name, getattr(self, name), least)
        if self.epochs is not None and self.steps is not None:
            raise ConfigError(f"Both epochs={self.epochs} and steps={self.steps} give the run's length. Keep one.")
