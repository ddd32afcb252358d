"""report.html's data."""

import json
import math
from pathlib import Path

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from processes import refuse, succeed

from samerun.tracking.report.curves import Curve


def data_of(path):
    text = Path(path).read_text()
    return json.JSONDecoder().raw_decode(text, text.index('type="application/json">') + 24)[0]


@given(st.lists(st.floats(-1024, 1024, width=16) | st.just(math.nan), min_size=1, max_size=200), st.integers(1, 20))
def test_a_curve_keeps_the_highest_and_the_lowest_point_of_every_bucket(values, width):
    curve = Curve(width)
    for step, value in enumerate(values):
        curve.add(step, value)
    kept = dict(zip(*curve.points().values(), strict=True))
    assert list(kept) == sorted(kept)
    for start in range(0, len(values), width):
        own = [kept[step] for step in range(start, start + width) if step in kept]
        true, drawn = [v for v in values[start : start + width] if v == v], [v for v in own if v is not None]
        assert len(own) <= 3
        assert (None in own) == (len(true) < len(values[start : start + width]))
        assert not true or [min(drawn), max(drawn)] == pytest.approx([min(true), max(true)], rel=1e-5)


def test_it_is_written_when_a_run_pauses_fails_or_ends():
    toys.paused_at(toys.trainer("run"), 4).fit(toys.Noisy(40))
    assert data_of("run/report.html")[0]["status"] == "paused"
    with pytest.raises(ZeroDivisionError):
        toys.at_step(toys.trainer("run"), 7, lambda: 1 / 0).fit(toys.Noisy(40))
    assert "ZeroDivisionError" in data_of("run/report.html")[0]["record"]["error"]
    toys.trainer("run").fit(toys.Noisy(40))
    (run,) = data_of("run/report.html")
    assert (run["status"], run["marks"], run["settings"]["optimizer.lr"]) == ("finished", {"restarted": [4, 6]}, "0.01")
    assert run["curves"]["train/loss"]["y"] == pytest.approx(toys.curve("run", "train/loss"), rel=1e-5)
    assert "is no .html file" in refuse("report", "run", "--out", "run/metrics.jsonl")


def test_a_password_in_a_url_stays_out_of_it():
    toys.trainer("run", steps=1).fit(toys.Noisy(40))
    Path("run/config.yaml").write_text("trackers: {mlflow: {tracking_uri: 'http://me:hunter2@localhost:5000/a'}}")
    succeed("report", "run")
    assert data_of("run/report.html")[0]["settings"] == {"trackers.mlflow.tracking_uri": "http://***@localhost:5000/a"}
