"""What the report shows of a run, as plain data."""

import base64
import itertools
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from samerun.base.pictures import Picture
from samerun.tracking import verification
from samerun.tracking.folder import RunFolder, flat_settings
from samerun.tracking.history import Line
from samerun.tracking.report.curves import summarise
from samerun.tracking.timing import PHASES

_MOST_SAMPLES, _LARGEST_PICTURE, _LONGEST_TEXT = 24, 2 << 20, 4000
_FACTS = ("error", "reason", "data", "step", "total_steps", "best", "fingerprint", "git_commit")  # of run.json
_HEADING = re.compile(r"^── (.+) ──$", re.MULTILINE)


def facts_of(run: RunFolder) -> dict[str, Any]:
    record = run.read_record()
    history = summarise(run.history, (record.get("best") or {}).get("step"))
    starts, verified, changes = record.get("starts", []), record.get("verified", []), _changes(run, record)

    def scores(line: Line) -> Line:
        return {key: value for key, value in line.items() if key.startswith("valid/") and key in history.curves}

    status = _status(run, record)
    curves = {key: curve.points() for key, curve in history.curves.items()}
    marks = {"restarted": [start["step"] for start in starts[1:]], "changed": sorted({each[0] for each in changes})}
    return {
        "record": {key: record.get(key) for key in _FACTS}
        | {"step": history.step if status in ("running", "killed") else record.get("step")},
        "status": status,
        "starts": [{key: start.get(key) for key in ("step", "time", "layout")} for start in starts],
        "changes": changes,
        "resumes": verification.summary(verified),
        "resume_differs": any(each["result"] == "differs" for each in verified),
        "scores": scores(history.evaluation),
        "best_scores": scores(history.best),
        # Parameter groups that share the learning rate need no chart each.
        "curves": {
            key: each for key, each in curves.items() if not (key.startswith("lr/") and each == curves.get("lr"))
        },
        "bucket": history.width,
        "marks": history.marks | {kind: steps for kind, steps in marks.items() if steps},
        "seconds": {key.removeprefix("time/"): value for key, value in history.seconds.items()},
        "phases": PHASES,
        "matrices": history.matrices(),
        "classes": _classes(run),
        "samples": [_sample(run, key, *each) for key, each in list(history.media.items())[:_MOST_SAMPLES]],
        "more_samples": max(len(history.media) - _MOST_SAMPLES, 0),
        "settings": run.settings(),
        "circumstances": _circumstances(run, record),
    }


def _status(run: RunFolder, record: dict[str, Any]) -> Any:
    status = record.get("status")
    if status == "finished" and (record.get("reason") or record.get("step", 0) < (record.get("total_steps") or 0)):
        return "stopped early"
    return "killed" if status == "running" and not run.is_live else status


def _circumstances(run: RunFolder, record: dict[str, Any]) -> dict[str, str]:
    """What else can make two runs differ: the content of their data and models, the software and the layout."""
    found = {
        key: value
        for key, value in record.get("settings", {}).items()
        if key in ("data.content", "data_length", "valid_length") or "frozen_weights" in key or "content " in value
    }
    each = [_of_start(start) for start in record.get("starts", [])]
    for key in dict.fromkeys(key for start in each for key in start):
        found[key] = ", then ".join(value for value, _ in itertools.groupby(one[key] for one in each if key in one))
    shown = run.settings()
    return {key + " (as read)" * (key in shown): value for key, value in found.items() if shown.get(key) != value}


def _of_start(start: dict[str, Any]) -> dict[str, str]:
    layout = {key: value for key, value in start.get("layout", {}).items() if key not in start.get("versions", {})}
    return flat_settings({"version": start.get("versions", {}), "commit": start.get("git_commit"), "layout": layout})


def _changes(run: RunFolder, record: dict[str, Any]) -> list[list[Any]]:
    """Each is the step after which it holds, the name, the old value and the new."""
    found = []
    for before, start in itertools.pairwise(record.get("starts", [])):
        old, new = _of_start(before), _of_start(start)
        own = start.get("changes", {}) | {
            key: [old[key], new[key]] for key in new if old.get(key, new[key]) != new[key]
        }
        found += [[start["step"], name, *pair] for name, pair in own.items()]
    if earlier := record.get("earlier_configs"):  # samerun 0.1.0 kept only these
        configs = [*(run.settings(run.shelf / Path(each["name"]).name) for each in earlier), run.settings()]
        unrecorded = {start["step"] for start in record.get("starts", [])[1:] if "changes" not in start}
        for entry, (old, new) in zip(earlier, itertools.pairwise(configs), strict=True):
            keys = [key for key in new if old.get(key, new[key]) != new[key] and entry["until"] in unrecorded]
            found += [[entry["until"], key, old[key], new[key]] for key in keys]
    return sorted(found, key=lambda change: change[0])


def _sample(run: RunFolder, name: str, step: int, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        pieces = ["", *_HEADING.split(value)]
        parts = [[head, _shortened(text.strip("\n"))] for head, text in zip(pieces[::2], pieces[1::2], strict=True)]
        return {"name": name, "step": step, "parts": [part for part in parts if any(part)]}
    named = Path(str(value.get("image")))
    with suppress(OSError):
        if (path := run.samples / named.parent.name / named.name).stat().st_size <= _LARGEST_PICTURE:
            picture = Picture(path.read_bytes())
            png = base64.b64encode(picture.png).decode()
            return {"name": name, "step": step, "png": png, "description": picture.description}
    return {"name": name, "step": step, "parts": [["", f"This picture is too large for the page, or gone: {named}"]]}


def _shortened(text: str) -> str:
    if (extra := len(text) - _LONGEST_TEXT) <= 0:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{extra:,} characters left out here. The whole text is in samples/.]\n{text[-half:]}"


def _classes(run: RunFolder) -> Any:
    """The class names for the axes of a confusion matrix, if a recipe has saved them."""
    for export in (run.final, run.best):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads((export / "preprocessing.json").read_bytes())["classes"]
    return None
