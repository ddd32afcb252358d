"""`samerun check` and `samerun replay`."""

import functools
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError, ConfigError
from samerun.checkpoint.finding import store_of
from samerun.cli.output import number, rows, show
from samerun.config.loading import load_config
from samerun.config.schema import Config
from samerun.diagnostics import check
from samerun.diagnostics.replay import Replayed, replay
from samerun.experiments.experiment import Experiment
from samerun.experiments.trained import require_trusted, saved_config
from samerun.parallel.world import rank_zero_first
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import Line, read_lines

_ONE_PROCESS = {"shard": False, "shard_size": None, "tensor_parallel": 1}
_MAX_SAMPLES, _MAX_LAYERS, _LONGEST_TEXT = 20, 20, 160
_ROUNDING = 1e-4


def check_command(source: str, overrides: Sequence[str], steps: int, as_json: bool) -> bool:
    load_config(source, overrides)  # so that a mistake in it shows before any process starts
    found = check.Verdicts()
    for name, verdict in check.verdicts(functools.partial(_build, source, overrides), steps):
        found[name] = verdict
        if not as_json:
            show(check.in_words(name, verdict))
    if as_json:
        show(json.dumps({name: asdict(verdict) for name, verdict in found.items()}))
    return found.passed


def _build(source: str, overrides: Sequence[str]) -> Any:
    recipe, config = load_config(source, overrides)
    with rank_zero_first():
        experiment = Experiment(recipe, _only_training(config).changed("runtime", shard=config.runtime.shard))
    return experiment.assembled(None)


def replay_command(
    folder: RunFolder, step: int, overrides: Sequence[str], recipe_name: str | None, as_json: bool
) -> None:
    path, since = _config_at(folder, step)
    recipe, config = saved_config(folder, overrides, recipe_name, path)
    require_trusted(config, overrides)
    logged, skipped = _history(folder, step)
    starts = [each for each in folder.read_record().get("starts", ()) if each["step"] < step]
    layout = starts[-1]["layout"] if starts else {"processes": 1, "tensor_parallel": 1, "threads": 1}
    config = _only_training(config).changed("handlers", roll_back_on_spike=None, log_samples=None)
    if config.runtime.micro_batch_size is None:  # split as in the run, so that dropout masks match
        ranks = layout["processes"] // layout["tensor_parallel"]
        config = config.changed("runtime", micro_batch_size=-(-config.train.batch_size // ranks))
    compiles = config.runtime.compile and config.runtime.bitwise  # it takes long, and changes only the last bits
    config = config.changed("runtime", threads=layout["threads"], compile=compiles, log_level="error")
    experiment = Experiment(recipe, config)
    origin, checkpoint = _checkpoint_before(folder, step)
    show(f"Replaying from {checkpoint or 'the start'}, for {step - origin} updates.", sys.stderr)
    if origin < since:
        show(f"The settings changed after step {since}, whose checkpoint is gone, so this may not match.", sys.stderr)
    start = {"resume_from": checkpoint} if checkpoint else {"init_from": config.train.init_from}
    found = replay(*experiment.assembled(None), step, skipped, accept_changes=since >= max(origin, 1), **start)
    describe = experiment.parts.get("_describe", lambda sample: "")
    facts = {
        "step": step,
        **asdict(found),
        "samples": [{"sample": sample, "loss": loss, "text": describe(sample)} for sample, loss in found.samples],
        "logged_loss": logged.get("train/loss"),
        "matches": _agreement(found, logged),
    }
    show(json.dumps(facts, default=str) if as_json else _format_replay(facts))


def _only_training(config: Config) -> Config:
    quiet = config.changed("trackers", wandb=None).changed("handlers", time_limit=None, profile=None)
    return quiet.changed("checkpoints", mirror=None).changed("runtime", **_ONE_PROCESS)


def _config_at(folder: RunFolder, step: int) -> tuple[Path, int]:
    """The config in force at `step`, and the step after which it took effect."""
    path = folder.config
    for earlier in reversed(folder.read_record().get("earlier_configs", [])):
        if earlier["until"] < step:
            return path, earlier["until"]
        path = folder.shelf / Path(earlier["name"]).name
    return path, 0


def _history(folder: RunFolder, step: int) -> tuple[Line, set[int]]:
    """The log line of `step`, and the steps that a rollback skipped."""
    last, skipped = 0, set()
    for line in read_lines(folder.history) if folder.history.exists() else ():
        if "train/loss" in line:
            last = line["step"]
            skipped |= {last} if "rollback/spike_step" in line else set()
            if last == step:
                return line, skipped
    raise ConfigError(f"The log of {folder.path} goes up to step {last}, so it has no step {step}.")


def _checkpoint_before(folder: RunFolder, step: int) -> tuple[int, Path | None]:
    store = store_of(folder)
    for earlier in reversed([each for each in store.steps() if each < step]):
        try:
            return earlier, store.open(earlier).path
        except CheckpointError as error:
            show(f"Skipping a checkpoint: {error}", sys.stderr)
    return 0, None


def _agreement(found: Replayed, logged: Line) -> str:
    ours, theirs = found.loss, logged.get("train/loss")
    if theirs is None:
        return "skipped"
    if repr(ours) == repr(theirs):
        return "exactly"
    return "to rounding" if ours is not None and math.isclose(ours, theirs, rel_tol=_ROUNDING) else "no"


def _format_replay(facts: dict[str, Any]) -> str:
    agreement = {
        "skipped": "The run skipped this update, so its log has no loss.",
        "no": f"The log has {facts['logged_loss']}, so the run did something else. Has its code or layout changed?",
    }.get(facts["matches"], f"It matches the log {facts['matches']}.")
    head = {"step": facts["step"], "loss": f"{facts['loss']}. {agreement}", "gradient norm": facts["grad_norm"]}
    head["first not finite"] = facts["non_finite"] or "nothing"
    samples = sorted(facts["samples"], key=lambda each: _worst_first(each["loss"]))[:_MAX_SAMPLES]
    layers = sorted(facts["norms"].items(), key=lambda pair: _worst_first(pair[1]))[:_MAX_LAYERS]
    listed = {str(each["sample"]): f"{number(each['loss']):<10} {_shortened(each['text'])}" for each in samples}
    return (
        f"{rows(head)}\n\nSamples by their own loss, highest first ({len(samples)} of {len(facts['samples'])}):\n"
        f"{rows(listed, '  ')}\n\nGradient norm by layer, largest first ({len(layers)} of {len(facts['norms'])}):\n"
        f"{rows(dict(layers), '  ')}"
    )


def _worst_first(value: float | None) -> float:
    return math.inf if value is None else -math.inf if math.isnan(value) else -value


def _shortened(text: str) -> str:
    """Keeps the end, where a dialogue sample has its reply."""
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_TEXT else f"…{line[-_LONGEST_TEXT:]}"
