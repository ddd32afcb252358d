"""What a reader of report.html sees, with a mouse and on a phone."""

import re
from pathlib import Path

import pictures
import pytest
import talkers
import torch
import toys
from browser import browse, needs_a_browser, text_of
from processes import succeed

import samerun as sr

pytestmark = [pytest.mark.long, needs_a_browser]

MARKUP = "</script><img src=x onerror=alert(1)><b>bold"
CHART = "document.querySelector('.js-plotly-plot')"
TRAIN, VALID = toys.points(40), toys.points(20, seed=1)
TABLE = ["train", "classify", "data.train=t.csv", "data.target=y", "train.steps=4"]


def assert_shows(path, *patterns, absent=()):
    def check(page):
        text = text_of(page)
        for pattern in patterns:
            assert re.search(pattern, text), (pattern, text)
        for pattern in absent:
            assert not re.search(pattern, text), (pattern, text)

    browse(path, check)


def write_table(shift=0):
    Path("t.csv").write_text("x,y\n" + "".join(f"{at % 7 + shift},{'ab'[at % 7 > 3]}\n" for at in range(60)))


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
        subject.fit((x, y), VALID)

    def check(page):
        assert page.locator("main b, main img[src=x]").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [7]
        for words in ("finished at step 15 of 15", "Learning rate", "Where the time went", f"note {MARKUP}"):
            assert words in text_of(page)
        traces = {each["name"]: each["x"] for each in page.evaluate(f"{CHART}.data")}
        assert traces["skipped"] == [line["step"] for line in toys.history("run") if "train/skipped" in line]
        assert (traces["restarted"], traces["valid/loss"]) == ([6], [5, 10, 15])
        page.hover(".js-plotly-plot .nsewdrag", force=True, position={"x": 80, "y": 100})
        hover = page.wait_for_selector(".hoverlayer .legend").text_content()
        assert any(f"{loss:.6g}" in hover for loss in toys.curve("run", "train/loss")), hover

    browse("run/report.html", check)


def test_several_runs_are_overlaid_with_the_settings_that_differ():
    words = [pictures.class_folders(each=3, colours=["red", "blue"]), "train.steps=2"]
    Path("photos/red").rename("photos/<b>red")
    Path("photos/<b>notes.txt").touch()
    for run, rate in (("slow", 0.001), ("fast", 0.02)):
        succeed("train", "classify", *words, f"train.lr={rate}", "data.valid_fraction=0.4", f"run_dir={run}")
    succeed("report", "slow", "fast")
    left_out = r"Files left out, since they are not images: 1 \(photos/<b>notes.txt\)"
    assert_shows(
        "report.html", "Settings that differ slow fast train.lr 0.001 0.02 Config", "slow train/loss", left_out
    )


def test_any_name_that_only_one_run_logs_gets_a_curve():
    names = ["constructor", "attention/0/1"]
    subject = toys.trainer("odd", steps=3)
    subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: [sr.log(name, 1) for name in names])
    for each in (subject, toys.trainer("plain", steps=3)):
        each.fit(TRAIN)
    succeed("report", "odd", "plain")
    assert_shows("report.html", *names)


def test_a_finished_run_that_is_extended_and_killed_is_not_called_finished():
    toys.trainer("run").fit(TRAIN)
    toys.fit_until_killed(lambda: toys.trainer("run", epochs=9), 20, TRAIN)
    written = r"Written \d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"
    assert_shows("run/report.html", written, "running at step 15 of 45. That was its state when", absent=["finished"])
    succeed("report", "run")
    assert_shows("run/report.html", r"killed at step (18|19) of 45", absent=["finished"])


def test_other_data_under_the_same_name_and_another_layout_are_listed_as_differences():
    for shift, run in enumerate(("one", "two")):
        write_table(shift)
        succeed(*TABLE, f"run_dir={run}", "--procs", 1 + shift)
    succeed("report", "one", "two")
    assert_shows("report.html", r"Settings that differ one two data.content \w+ \w+ layout.processes 1 2")


def test_each_accepted_change_shows_with_its_step():
    write_table()
    for steps, size in ((4, 8), (6, 16), (9, 32)):
        succeed(*TABLE, f"train.steps={steps}", f"train.batch_size={size}", "run_dir=run", "--accept-changes")
    assert_shows("run/report.html", "Changes during the run", "4 batch_size 8 16", "6 batch_size 16 32")


def test_an_early_stop_and_a_failure_stand_out_with_their_reasons():
    options = {"metrics": {"accuracy": sr.metrics.Accuracy()}, "handlers": [sr.handlers.EarlyStopping(patience=2)]}
    toys.trainer("early", epochs=99, lr=0.5, checkpoints=sr.Checkpoints(best="loss"), **options).fit(TRAIN, VALID)
    best = next(
        x for x in toys.history("early") if x["step"] == toys.record("early")["best"]["step"] and "valid/loss" in x
    )
    scores = f"best step last valid/loss {best['valid/loss']:.4g} .* valid/accuracy {best['valid/accuracy']:.4g} "
    assert_shows("early/report.html", r"stopped early at step \d+ of 495. valid/loss has not improved in 2", scores)

    with pytest.raises(ZeroDivisionError):
        toys.at_step(toys.trainer("broken"), 7, lambda: 1 / 0).fit(TRAIN)

    def check(page):
        state = page.locator(".state")
        assert re.fullmatch(r"failed at step \d of 15. ZeroDivisionError: division by zero", state.inner_text())
        assert state.evaluate("each => getComputedStyle(each).borderLeftColor") == "rgb(192, 57, 43)"

    browse("broken/report.html", check)


def test_a_segmentation_sample_has_names_and_a_key_and_can_be_enlarged():
    succeed("train", "segment", "train.steps=2", "run_dir=run")

    def check(page):
        figure = page.locator("figure:has(button img)").first
        assert re.search(r"(?i)truth.*prediction.*cyclone", figure.inner_text(), re.DOTALL), figure.inner_text()
        figure.locator("img").click()
        assert (
            page.locator("dialog img").bounding_box()["width"] >= 2 * figure.locator("img").bounding_box()["width"] - 2
        )
        page.keyboard.press("Escape")
        page.wait_for_selector("dialog", state="detached")

    browse("run/report.html", check)


def test_a_chat_sample_has_its_parts_apart_and_says_that_its_reply_is_cut():
    words = [talkers.echoes(), talkers.saved(), "train.steps=1", "data.max_reply_tokens=3", "run_dir=run"]
    succeed("train", "dialogue", *words)

    def check(page):
        figure = page.locator("figure:has(pre)").first
        prompt, reply, reference = figure.locator("h3").all_inner_texts()
        assert (prompt, reference) == ("Prompt", "Reference")
        assert re.match("Reply.*cut", reply)
        assert "<|" not in figure.inner_text()

    browse("run/report.html", check)


def test_a_thinned_curve_says_so_and_its_y_axis_follows_the_zoom():
    toys.trainer("run", toys.plain_net(), steps=4160, every="never").fit(TRAIN)

    def check(page):
        assert re.search("thinned .* metrics.jsonl", text_of(page))
        box, top = page.locator(".nsewdrag").first.bounding_box(), page.evaluate(f"{CHART}.layout.yaxis.range[1]")
        middle = box["y"] + box["height"] / 2
        page.mouse.move(box["x"] + 0.45 * box["width"], middle)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.5 * box["width"], middle, steps=5)
        page.mouse.up()
        page.wait_for_function(f"() => {CHART}.layout.yaxis.range[1] < {top} / 10")
        (first, last), (low, high) = (page.evaluate(f"{CHART}.layout.{axis}axis.range") for axis in "xy")
        shown = toys.curve("run", "train/loss")[int(first) + 4 : int(last) - 4]
        assert low <= min(shown) < max(shown) <= high < 1.5 * max(shown)

    browse("run/report.html", check)


@pytest.mark.parametrize("width", [320, 390])
def test_on_a_phone_a_swipe_scrolls_and_no_word_is_broken(width):
    write_table()
    succeed("sweep", *TABLE[1:], "--over", "train.lr=1e-7,0.012345", "--over", "train.seed=0,1", "--dir", "sweep")
    broken_words = """() => {
        const found = [], walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        while (walker.nextNode()) {
            const node = walker.currentNode, range = document.createRange();
            for (const word of node.parentElement.closest("table") ? node.data.matchAll(/[\\w.]+(e-\\d+)?/g) : []) {
                range.setStart(node, word.index);
                range.setEnd(node, word.index + word[0].length);
                if (range.getClientRects().length > 1) found.push(word[0]);
            }
        }
        return found;
    }"""

    def check(page):
        assert page.evaluate(broken_words) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        box, touch = page.locator(".nsewdrag").first.bounding_box(), page.context.new_cdp_session(page)
        before, x, y = page.evaluate("scrollY"), box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind, shift in [("touchStart", 0), *(("touchMove", 15 * at) for at in range(1, 9)), ("touchEnd", None)]:
            points = [] if shift is None else [{"x": x + shift / 4, "y": y - shift}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_function(f"() => scrollY > {before} + 50")
        assert page.evaluate(f"{CHART}.layout.xaxis.autorange")

    for path in ("sweep/report.html", "sweep/trial-0-seed-0/report.html"):
        browse(path, check, width, 700, has_touch=True, is_mobile=True)
