"""The four ways to say what a step is, brought to one form."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from samerun.base import nested
from samerun.base.denominators import denominator_of
from samerun.base.errors import ConfigError
from samerun.base.modules import unwrap
from samerun.training.batch_loss import BatchLoss
from samerun.training.huggingface import Head

StepFn = Callable[[Any, Any], Any]
CountFn = Callable[[Any], Any]


@dataclass(frozen=True)
class Step:
    train: StepFn
    evaluate: StepFn
    count_fn: CountFn | None = None  # it may also return None, for "the samples"
    is_sum: bool = False
    is_users: bool = False  # whether the user's code, not ours, takes the batch apart
    can_evaluate: bool = True
    update_fn: Callable[[Any], Any] | None = None  # if there is one, `train` is not called
    given_count_fn: CountFn | None = None  # for `update_fn`, to whose steps a count that we derive does not apply

    def predict(self, model: Any, batch: Any) -> Any:
        """The model's output for a batch that need not have targets."""
        if hasattr(model, "predict_step"):
            return model.predict_step(batch)
        if isinstance(self.evaluate, BatchLoss):
            return self.evaluate.forward_fn(model, batch)
        try:
            if nested.children(batch) is None:
                return model(batch)
            is_sequence = isinstance(batch, tuple | list)
            if self.is_users and not (is_sequence and len(batch) == 1):
                prediction = _prediction_in(self.evaluate(model, batch))
                if prediction is not None:
                    return prediction
            if is_sequence:
                return model(batch[0])
            inputs = {key: value for key, value in _inputs(model, batch).items() if key != "labels"}
            return _prediction_in(model(**inputs))
        except (KeyError, TypeError, NotImplementedError) as error:
            raise ConfigError(
                f"predict() could not work out how to run the model on these batches ({error!r}). "
                "Tell it: predict(data, step_fn=lambda model, batch: ...)."
            ) from error


def choose_step(
    model: nn.Module, step_fn: StepFn | None, loss_fn: StepFn | None, count_fn: CountFn | None, update_fn: Any
) -> Step:
    if update_fn is not None and not callable(update_fn):
        raise ConfigError(f"update_fn must be a function of an sr.Update, not {update_fn!r}.")
    if isinstance(loss_fn, BatchLoss):
        raise ConfigError("A BatchLoss is a whole step. Pass it as step_fn, not as loss_fn.")
    return replace(_plain_step(model, step_fn, loss_fn, count_fn), update_fn=update_fn, given_count_fn=count_fn)


def _plain_step(model: nn.Module, step_fn: StepFn | None, loss_fn: StepFn | None, count_fn: CountFn | None) -> Step:
    if step_fn is not None and loss_fn is not None:
        raise ConfigError("Both step_fn and loss_fn were given, and only one can be used. Call the loss in step_fn.")
    if step_fn is not None:
        return Step(step_fn, step_fn, count_fn, is_users=True)
    if loss_fn is not None:
        return _from_loss(loss_fn, count_fn)
    if hasattr(model, "train_step"):
        evaluate = _test_step if hasattr(model, "test_step") else _train_step
        return Step(_train_step, evaluate, count_fn, is_users=True)
    has_forward = type(unwrap(model)).forward is not nn.Module.forward
    return replace(_from_model(Head.of(unwrap(model)), count_fn), can_evaluate=has_forward)


def _train_step(model: Any, batch: Any) -> Any:
    return model.train_step(batch)


def _test_step(model: Any, batch: Any) -> Any:
    return model.test_step(batch)


def _from_loss(loss_fn: StepFn, count_fn: CountFn | None) -> Step:
    if isinstance(loss_fn, type):
        raise ConfigError(f"loss_fn is the class {loss_fn.__name__}. Pass an instance: {loss_fn.__name__}().")
    denominator = denominator_of(loss_fn)

    def step(model: nn.Module, batch: Any) -> dict[str, Any]:
        x, y = _pair(batch)
        y_pred = model(x)
        return {"loss": loss_fn(y_pred, y), "y_pred": y_pred, "y": y}

    def count(batch: Any) -> Any:
        return denominator.count(_pair(batch)[1]) if denominator.count else None

    return Step(step, step, count_fn or count, denominator.is_sum)


def _from_model(head: Head | None, count_fn: CountFn | None) -> Step:
    def step(model: nn.Module, batch: Any) -> dict[str, Any]:
        inputs = _inputs(model, batch)
        output = model(**inputs)
        fields = nested.children(output) or getattr(output, "__dict__", {})
        if fields.get("loss") is None:
            raise ConfigError(
                f"model(**batch) gave no loss for a batch with {list(inputs)}. Put the targets in the batch "
                '(a transformers model reads "labels"), or give the Trainer a loss_fn or a step_fn.'
            )
        logits = fields.get("logits")
        if logits is None:
            return fields
        if head is None:
            return {"y_pred": logits, "y": inputs.get("labels"), **fields}
        return {**fields, **head.predictions_and_targets(logits, inputs)}

    return Step(step, step, count_fn or (head.count if head else None), head is not None and head.is_sum)


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        parts = nested.children(batch)
        found = f"a {type(batch).__name__}" + ("" if parts is None else f" of {len(parts)}")
        raise ConfigError(f"loss_fn needs batches of (x, y), and this one is {found}. For others, write a step_fn.")
    return batch[0], batch[1]


def _inputs(model: nn.Module, batch: Any) -> dict[str, Any]:
    """The batch as keyword arguments, without the ids and raw text that the model has no parameter for."""
    fields = None if isinstance(batch, list) or type(batch) is tuple else nested.children(batch)
    if hasattr(batch, "_asdict"):
        fields = batch._asdict()
    if fields is None:
        raise ConfigError(
            "The Trainer does not know how to get a loss from these batches. Give it loss_fn for (x, y) batches "
            "or a step_fn, give the model a train_step method, or use dict batches for model(**batch).loss."
        )
    texts = [key for key, value in fields.items() if isinstance(value, list) and value and isinstance(value[0], str)]
    named = inspect.signature(unwrap(model).forward).parameters if texts else {}
    return {key: value for key, value in fields.items() if key not in texts or key in named}


def _prediction_in(output: Any) -> Any:
    """`None` if there is only a loss."""
    if isinstance(output, Mapping):
        chosen = next((key for key in ("y_pred", "logits") if key in output), None)
        return output[chosen] if chosen else {key: value for key, value in output.items() if key != "loss"} or None
    if isinstance(output, torch.Tensor) and output.ndim == 0:
        return None
    starts_with_loss = isinstance(output, tuple) and len(output) > 1 and getattr(output[0], "ndim", None) == 0
    return output[1] if starts_with_loss else output
