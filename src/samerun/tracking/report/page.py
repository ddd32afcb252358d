"""Building `report.html`. A run's data is embedded as JSON, which the script shows only as text, never as HTML."""

import base64
import importlib.util
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from samerun.base.files import replacing
from samerun.tracking import verification
from samerun.tracking.folder import RunFolder
from samerun.tracking.report.curves import summarise
from samerun.tracking.timing import PHASES

_MOST_SAMPLES, _LARGEST_PICTURE, _LONGEST_TEXT = 24, 2 << 20, 4000
_FACTS = ("error", "data", "step", "total_steps", "best", "fingerprint", "git_commit")  # of run.json


def write_report(runs: Sequence[RunFolder], out: Path) -> None:
    names = [run.path.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.path) for run in runs]
    data = json.dumps(_without_nan([_run_data(run, name) for run, name in zip(runs, names, strict=True)]))
    # Found without importing plotly, of which only the script is needed.
    plotly = Path(str(importlib.util.find_spec("plotly").origin)).with_name("package_data") / "plotly.min.js"  # type: ignore[union-attr]
    own = files(__package__)
    head, tail = own.joinpath("page.html").read_bytes().split(b"<!-- scripts -->")
    runs_json = b'<script id="runs" type="application/json">%s</script>' % data.replace("<", "\\u003c").encode()
    scripts = (b"<script>%s</script>" % script.read_bytes() for script in (plotly, own.joinpath("page.js")))
    with replacing(out, durable=False) as scratch, scratch.open("wb") as page:
        page.writelines([head, runs_json, *scripts, tail])


def _run_data(run: RunFolder, name: str) -> dict[str, Any]:
    record, history = run.read_record(), summarise(run.history)
    starts, verified = record.get("starts", []), record.get("verified", [])
    scores = {
        key: value for key, value in history.evaluation.items() if key.startswith("valid/") and key in history.curves
    }
    return {
        "name": name,
        "record": {key: record.get(key) for key in _FACTS},
        "status": "killed" if record.get("status") == "running" and not run.is_live else record.get("status"),
        "starts": [{key: start.get(key) for key in ("step", "time", "layout")} for start in starts],
        "resumes": verification.summary(verified),
        "resume_differs": any(each["result"] == "differs" for each in verified),
        "scores": scores,
        "curves": {key: curve.points() for key, curve in history.curves.items()},
        "marks": history.marks | ({"restarted": [start["step"] for start in starts[1:]]} if starts[1:] else {}),
        "seconds": {key.removeprefix("time/"): value for key, value in history.seconds.items()},
        "phases": PHASES,
        "matrices": history.matrices(),
        "classes": _classes(run),
        "samples": [_sample(run, key, *each) for key, each in list(history.media.items())[:_MOST_SAMPLES]],
        "settings": _settings(run, record),
    }


def _sample(run: RunFolder, name: str, step: int, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"name": name, "step": step, "text": value[:_LONGEST_TEXT]}
    named = Path(str(value.get("image")))
    with suppress(OSError):
        if (path := run.samples / named.parent.name / named.name).stat().st_size <= _LARGEST_PICTURE:
            return {"name": name, "step": step, "png": base64.b64encode(path.read_bytes()).decode()}
    return {"name": name, "step": step, "text": f"See {named}."}


def _classes(run: RunFolder) -> Any:
    """The class names for the axes of a confusion matrix, if a recipe has saved them."""
    for export in (run.final, run.best):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads((export / "preprocessing.json").read_bytes())["classes"]
    return None


def _settings(run: RunFolder, record: dict[str, Any]) -> dict[str, str]:
    """The config or, for a script, what the trainer was given."""
    with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
        return _flat(yaml.safe_load(run.config.read_bytes()))
    return _flat(record.get("settings", {}))


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and value
        text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        flat |= _flat(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": text}
    return flat


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
