"""A few updates of a user's trainer, changed in one way, and what was seen of them."""

import dataclasses
import logging
import os
import pickle
import secrets
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samerun.base import hidden, nested, seeds, torch_compat
from samerun.base.denominators import IGNORED_LABEL
from samerun.base.durations import Duration
from samerun.base.errors import ConfigError, SamerunError
from samerun.base.modules import own_parameters
from samerun.checkpoint.weights import model_state
from samerun.data.spec import DataSpec, describe, named_sets
from samerun.engine.events import Events, Phase
from samerun.parallel import shards
from samerun.parallel.place import rank
from samerun.tracking.board import TensorBoard
from samerun.tracking.tracker import Tracker
from samerun.training import checks, losses
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer
from samerun.training.unsaved import by_name

Build = Callable[[], Sequence[Any]]

_BATCHES_TO_EVALUATE, _VALUES_OF_A_GRADIENT = 2, 4096
_NEVER = Duration.parse(sys.maxsize, "never")


@dataclass(frozen=True)
class Trial:
    steps: int
    pause_at: int | None = None
    folder: Path | None = None  # to pause into, or to resume from
    processes: int = 1
    micro_batch_size: int | None = None  # instead of the user's own
    evaluates: bool = False  # after every update
    is_at_rest: bool = False  # in full precision, and at a learning rate of 0, so that the weights stay the same
    has_dropout: bool = True
    has_noise: bool = True  # from torch's rand and randn in the step


@dataclass
class StepRecord:
    """Of one update."""

    data: str
    losses: dict[str, float]
    tensors: dict[str, str]  # digests of the model's state after it
    gradients: dict[str, torch.Tensor]  # a spread of the values of each
    hidden: dict[str, str]  # before it
    parts: list[dict[str, float]]  # the loss terms of each micro-batch


@dataclass
class Record:
    start: dict[str, str] = field(default_factory=dict)
    steps: dict[int, StepRecord] = field(default_factory=dict)
    trainable: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # trainable, and not in the optimizer
    unstepped: list[str] = field(default_factory=list)  # trainable, and only in optimizers that have not stepped
    batch_norms: list[str] = field(default_factory=list)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # a spread of the values of each, at the end
    warnings: list[str] = field(default_factory=list)  # the run's own
    first_epoch: int = 0  # its length, as far as it was seen
    largest_batch: int = 0
    largest_micro_batch: int = 0
    has_ready_batches: bool = False
    fixes_micro_batch: bool = False
    is_bitwise: bool = False
    rounding: float = 0.0
    step_draws: bool = False
    has_ignored_labels: bool = False
    has_a_gpu_for_each: bool = True
    can_evaluate: bool = True
    error: str | None = None


@dataclass(frozen=True)
class Work:
    build: Build
    trial: Trial
    scratch: Path
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)  # which a script sets outside `build`

    def __call__(self) -> int:
        record = Record()
        for stream in (sys.stdout, sys.stderr):  # the user's own prints, once for each trial, would bury the verdicts
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if self.trial.is_at_rest:  # TF32 rounds 8,000 times as coarsely as float32, and convolutions use it by default
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        torch.set_num_threads(1)  # a fork cannot use its parent's threads
        seeds.seed(secrets.randbits(32))  # as in a new process
        torch.set_default_dtype(self.default_dtype)
        logging.getLogger("samerun").addHandler(logged := BufferingHandler(sys.maxsize))
        try:
            self._fit(record)
        except _Enough:
            pass
        except Exception as error:
            record.error = str(error) if isinstance(error, SamerunError) else traceback.format_exc()
        record.warnings = [each.getMessage() for each in logged.buffer if each.levelno == logging.WARNING]
        (self.scratch / f"record-{rank()}").write_bytes(pickle.dumps(record))
        return 0

    def _fit(self, record: Record) -> None:
        built, trial = self.build(), self.trial
        if not (isinstance(built, tuple | list) and len(built) in (2, 3) and isinstance(built[0], Trainer)):
            raise ConfigError("The function given to check must return (trainer, train) or (trainer, train, valid).")
        trainer, train, valid = built[0], built[1], built[2] if built[2:] else None
        sets = {
            prefix.removeprefix("valid/")[:-1]: dataclasses.replace(describe(data), max_batches=_BATCHES_TO_EVALUATE)
            for prefix, data in named_sets(train, valid).items()
        }
        _redirect(trainer, trial, trial.folder or self.scratch / "run")
        little = next(iter(sets.values()), None) or dataclasses.replace(describe(train), max_batches=1)
        train = _with_short_epochs(trainer, train, trial.steps)
        _Observer(record, trial, little).attach(trainer)
        with nullcontext() if trial.has_dropout else _WithoutDropout(trainer.model, trial.has_noise):
            trainer.fit(train, sets.get("") or sets or None)


def _redirect(trainer: Trainer, trial: Trial, folder: Path) -> None:
    """Away from the user's run folder, mirror and trackers."""
    executor, runtime = trainer._executor, trainer._executor.runtime
    trainer.run_dir = folder
    trainer._checkpoint_options = dataclasses.replace(trainer._checkpoint_options, mirror=None)
    for name in [name for name, part in trainer.parts.items() if isinstance(part, Tracker)]:
        del trainer.parts[name]
    TensorBoard(enabled=False).attach(trainer)
    runtime = dataclasses.replace(runtime, micro_batch_size=trial.micro_batch_size or runtime.micro_batch_size)
    runtime, executor.threads = dataclasses.replace(runtime, threads=1), 1
    if trial.is_at_rest:
        runtime, executor.precision = dataclasses.replace(runtime, mixed_precision=None), None
        trainer._plan = dataclasses.replace(trainer._plan, evaluate_every=trainer._plan.evaluate_every and _NEVER)
    executor.runtime = runtime
    if not any(map(checks.can_roll_back, trainer.handlers)):  # writing each best model would take long
        vars(trainer)["_save_if_due"] = lambda epoch_ended: None


def _with_short_epochs(trainer: Trainer, train: Any, steps: int) -> DataSpec:
    """Three epochs in all, if the run has as many, so that what happens between them is tried too."""
    plan, spec = trainer._plan, describe(train, trainer._plan.batch_size)
    length = max(steps // 3, -(-steps // (plan.epochs or steps)))
    if spec.is_stream or plan.epoch_length is not None:  # a stream cannot start its next pass early
        trainer._plan = dataclasses.replace(plan, epoch_length=min(length, plan.epoch_length or length))
        return spec
    return dataclasses.replace(spec, max_batches=length)


class _Enough(BaseException):
    """Ends a trial without the cost of saving it."""


class _Observer(Handler):
    def __init__(self, record: Record, trial: Trial, valid: Any) -> None:
        self.lr_factor = 0.0 if trial.is_at_rest else 1.0
        self._record, self._trial, self._valid = record, trial, valid
        self._parts: list[dict[str, float]] = []
        self._stepped: set[torch.Tensor] = set()

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        step, model, record = trainer._step, trainer.model, self._record
        handlers = {name: part for name, part in trainer.parts.items() if part is not self}
        self._handlers = handlers | by_name(trainer.event_handlers())
        self._is_updating, self._run = False, trainer._executor.run
        vars(trainer._executor)["run"] = self._watched_run
        record.can_evaluate = step.can_evaluate
        record.rounding = max(
            (torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point()), default=0
        )
        record.has_a_gpu_for_each = trainer._layout.device.type == "cpu" or torch.cuda.device_count() > 1
        trainer.add_phase(Events.ITERATION_COMPLETED, Phase.PREPARE, lambda: vars(self).update(_is_updating=False))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._note)

    def before_fit(self, trainer: Trainer) -> None:
        self._roots = {"model": trainer.model, **trainer._read_in_training(), **self._handlers}
        self._record.has_ready_batches = trainer._train_data.items_are_batches
        self._record.fixes_micro_batch = trainer.runtime.fixed_micro_batch_size is not None
        self._record.is_bitwise = trainer.runtime.bitwise

    def before_update(self, trainer: Trainer) -> None:
        self._record.start = self._record.start or _digests(trainer.model)
        saved = trainer.model.state_dict(keep_vars=True).values()
        self._hidden, self._parts, self._is_updating = hidden.digests(hidden.reachable(self._roots, saved)), [], True
        self._gradients: dict[str, torch.Tensor] = {}
        for optimizer in trainer.optimizers.values() if self._trial.is_at_rest else ():
            for group in optimizer.param_groups:
                if group.get("lr"):  # a handler has set a learning rate of its own
                    group["lr"] = 0.0

    def before_step(self, trainer: Trainer, names: list[str]) -> None:
        held = set(trainer.optimizers.parameters(names))
        self._stepped |= held
        for name, parameter in own_parameters(trainer.model).items():
            if parameter in held and parameter.grad is not None:
                self._gradients[name] = _spread(parameter.grad) + self._gradients.get(name, 0)

    def _watched_run(self, step_fn: Any, *arguments: Any) -> Any:
        def watched(model: Any, batch: Any) -> Any:
            before = hidden.digest_of(seeds.capture())
            output = step_fn(model, batch)
            self._record.step_draws |= hidden.digest_of(seeds.capture()) != before
            with suppress(ConfigError):  # what u.map and a BatchLoss's forward_fn return is no loss
                self._parts.append({name: float(term.detach()) for name, term in losses.terms_of(output).items()})
            return output

        return self._run(watched if self._is_updating else step_fn, *arguments)

    def _note(self, trainer: Trainer) -> None:
        record, state, parameters = self._record, trainer.state, own_parameters(trainer.model)
        assert state.global_batch is not None
        micro_batches, held = state.global_batch.micro_batches, set(trainer.optimizers.parameters())
        data = hidden.digest_of([micro.data for micro in micro_batches])
        record.steps[state.iteration] = StepRecord(
            data, state.output, _digests(trainer.model), self._gradients, self._hidden, self._parts
        )
        record.trainable = [name for name, each in parameters.items() if each.requires_grad]
        record.left_out = [name for name in record.trainable if parameters[name] not in held]
        record.unstepped = [name for name in record.trainable if parameters[name] not in self._stepped]
        norms = (pair for pair in trainer.model.named_modules() if torch_compat.is_batch_norm(pair[1]))
        record.batch_norms = [name for name, module in norms if module.training]
        record.largest_micro_batch = max([record.largest_micro_batch, *(micro.size for micro in micro_batches)])
        record.largest_batch = max(record.largest_batch, state.batch_size)
        record.first_epoch += state.epoch == 1
        buffers = ((name, each) for name, each in model_state(trainer.model).items() if type(each) is torch.Tensor)
        record.buffers = {name: _spread(each) for name, each in buffers if each.is_floating_point()}
        tensors = (each for each in nested.leaves([micro.data for micro in micro_batches]) if torch.is_tensor(each))
        record.has_ignored_labels |= any(
            each.dtype == torch.int64 and (each == IGNORED_LABEL).any() for each in tensors
        )
        if self._trial.evaluates:
            trainer.evaluate(self._valid)
        if state.iteration == self._trial.pause_at:
            trainer.interrupt()
        elif state.iteration >= self._trial.steps:
            trainer._layout.peers.gather("the end of a trial", None)
            raise _Enough


class _WithoutDropout(TorchFunctionMode):
    """Dropout draws for each micro-batch, so it would hide whether anything else depends on the split."""

    def __init__(self, model: nn.Module, has_noise: bool) -> None:
        super().__init__()
        self._has_noise = has_noise
        for module in model.modules():
            if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.Dropout):  # an attention kernel may be given its rate
                module.p = 0.0
            elif isinstance(getattr(module, "attention_dropout", None), float):
                vars(module)["attention_dropout"] = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.rstrip("_123d").endswith("dropout") and args:
            return args[0]
        if not self._has_noise and name in ("rand", "rand_like", "randn", "randn_like"):
            with seeds.preserved():
                return function(*args, **kwargs).fill_(0.4)
        if name == "scaled_dot_product_attention":
            args, kwargs = (
                (args, kwargs | {"dropout_p": 0.0}) if len(args) < 5 else ((*args[:4], 0.0, *args[5:]), kwargs)
            )
        return function(*args, **kwargs)


def _digests(model: nn.Module) -> dict[str, str]:
    return {name: hidden.digest_of(shards.whole(each)) for name, each in model_state(model).items()}


def _spread(gradient: torch.Tensor) -> torch.Tensor:
    flat: torch.Tensor = shards.whole(gradient).detach().to_dense().reshape(-1)
    return flat[:: 1 + len(flat) // _VALUES_OF_A_GRADIENT].cpu().clone()
