"""`samerun status`. It reads only a run's small files, and needs no torch."""

from collections.abc import Mapping
from typing import Any

from samerun.base.errors import listing
from samerun.cli.output import number, rows
from samerun.tracking import verification
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import evaluation_at, last_line

_MAX_SCORES = 8
_GO_ON = "Start the same command again to go on."
_ADVICE = {"paused": _GO_ON, "killed": _GO_ON}


def status_of(folder: RunFolder) -> dict[str, Any]:
    record = folder.read_record()
    status = record.get("status", "unknown")
    if folder.is_live:
        status = "running"
    elif status == "running":
        status = "killed"
    update, best = last_line(folder.history, lambda line: "train/loss" in line), record.get("best")
    if best is not None:
        best = {**best, "metrics": evaluation_at(folder.history, best["step"])}
    saved = (path.name.removeprefix("step-") for path in folder.checkpoints.glob("step-*"))
    return {
        "run": str(folder.path),
        "status": status,
        "error": record.get("error") if status == "failed" else None,
        "reason": record.get("reason") if status in ("finished", "paused") else None,
        "step": update.get("step", record.get("step", 0)),
        "total_steps": record.get("total_steps"),
        "epoch": update.get("epoch", 0),
        "train_loss": update.get("train/loss"),
        "metrics": evaluation_at(folder.history),
        "best": best,
        "checkpoints": sorted(int(step) for step in saved if step.isdecimal()),
        "weights": {
            name: str(path) for name, path in (("best", folder.best), ("final", folder.final)) if path.is_dir()
        },
        "fingerprint": record.get("fingerprint"),
        "starts": len(record.get("starts", ())),
        "verified": record.get("verified", []),
    }


def format_status(facts: Mapping[str, Any]) -> str:
    of_total = f" of {facts['total_steps']}" if facts["total_steps"] else ""
    best = facts["best"]
    shown = {
        "run": facts["run"],
        "status": f"{facts['status']}. {facts['error'] or _ADVICE.get(facts['status'], '')}".strip(". "),
        "reason": facts["reason"],
        "step": f"{facts['step']}{of_total}, in epoch {facts['epoch']}",
        "training loss": facts["train_loss"],
        "last evaluation": scores(facts["metrics"]),
        "best": best and f"{scores(best['metrics'])} at step {best['step']} ({best['of']})",
        "checkpoints": listing(reversed(facts["checkpoints"])),
        **{f"{name} weights": path for name, path in facts["weights"].items()},
        "fingerprint": facts["fingerprint"],
        "starts": facts["starts"],
        "resumes": verification.summary(facts["verified"]),
    }
    return rows({name: value for name, value in shown.items() if value not in (None, "")})


def scores(metrics: Mapping[str, Any]) -> str:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    overall = [name for name in numbers if "/" not in name] or list(numbers)  # without the entries of arrays
    return ", ".join(f"{name} {number(numbers[name])}" for name in overall[:_MAX_SCORES])
