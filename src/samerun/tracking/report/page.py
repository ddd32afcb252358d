"""Building `report.html`. A run's data is embedded as JSON, which the script shows only as text, never as HTML."""

import importlib.util
import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

from samerun.base.files import replacing
from samerun.tracking.folder import RunFolder
from samerun.tracking.report.facts import facts_of


def write_report(runs: Sequence[RunFolder], out: Path, ranking: dict[str, Any] | None = None) -> None:
    """`ranking` is a sweep's table, which the page then opens with: a title, rows of cells, and notes."""
    names = [run.path.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.path) for run in runs]
    embedded = {
        "runs": [{"name": name, **facts_of(run)} for run, name in zip(runs, names, strict=True)],
        "page": {"written": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC", "ranking": ranking},
    }
    # Found without importing plotly, of which only the script is needed.
    plotly = Path(str(importlib.util.find_spec("plotly").origin)).with_name("package_data") / "plotly.min.js"  # type: ignore[union-attr]
    own = files(__package__)
    head, tail = own.joinpath("page.html").read_bytes().split(b"<!-- scripts -->")
    sources = (plotly, own.joinpath("widgets.js"), own.joinpath("page.js"))
    scripts = (b"<script>%s</script>" % source.read_bytes() for source in sources)
    with replacing(out, durable=False) as scratch, scratch.open("wb") as page:
        page.writelines([head, *(_as_script(name, values) for name, values in embedded.items()), *scripts, tail])


def _as_script(name: str, values: Any) -> bytes:
    text = json.dumps(_without_nan(values)).replace("<", "\\u003c")
    return f'<script id="{name}" type="application/json">{text}</script>'.encode()


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
