"""The typed keys that every recipe has. A recipe subclasses `Config` to type its `data` and `model`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator

from samerun.config.handlers import Handlers, Trackers
from samerun.config.optimizer import Optimizer as Optimizer
from samerun.config.section import Count, InputPath, Names, Period, Section, duration, untyped_section
from samerun.data.spec import DataSpec, describe


class Train(Section):
    batch_size: Count = 64
    """Samples in one update, however they are split."""
    epochs: int = Field(default=10, ge=0)
    """The length of the run. 0 only evaluates."""
    steps: int | None = Field(default=None, ge=0)
    """The length in updates. It overrides epochs."""
    epoch_length: Count | None = None
    """Updates in an epoch, if not one pass over the data."""
    lr: float = Field(default=1e-3, gt=0)
    """The learning rate at its peak."""
    schedule: str | list[tuple[int | str, float]] = "cosine"
    """constant, linear, cosine, wsd (warm-up, stable, decay), or points such as [[0, 1], [80%, 1], [100%, 0.1]]."""
    warmup: Period = "5%"
    """How long the learning rate takes to rise to its peak."""
    cooldown: Period | None = None
    """For wsd: how long the learning rate takes to fall to 0 at the end; null is 20%."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm; null for no clipping."""
    seed: int = Field(default=0, ge=0)
    """Seeds the initial weights, the split, the data order and all noise."""
    evaluate_every: Annotated[int | str, duration(never=True)] = "1 epoch"
    """A duration, or never."""
    evaluate_first: bool = False
    """Also evaluate before the first update."""
    init_from: InputPath | None = None
    """A run, checkpoint or safetensors file whose weights to start from."""


class Lora(Section):
    rank: Count | None = None
    """Train adapters of this rank, and freeze the pretrained weights; null trains them all."""
    alpha: float | None = Field(default=None, gt=0)
    """Adapters are scaled by alpha / rank; null is twice the rank."""
    targets: Names = Field(default=[])
    """The layers that get an adapter, such as [q_proj, v_proj] or all-linear; [] is the recipe's choice."""
    # Left out at 0, since the name of an older run's folder is a hash of this section without it.
    dropout: float = Field(default=0.0, ge=0, lt=1, exclude_if=lambda dropout: not dropout)
    """On the input of each adapter, in training."""

    @model_validator(mode="after")
    def _require_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.targets or self.dropout):
            raise ValueError("LoRA is off without a rank. Add one, as in model.lora.rank=8.")
        return self


class Checkpoints(Section):
    every: Annotated[int | str, duration(clock=True, never=True)] = "10 minutes"
    """How often to save."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every: Annotated[int | str, duration(never=True)] | None = None
    """Checkpoints at this interval are never pruned."""
    best: str | None = "loss"
    """The validation metric that chooses best/; null for none."""
    mode: Literal["min", "max"] | None = None
    """min or max; null takes it from the metric."""
    mirror: str | None = None
    """A URL such as s3://bucket/run, to which the run is copied and from which it can resume."""


class Runtime(Section):
    micro_batch_size: Count | Literal["auto"] | None = None
    """Samples in memory at once, or auto. It does not change the update."""
    eval_batch_size: Count | None = None
    """Samples evaluated at once."""
    workers: int = Field(default=0, ge=0)
    """Processes that prepare and load data beside each training process."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    mixed_precision: Literal["auto", "bf16", "fp16"] | None = None
    """bf16, fp16, null for full precision, or auto: bf16 on a GPU that has it. A resumed run keeps what it had."""
    compile: bool = False
    """Run training through torch.compile."""
    deterministic: bool | Literal["auto"] = "auto"
    """Use deterministic GPU kernels. If an operation has none, auto warns and true stops."""
    bitwise: bool = False
    """The same bits on any number of processes. It needs a number as micro_batch_size."""
    threads: Count | None = None
    """torch's threads in each process; null leaves them as they are or, in a new bitwise run, is 1."""
    shard: bool = False
    """Split weights, gradients and optimizer over the processes (FSDP2)."""
    shard_size: Count | None = None
    """Shard within groups of this many processes, and replicate across them."""
    tensor_parallel: Count = 1
    """Split single layers over this many processes."""
    tensor_plan: dict[str, str] | None = None
    """Maps a layer to colwise or rowwise; null takes a Hugging Face model's own plan."""
    recompute: bool = False
    """Activation checkpointing: save memory by running each block again in the backward pass."""
    timeout: str | float = "30 minutes"
    """How long a process may keep the others waiting."""
    progress: bool = True
    """Show progress."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level of message that is shown on the terminal."""


class Config(Section):
    """The keys of every recipe. Subclass it with `Section`s for `data` and `model`, to give those types and help."""

    recipe: str
    """classify, segment, diffusion, dialogue, lm, preference, grpo, or my_module:build."""
    run_dir: str | None = None
    """Where the run is kept; null is runs/<recipe>-<hash of the experiment>."""
    data: Annotated[Any, *untyped_section("data")]
    model: Annotated[Any, *untyped_section("model")]
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    checkpoints: Checkpoints = Checkpoints()
    handlers: Handlers = Handlers()
    trackers: Trackers = Trackers()
    runtime: Runtime = Runtime()

    # By section: for keys that are newer than a release, the values that give that release's behaviour.
    _FORMER_DEFAULTS: ClassVar[dict[str, dict[str, Any]]] = {"optimizer": {"no_decay": []}}
    # The recipe's own sections that decide the result, as `data` and `model` do.
    _EXPERIMENT: ClassVar[tuple[str, ...]] = ()

    # These methods are hooks for the built-in recipes.

    def dependent_defaults(self) -> dict[str, Any]:
        """Defaults, by section, that depend on other keys, such as a lower learning rate for a pretrained model."""
        return {}

    def folds(self) -> list[Self]:
        """One config per fold, if this config describes a whole cross-validation."""
        return []

    def code_named(self) -> dict[str, list[str]]:
        """By key, the user's functions that it names. Whoever opens a run has to name them again."""
        return {}

    def base_model(self) -> str | None:
        """The pretrained model that the run starts from."""
        name = self.model_dump(mode="json")["model"].get("name")
        return name if isinstance(name, str) else None

    def changed(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: self[section].model_copy(update=values)}, deep=True)

    def for_weights(self, path: Path) -> Self:
        """The config for opening the weights that a run of this config saved at `path`."""
        return self


def automatic_precision(frozen_dtype: str = "float32") -> dict[str, Any]:
    """Defaults to mixed precision, unless frozen float16 weights would clash with bf16."""
    return {} if frozen_dtype == "float16" else {"runtime": {"mixed_precision": "auto"}}


def with_workers(data: Any, config: Config) -> DataSpec:
    """`data` with the loader options that the config's `runtime` asks for."""
    spec, workers = describe(data), config.runtime.workers
    options: dict[str, Any] = {"num_workers": workers} if workers else {}
    if config.runtime.device != "cpu" and torch.cuda.device_count():
        options["pin_memory"] = True  # the copy to the GPU then overlaps with compute
    return replace(spec, loader_options=spec.loader_options | options)
