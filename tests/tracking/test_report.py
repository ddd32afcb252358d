"""report.html, in headless Chromium where there is one."""

import json
import math
import shutil
from pathlib import Path

import pictures
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from processes import forked, refuse, succeed

import samerun as sr
from samerun.tracking.report.curves import Curve

MARKUP = "</script><img src=x onerror=alert(1)><b>bold"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
needs_a_browser = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")


def looked_at(path, hover=None):
    """In a process of its own, since the browser's driver starts threads and the tests fork."""

    def look():
        from playwright.sync_api import sync_playwright

        with sync_playwright() as driver:
            page = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(
                viewport={"width": 1200, "height": 5000}
            )
            trouble = []
            for event in ("pageerror", "dialog", "request"):
                page.on(event, lambda each: trouble.append(getattr(each, "url", str(each))))
            page.goto(address := Path(path).absolute().as_uri())
            page.wait_for_selector(".js-plotly-plot .scatterlayer .trace", state="attached")
            if hover:
                page.hover(".js-plotly-plot .nsewdrag", force=True, position={"x": 80, "y": 100})
                page.wait_for_selector(".hoverlayer .legend")
            seen = {
                "trouble": [each for each in trouble if each != address and not each.startswith("data:")],
                "text": page.locator("main").text_content(),
                "markup": page.locator("main b, main img[src=x]").count(),
                "pictures": page.evaluate("[...document.images].map(image => image.naturalWidth)"),
                "traces": page.evaluate("document.querySelector('.js-plotly-plot').data"),
                "hover": page.locator(".hoverlayer").first.text_content(),
            }
            print(json.dumps(seen))

    return forked(look).json()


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


@needs_a_browser
def test_the_page_shows_a_run_offline_with_values_on_hover_and_users_text_as_text():
    def show():
        sr.log(f"note {MARKUP}", MARKUP)
        sr.log(f"valid/{MARKUP}", 1.5)
        sr.log("picture", torch.rand(3, 5, 7))

    x, y = toys.points(40)
    x[3] = torch.nan
    metrics, handlers = {"confusion": sr.metrics.ConfusionMatrix()}, [sr.handlers.SkipNonFinite()]
    for pause in (6, 99):
        subject = toys.paused_at(toys.trainer("run", metrics=metrics, handlers=handlers), pause)
        subject.add_event_handler(sr.Events.EVALUATION_COMPLETED, show)
        subject.fit((x, y), toys.points(20, seed=1))
    seen = looked_at("run/report.html", hover=True)
    assert (seen["trouble"], seen["markup"], seen["pictures"]) == ([], 0, [7])
    for words in (
        "finished",
        "15 of 15",
        "Learning rate",
        "Where the time went",
        "predicted",
        f"note {MARKUP}",
        "batch_size",
    ):
        assert words in seen["text"]
    traces = {each["name"]: each["x"] for each in seen["traces"]}
    assert traces["skipped"] == [line["step"] for line in toys.history("run") if "train/skipped" in line]
    assert (traces["restarted"], traces["valid/loss"]) == ([6], [5, 10, 15])
    assert any(f"{loss:.6g}" in seen["hover"] for loss in toys.curve("run", "train/loss")), seen["hover"]


@needs_a_browser
def test_several_runs_are_overlaid_with_the_settings_that_differ():
    words = [pictures.class_folders(each=3, colours=["red", "blue"]), "train.steps=2"]
    Path("photos/red").rename("photos/<b>red")
    Path("photos/<b>notes.txt").touch()
    for run, rate in (("slow", 0.001), ("fast", 0.02)):
        succeed("train", "classify", *words, f"train.lr={rate}", "data.valid_fraction=0.4", f"run_dir={run}")
    succeed("report", "slow", "fast")
    seen = looked_at("report.html")
    assert {"slow train/loss", "fast train/loss"} <= {each["name"] for each in seen["traces"]}
    assert "Settings that differslowfasttrain.lr0.0010.02Config" in seen["text"]
    assert ("<b>red" in seen["text"], seen["trouble"]) == (True, [])
    assert "changesFiles left out, since they are not images: 1 (photos/<b>notes.txt)" in seen["text"]


@needs_a_browser
def test_any_name_that_only_one_run_logs_gets_a_curve():
    names = ["constructor", "attention/0/1"]
    subject = toys.trainer("odd", steps=3)
    subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: [sr.log(name, 1) for name in names])
    for each in (subject, toys.trainer("plain", steps=3)):
        each.fit(toys.points(40))
    succeed("report", "odd", "plain")
    seen = looked_at("report.html")
    assert (all(name in seen["text"] for name in names), seen["trouble"]) == (True, [])
