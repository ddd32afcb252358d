"""TensorBoard and Weights & Biases, read back from the files that the real libraries write."""

import json
import math
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import toys
import wandb
from processes import forked, succeed
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2

import samerun as sr
from samerun import handlers as h
from samerun.tracking.history import read_lines

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "X_DISABLE_STATS": "true"}
    for name, value in (settings | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def with_media(trainer):
    trainer.add_event_handler(sr.Events.EVALUATION_COMPLETED, lambda: sr.log("reply", "# <b>hello</b>"))
    trainer.add_event_handler(sr.Events.EVALUATION_COMPLETED, lambda: sr.log("picture", torch.rand(3, 5, 7)))
    return trainer


def test_tensorboard_gets_rates_per_group_gradient_norms_texts_and_images():
    model = toys.noisy_net()
    optimizer = torch.optim.SGD(
        [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.5}], lr=0.25
    )
    with_media(toys.trainer("run", model, optimizer)).fit(TRAIN, VALID)
    board = EventAccumulator("run/tensorboard", size_guidance={"images": 0}).Reload()
    assert [board.Scalars(tag)[-1].value for tag in ("lr/0", "lr/1")] == [0.25, 0.5]
    assert [point.value for point in board.Scalars("train/grad_norm")] == pytest.approx(
        toys.curve("run", "train/grad_norm")
    )
    assert [(image.step, image.width, image.height) for image in board.Images("picture")] == [
        (5, 7, 5),
        (10, 7, 5),
        (15, 7, 5),
    ]
    assert board.PluginTagToContent("text") == {"reply": b""}
    assert board.Tensors("reply")[0].tensor_proto.string_val == [b"    # <b>hello</b>"]


@pytest.mark.parametrize("reader", [EventAccumulator, plugin_event_accumulator.EventAccumulator])
def test_a_running_tensorboard_shows_each_step_once_across_resumes(reader):
    board = reader("run/tensorboard", size_guidance={"scalars": 0, "tensors": 0})
    for crash_at in (3, 9, 9, 14, 99):  # before any checkpoint, twice after the same one, and after an evaluation
        with suppress(ZeroDivisionError):
            toys.at_step(toys.trainer("run", every=5), crash_at, lambda: 1 / 0).fit(TRAIN, VALID)
        board.Reload()
    read = board.Scalars if reader is EventAccumulator else board.Tensors
    assert [point.step for point in read("train/loss")] == list(range(1, 16))
    assert [point.step for point in read("valid/loss")] == [5, 10, 15]


def test_odd_numbers_and_half_a_surrogate_pair_reach_the_history_and_tensorboard():
    values = {"huge": 1e300, "tiny": 1e-300, "below": -math.inf, "none": math.nan, "zero": 0.0, "größe" * 30: -1.5}
    subject = toys.trainer("run", steps=2)
    subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: [sr.log(*each) for each in values.items()])
    toys.at_step(subject, 2, lambda: sr.log("text", "a\ud83d\u2028b")).fit(TRAIN)
    board, lines = EventAccumulator("run/tensorboard").Reload(), toys.history("run")
    for read in (*lines, *read_lines(Path("run/metrics.jsonl"))):
        assert {name: read[name] for name in values} == pytest.approx(values, rel=0, abs=0, nan_ok=True)
    assert lines[1]["text"] == "a\ud83d\u2028b"
    in_float32 = values | {"huge": math.inf, "tiny": 0}
    assert {name: board.Scalars(name)[1].value for name in values} == pytest.approx(in_float32, nan_ok=True)


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with records in fragments under 7-byte headers."""
    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(pending)
            pending = b""


def sessions(run):
    """For each start: its run id, and its rows without the previews."""
    found = []
    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        read = list(records(path))
        rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in each.history.item}
            for each in read
        ]
        found.append(
            (next(each.run.run_id for each in read if each.HasField("run")), [row for row in rows if "step" in row])
        )
    return found


def in_child(function):
    def work():
        try:
            function()
        finally:
            wandb.teardown()

    outcome = forked(work)
    assert outcome.code == 0, outcome.err
    assert "WandB has failed" not in outcome.err


def test_wandb_continues_the_same_run_at_101_after_a_crash_at_150():
    def make():
        return with_media(toys.trainer("run", steps=160, every=100, evaluate_every=80, handlers=[h.WandB("tests")]))

    def crash():
        with pytest.raises(ZeroDivisionError):
            toys.at_step(make(), 151, lambda: 1 / 0).fit(TRAIN, VALID)

    in_child(crash)
    for _ in range(2):
        in_child(lambda: make().fit(TRAIN, VALID))
    (first_id, first), (second_id, second) = sessions("run")
    assert (first_id, first[-1]["step"], second[0]["step"]) == (second_id, 100, 101)
    updates = [(row["step"], row["train/loss"]) for row in first + second if "train/loss" in row]
    assert updates == list(enumerate(toys.curve("run", "train/loss"), 1))
    assert second[-1]["picture._type"] == "image-file"
    assert "&lt;b&gt;hello" in next(Path("run/wandb").rglob("reply*.html")).read_text()


@pytest.mark.parametrize(
    ("action", "ending"),
    [(lambda subject: 1 / 0, (False, 1)), (sr.Trainer.interrupt, (True, 1)), (sr.Trainer.terminate, (False, 0))],
    ids=["failed", "pre-empted", "finished"],
)
def test_wandb_is_told_how_the_run_ended(action, ending):
    def fit():
        subject = toys.trainer("run", handlers=[h.WandB("tests")])
        with suppress(ZeroDivisionError):
            toys.at_step(subject, 5, lambda: action(subject)).fit(TRAIN)

    in_child(fit)
    read = list(records(next(Path("run").glob("wandb/offline-run-*/*.wandb"))))
    (code,) = [each.exit.exit_code for each in read if each.HasField("exit")]
    assert (any(each.HasField("preempting") for each in read), code) == ending


def test_wandb_switched_on_in_a_config_later_is_sent_the_history_so_far():
    succeed("train", "classify", "train.steps=4", "run_dir=run")
    succeed("train", "classify", "train.steps=6", "run_dir=run", "trackers.wandb.project=tests")
    ((_, rows),) = sessions("run")
    assert [row["step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4, 5, 6]


def test_wandb_works_on_a_plain_engine():
    engine = sr.Engine(lambda engine, batch: batch)
    h.WandB("tests", dir=".").attach(engine)
    in_child(lambda: engine.run([0.5, 0.25]))
    assert [(row["step"], row["train/loss"]) for row in sessions(".")[0][1]] == [(1, 0.5), (2, 0.25)]


@pytest.mark.parametrize("failing", ["open", "write", "saved", "close"])
def test_a_tracker_that_fails_warns_once_and_never_stops_training(failing, caplog):
    class Collecting(h.Tracker):
        def __init__(self):
            self.lines = []

        def write(self, lines):
            self.lines += lines

    sound, broken = Collecting(), type("Broken", (Collecting,), {failing: lambda *_: 1 / 0})()
    toys.trainer("run", handlers=[broken, sound]).fit(TRAIN, VALID)
    assert [line["step"] for line in sound.lines] == toys.curve("run", "step")
    assert caplog.text.count("Broken has failed") == 1


def test_a_tensorboard_folder_that_cannot_be_made_does_not_stop_training(caplog):
    Path("file").touch()
    assert toys.trainer(handlers=[h.TensorBoard("file/logs")]).fit(TRAIN).status == "finished"
    assert "TensorBoard has failed" in caplog.text
