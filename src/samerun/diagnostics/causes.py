"""Where two trials first differ, and why."""

import math
from dataclasses import replace

from samerun.base.errors import listing
from samerun.base.hidden import GENERATOR
from samerun.diagnostics.trial import Record, StepRecord
from samerun.training.split_checks import SPLIT

# Rounding is a few times the precision of the weights. A ReLU that flips by it moves a gradient by far more.
_LOSS_ROUNDINGS, _GRADIENT_ROUNDINGS, _COARSEST = 1e3, 2e4, 0.1

_USE_OURS = "Draw from sr.rng(), or from the global generators of Python, NumPy or torch, which the trainer seeds."


def first_difference(one: Record, other: Record) -> tuple[int, str] | None:
    """In any bit."""
    for step in sorted(one.steps.keys() & other.steps.keys()):
        ours, theirs = one.steps[step], other.steps[step]
        tensor = next((name for name in ours.tensors if ours.tensors[name] != theirs.tensors.get(name)), None)
        if ours.data != theirs.data:
            return step, f"The batch of step {step} differs" + (f", and then {tensor}." if tensor else ".")
        if tensor or repr(ours.losses) != repr(theirs.losses):
            return step, f"Step {step} is the first to differ, in {tensor or 'its loss'}."
    return None


def of_repeating(one: Record, other: Record) -> str | None:
    if tensor := next((name for name in one.start if one.start[name] != other.start.get(name)), None):
        return f"{tensor} differs before the first update. Call sr.seed(n) before building the model."
    if not (found := first_difference(one, other)):
        return None
    step, where = found
    if hidden := _hidden_cause(one.steps[step], other.steps[step]):
        return f"{where} {hidden} Give it the same value at every start: seed what is drawn, and sort a set."
    if one.steps[step].data != other.steps[step].data:
        return f"{where} The data draws from a generator of its own, the clock, or the order of a set. {_USE_OURS}"
    return (
        f"{where} The step draws from a generator of its own or, on a GPU, uses an operation that is not "
        "deterministic, which Runtime(deterministic=True) names."
    )


def of_resuming(whole: Record, paused: Record, resumed: Record) -> str | None:
    told = next((each for each in paused.warnings if "resume" in each), None)
    if resumed.error or not resumed.steps:
        return told or resumed.error or "The resumed run has no step left, although the unbroken one has."
    first = min(resumed.steps)
    if found := first_difference(whole, resumed):
        where = found[1]
    elif max(whole.steps) != max(resumed.steps):
        where = f"It ends at step {max(resumed.steps)}, and the unbroken run at step {max(whole.steps)}."
    else:
        return None
    cause = _hidden_cause(whole.steps[first], resumed.steps[first])
    if cause and _USE_OURS not in cause:
        usual = "No state_dict holds it. Make it a buffer, or give its owner a state_dict and trainer.register() it."
        cause += f" {told or usual}"
    unknown = "Something changes in training that no state_dict holds, or the data has a generator of its own."
    return f"The run was resumed at step {first}. {where} {cause or told or unknown}"


def of_evaluating(without: Record, evaluated: Record) -> str | None:
    if not (found := first_difference(without, evaluated)):
        return None
    step, where = found
    cause = (
        _hidden_cause(without.steps[step], evaluated.steps[step]) or "Evaluation changes something that training reads."
    )
    return f"{where} {cause}" + " Change it only if model.training." * (_USE_OURS not in cause)


def beyond_rounding(one: Record, other: Record) -> tuple[int, str | None, str] | None:
    """The step, the loss term if one differs, and what differs."""
    for step in sorted(one.steps.keys() & other.steps.keys()):
        ours, theirs = one.steps[step], other.steps[step]
        scale = max(map(abs, ours.losses.values()), default=0) * min(_LOSS_ROUNDINGS * one.rounding, _COARSEST)
        for name in reversed(ours.losses):  # the terms before their sum
            if not abs((value := theirs.losses.get(name, math.nan)) - ours.losses[name]) <= scale:
                return (
                    step,
                    name,
                    f"At step {step}, {name} is {ours.losses[name]:.6g} one way and {value:.6g} the other.",
                )
        gaps = {name: float((each - theirs.gradients.get(name, 0)).norm()) for name, each in ours.gradients.items()}
        size = math.hypot(*(float(each.norm()) for each in ours.gradients.values()))
        if math.hypot(*gaps.values()) > size * min(_GRADIENT_ROUNDINGS * one.rounding, _COARSEST):
            return step, None, f"At step {step} the gradients differ, most in {max(gaps, key=gaps.__getitem__)}."
    return None


def of_splitting(whole: Record, split: Record) -> str | None:
    if not (found := beyond_rounding(whole, split)):
        return None
    step, name, where = found
    summed = " It is a sum over the samples, and is taken for a mean. Return the mean." * is_a_sum(whole, split)
    if summed or whole.batch_norms:
        return where + summed + f" {batch_norm(whole)}" * bool(whole.batch_norms)
    if told := next((each for each in split.warnings if each.startswith(SPLIT)), None):
        return f"{where} {told}"
    last = max(whole.steps.keys() & split.steps.keys())
    attributes = [path for path in _changed(whole.steps[last], split.steps[last]) if path.startswith("model.")]
    if state := [*_unequal_buffers(whole, split), *attributes]:
        where += f" Each forward pass changes {listing(state, most=3)}, which the next micro-batch may read."
    where += f" {SPLIT}, which must be the samples, with no state kept between them." * whole.has_ready_batches
    parts = _parts(split.steps[step], name or "")
    value = whole.steps[step].losses[name] if name and len(whole.steps[step].parts) == 1 else math.nan
    if parts and min(parts) <= value <= max(parts):
        example = "(labels != -100).sum()" if whole.has_ignored_labels else "its targets, or the sum of their weights"
        return (
            f"{where} If it is a mean, count_fn must give the number that it is a mean over, such as {example}. "
            "A loss that is none, such as RMSE or Dice over a batch, has to be computed for each sample, "
            "or in an sr.BatchLoss."
        )
    return (
        f"{where} The step mixes the samples of a micro-batch, as a contrastive loss or attention to padding does. "
        "If the loss is meant to see the whole batch, make the step an sr.BatchLoss."
    )


def is_a_sum(whole: Record, split: Record) -> bool:
    """Whether the loss term that differs is about the sum of its parts, and well beyond each, even under noise."""
    step, name, _ = beyond_rounding(whole, split) or (0, None, "")
    if name is None or len(whole.steps[step].parts) != 1 or not (parts := _parts(split.steps[step], name)):
        return False
    value = whole.steps[step].losses[name]
    return math.isclose(sum(parts), value, rel_tol=0.1) and abs(value) > 1.25 * max(map(abs, parts))


def _parts(seen: StepRecord, name: str) -> list[float]:
    term = name.removeprefix("loss").removeprefix("/")
    return [each[term] for each in seen.parts if math.isfinite(each.get(term, math.nan))]


def of_sharing(alone: Record, shared: Record) -> str | None:
    if not (found := beyond_rounding(alone, shared)):
        if odd := _unequal_buffers(alone, shared):
            advice = batch_norm(alone) if alone.batch_norms else "Update them in a handler or an update_fn instead."
            return f"{listing(odd, most=3)} follow only rank 0's micro-batches, so the saved model differs. {advice}"
        return None
    last = max(alone.steps.keys() & shared.steps.keys())
    cause = _hidden_cause(alone.steps[last], shared.steps[last]) or "The model or the data depends on the rank."
    return f"{found[2]} {cause}"


def of_other_bits(alone: Record, shared: Record) -> str | None:
    """Rank 0 of two has only some of the samples, so the data is not compared."""
    steps = {step: replace(seen, data=alone.steps.get(step, seen).data) for step, seen in shared.steps.items()}
    if not (found := first_difference(alone, replace(shared, steps=steps))):
        return None
    last = max(alone.steps.keys() & shared.steps.keys())
    cause = (
        _hidden_cause(alone.steps[last], shared.steps[last]) or "The step, the data or a handler depends on the rank."
    )
    return f"{found[1]} {cause}"


def batch_norm(record: Record) -> str:
    return (
        f"BatchNorm ({listing(record.batch_norms, most=3)}) sees only the micro-batch. Use GroupNorm or LayerNorm, or "
        "keep it in eval mode, or keep micro_batch_size fixed."
    )


def _unequal_buffers(one: Record, other: Record) -> list[str]:
    tolerance = min(_GRADIENT_ROUNDINGS * one.rounding, _COARSEST)
    pairs = ((name, each, other.buffers.get(name, each)) for name, each in one.buffers.items())
    return [name for name, a, b in pairs if a.shape != b.shape or (a - b).norm() > tolerance * a.norm()]


def _changed(one: StepRecord, other: StepRecord) -> list[str]:
    return [path for path, digest in one.hidden.items() if digest != other.hidden.get(path)]


def _hidden_cause(one: StepRecord, other: StepRecord) -> str | None:
    changed = _changed(one, other)
    if generators := [path for path in changed if one.hidden[path].startswith(GENERATOR)]:
        return f"{listing(generators, most=3)} is a private generator. {_USE_OURS}"
    return f"Before it, {listing(changed, most=4)} has another value." if changed else None
