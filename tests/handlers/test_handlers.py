"""The trainer's handlers, each against a plain loop or torch's own, and all of them through a kill."""

import itertools
import json
import math
import re
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr
from samerun import handlers as h
from samerun.checkpoint.format import Checkpoint
from samerun.tracking.timing import summarise_time

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


def scripted(scores, handlers, run_dir=None, **options):
    """Evaluates after each step, and scores from a list."""
    metrics = {"score": lambda batch, output: scores[trainer.state.iteration - 1]}
    options = {"steps": len(scores), "evaluate_every": 1, "model": toys.plain_net(), **options}
    trainer = toys.trainer(run_dir, metrics=metrics, handlers=handlers, **options)
    return trainer


ONE = toys.points(1)


@pytest.mark.parametrize(
    ("options", "scores", "stops_at"),
    [
        ({"mode": "min", "patience": 2}, [5, 4, 4, 3, 3, 4, 0], 6),
        ({"mode": "max", "patience": 1}, [1, 2, math.nan, 9], 3),
        ({"mode": "max", "patience": 3, "min_delta": 1}, [1, 1.5, 2, 2.5, 3, 3.2, 3.4, 9], 7),
    ],
)
@pytest.mark.parametrize("metric", ["score", "valid/score", lambda metrics: metrics["score"]])
def test_early_stopping_stops_after_patience_evaluations_without_gain(metric, options, scores, stops_at):
    toys.paused_at(scripted(scores, [h.EarlyStopping(metric, **options)], "run"), stops_at - 1).fit(TRAIN, ONE)
    for _ in range(2):
        assert scripted(scores, [h.EarlyStopping(metric, **options)], "run").fit(TRAIN, ONE).iteration == stops_at
    assert Path("run/model").is_dir()


@given(
    scores=st.lists(st.sampled_from([1.0, 0.99995, 2.0, 0.5, 3.0]), min_size=2, max_size=12),
    mode=st.sampled_from(["min", "max"]),
    patience=st.integers(0, 2),
    cooldown=st.integers(0, 2),
)
def test_plateau_counts_as_torch_does(scores, mode, patience, cooldown):
    options = {"mode": mode, "factor": 0.5, "patience": patience, "cooldown": cooldown}
    theirs, expected, used = lrs.ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1)], lr=0.01), **options), [], []
    for score in scores:
        expected.append(theirs.optimizer.param_groups[0]["lr"])
        theirs.step(score)
    trainer = scripted(scores, [h.ReduceOnPlateau("score", **options)])
    trainer.optimizer.register_step_pre_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"]))
    trainer.fit(TRAIN, ONE)
    assert used == pytest.approx(expected)


def test_warm_up_step_decay_and_plateau_work_together_across_restarts():
    def make():
        model = toys.plain_net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = sr.Schedule(lrs.StepLR(optimizer, 1, 0.1), warmup=4, interval="epoch")
        plateau = h.ReduceOnPlateau("score", mode="min", factor=0.5, patience=1)
        return scripted(
            [1, 1, 1, *range(0, -9, -1)], [plateau], "run", model=model, optimizer=optimizer, schedule=schedule
        )

    for step in (2, 3, 7):
        toys.paused_at(make(), step).fit(TRAIN, ONE)
    make().fit(TRAIN, ONE)
    assert toys.curve("run", "lr") == pytest.approx([0.025, 0.05, 0.075, 0.05, 0.05] + [0.005] * 5 + [0.0005] * 2)


def test_decisions_come_before_the_epoch_ends_and_the_closing_evaluation_feeds_none():
    plateau, seen = h.ReduceOnPlateau("score", mode="min", factor=0.5, patience=0), []
    trainer = scripted([1] * 12, [plateau], evaluate_every="1 epoch")
    trainer.add_event_handler(sr.Events.EPOCH_COMPLETED, lambda: seen.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.fit(TRAIN, ONE)
    assert (seen, plateau.lr_factor) == ([0.01, 0.005], 0.5)


@pytest.mark.parametrize("kind", [h.EarlyStopping, h.ReduceOnPlateau])
@pytest.mark.parametrize("metric", ["scor", "score/7", lambda metrics: metrics["scor"]])
def test_a_metric_that_does_not_exist_fails_by_the_first_evaluation_and_lists_those_that_do(kind, metric):
    trainer = scripted([1] * 5, [kind(metric, mode="min")])
    with pytest.raises(sr.ConfigError, match=r"no metric 'scor.*choices are: .*loss.*score"):
        trainer.fit(TRAIN, ONE)
    assert trainer.state.iteration <= 1


def test_ema_is_evaluated_and_exported_while_training_goes_on_from_the_live_weights():
    data = TensorDataset(*toys.points(24, dtype=torch.float64))
    live, average = (nn.Sequential(nn.BatchNorm1d(4), toys.plain_net()).double() for _ in range(2))
    optimizer = torch.optim.AdamW(live.parameters(), lr=0.01)
    for x, y in [*DataLoader(data, 8)] * 3:
        optimizer.zero_grad()
        F.cross_entropy(live(x), y).backward()
        optimizer.step()
        for mean, parameter in zip(average.parameters(), live.parameters(), strict=True):
            mean.data = 0.8 * mean.data + 0.2 * parameter.data
    average[0].load_state_dict(dict(live[0].named_buffers()), strict=False)

    model = nn.Sequential(nn.BatchNorm1d(4), toys.plain_net()).double()
    trainer = toys.trainer("run", model, handlers=[h.Ema(0.8)], checkpoints=sr.Checkpoints(best="loss"))
    state = trainer.fit(DataLoader(data), data)
    toys.assert_identical(model.state_dict(), live.state_dict())
    toys.assert_identical(Checkpoint.open(toys.checkpoint("run", 9)).section("model"), live.state_dict())
    for export in ("model", "best"):
        torch.testing.assert_close(toys.weights("run", export), average.state_dict(), rtol=0, atol=1e-12)
    x, y = data.tensors
    assert (
        state.metrics["loss"]
        == trainer.evaluate(data)["loss"]
        == pytest.approx(F.cross_entropy(average.eval()(x), y).item())
    )


def poisoned(rows):
    x, y = toys.points(40)
    x[rows] = math.nan
    return DataLoader(TensorDataset(x, y))


def test_skipped_updates_are_logged_and_leave_weights_buffers_and_average_alone():
    x, y = (torch.cat([each[:8], each[24:]]) for each in toys.points(40))
    models = [nn.Sequential(nn.BatchNorm1d(4), toys.plain_net()) for _ in range(2)]
    toys.trainer("without", models[0], handlers=[h.Ema(0.5)]).fit(DataLoader(TensorDataset(x, y)))
    toys.trainer("run", models[1], handlers=[h.SkipNonFinite(2), h.Ema(0.5)]).fit(poisoned([9, 20]))
    toys.assert_identical(toys.weights("run"), toys.weights("without"))
    assert [math.isnan(loss) for loss in toys.curve("run", "train/loss")] == [False, True, True, False, False] * 3
    assert toys.curve("run", "train/skipped") == [1, 2, 3, 4, 5, 6]
    for _ in range(2):
        with pytest.raises(sr.NonFiniteError, match="at step 4"):
            toys.trainer("over", handlers=[h.SkipNonFinite(2)]).fit(poisoned([9, 20, 25]))


def test_a_time_limit_pauses_and_the_run_ends_as_an_unbroken_one():
    toys.trainer("whole", steps=6).fit(TRAIN, VALID)
    states = [toys.trainer("cut", steps=6, handlers=[h.TimeLimit(1e-6)]).fit(TRAIN, VALID) for _ in range(7)]
    assert [(state.iteration, state.status) for state in states] == [
        *((n, "paused") for n in range(1, 7)),
        (6, "finished"),
    ]
    toys.assert_same_run("whole", "cut")
    assert toys.trainer(handlers=[h.TimeLimit("1 hour")]).fit(TRAIN).status == "finished"


def test_freeze_holds_weights_and_statistics_for_its_stretch_only():
    trainer, moved = toys.trainer(handlers=[h.Freeze("[01]", at=2, until="1 epoch"), h.Freeze("4", at="80%")]), []
    before = [None]

    def flat():
        return [torch.cat([each.flatten() for each in trainer.model[part].state_dict().values()]) for part in (1, 4)]

    trainer.add_event_handler(sr.Events.ITERATION_STARTED, lambda: before.append(flat()))
    trainer.add_event_handler(
        sr.Events.ITERATION_COMPLETED,
        lambda: moved.append([not a.equal(b) for a, b in zip(before[-1], flat(), strict=True)]),
    )
    trainer.fit(TRAIN, VALID)
    assert [first for first, _ in moved] == [True] * 2 + [False] * 3 + [True] * 10
    assert [last for _, last in moved] == [True] * 12 + [False] * 3


def render(model, batch):
    x, y = batch
    return {
        "text": [f"<b>{label}</b> {logits}" for label, logits in zip(y, model(x), strict=True)],
        "image": x.reshape(-1, 1, 2, 2),
    }


def test_samples_are_the_first_few_as_texts_and_images_at_each_evaluation():
    x, y = toys.points(11)
    toys.trainer("run", handlers=[h.LogSamples(render, count=3)], micro=2).fit(TRAIN, (x, y))
    assert sorted(path.name for path in Path("run/samples").iterdir()) == [f"step-{n:08d}" for n in (5, 10, 15)]
    names = [f"samples-{kind}-{n}.{suffix}" for kind, suffix in (("image", "png"), ("text", "txt")) for n in range(3)]
    assert sorted(path.name for path in Path("run/samples/step-00000015").iterdir()) == names
    assert Path("run/samples/step-00000015/samples-text-2.txt").read_text().startswith(f"<b>{y[2]}</b>")
    image = Image.open(Path("run", toys.curve("run", "samples/image/1")[0]["image"]))
    assert list(image.tobytes()) == (x[1].clamp(0, 1) * 255).round().tolist()


def everything(run_dir):
    handlers = [
        h.EarlyStopping("f1", patience=6),
        h.ReduceOnPlateau(factor=0.5, patience=0),
        h.Ema(0.7),
        h.SkipNonFinite(1),
        h.Freeze("0", until=4),
        h.LogSamples(render, count=2),
        h.TimeLimit("1 hour"),
    ]
    trainer = toys.trainer(
        run_dir,
        lr=0.3,
        epochs=20,
        evaluate_every=2,
        handlers=handlers,
        metrics={"f1": sr.metrics.F1()},
        schedule=sr.Schedule("cosine", warmup=3),
        checkpoints=sr.Checkpoints(every=3, best="f1"),
    )
    trainer.model[4].bias.register_hook(lambda grad: grad * (math.nan if trainer.state.iteration % 7 == 0 else 1))
    return trainer


def test_with_every_handler_on_a_killed_run_ends_bit_identical():
    last = everything("whole").fit(TRAIN, VALID).iteration
    for step in (3, 6, 8, 11, last):
        toys.fit_until_killed(lambda: everything("cut"), step, TRAIN, VALID)
    assert everything("cut").fit(TRAIN, VALID).iteration == last < 100
    toys.assert_same_run("whole", "cut")
    assert list(toys.contents("whole/samples").values()) != []
    samples = [
        {path.relative_to(run): data for path, data in toys.contents(f"{run}/samples").items()}
        for run in ("whole", "cut")
    ]
    assert samples[0] == samples[1]


def test_samples_from_after_the_checkpoint_are_cut_off():
    with pytest.raises(ZeroDivisionError):
        toys.at_step(toys.trainer("run", handlers=[h.LogSamples(render)], every=7), 12, lambda: 1 / 0).fit(TRAIN, VALID)
    assert len(list(Path("run/samples").iterdir())) == 2
    toys.paused_at(toys.trainer("run", handlers=[h.LogSamples(render)]), 8).fit(TRAIN, VALID)
    assert [path.name for path in Path("run/samples").iterdir()] == ["step-00000005"]


def test_the_order_of_handlers_changes_neither_logs_nor_saved_state():
    outcomes = set()
    for number, order in enumerate(itertools.permutations(range(4))):
        trainer = toys.trainer(f"run{number}", steps=6, evaluate_every=2)

        def watch(trainer=trainer):
            trainer.add_event_handler(
                sr.Events.EPOCH_COMPLETED, lambda: sr.log("seen", trainer.state.metrics["train/hits"])
            )

        attach = [
            lambda t: sr.metrics.Accuracy().attach(t, "hits"),
            watch,
            h.EarlyStopping(patience=1).attach,
            h.Ema(0.5).attach,
        ]
        for index in order:
            attach[index](trainer)
        last = trainer.fit(TRAIN, VALID).iteration
        files = [
            (toys.checkpoint(f"run{number}", last) / name).read_bytes() for name in ("state.json", "manifest.json")
        ]
        outcomes.add((json.dumps(toys.history(f"run{number}")), *files))
    assert len(outcomes) == 1
    assert toys.curve("run0", "seen") == toys.curve("run0", "train/hits") != []


def test_a_handler_may_be_added_on_resume_but_not_changed_in_silence():
    toys.paused_at(toys.trainer("run", handlers=[h.EarlyStopping(patience=5)]), 7).fit(TRAIN, VALID)
    with pytest.raises(sr.ResumeError, match=r"(?s)patience \(loss\): was 5, is now 9.*\['EarlyStopping'\]"):
        toys.trainer("run", handlers=[h.EarlyStopping(patience=9)]).fit(TRAIN, VALID)
    assert toys.trainer("run", handlers=[h.Ema(), h.EarlyStopping(patience=5)]).fit(TRAIN, VALID).iteration == 15


def test_profile_writes_a_trace_of_its_steps_and_changes_nothing():
    toys.trainer("plain").fit(TRAIN)
    toys.trainer("run", handlers=[h.Profile(skip=2, steps=3)]).fit(TRAIN)
    events = json.loads(Path("run/profile/steps-3-5.trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 3
    toys.assert_same_run("plain", "run")


def test_every_phase_and_any_name_is_timed_and_summed_up(caplog):
    def step(model, batch):
        with sr.timer("vae"):
            time.sleep(0.001)
        return F.cross_entropy(model(batch[0]), batch[1])

    toys.trainer("run", step_fn=step, handlers=[h.Ema()], steps=5).fit(TRAIN, VALID)
    names = {"data", "forward", "backward", "optimizer", "evaluation", "log", "checkpoint", "ema", "vae"}
    lines = [json.loads(text) for text in Path("run/metrics.jsonl").read_text().splitlines()]
    assert (
        {name[5:] for line in lines for name in line if name.startswith("time/")}
        == names
        == set(toys.record("run")["seconds"])
    )
    assert lines[0]["time/forward"] >= lines[0]["time/vae"] > 0
    assert re.search(r"Time: .*vae [\d.]+ s \(\d+%\)", caplog.text)


def test_the_summary_of_the_time_ranks_the_timers_and_counts_a_users_own_within_the_others():
    assert summarise_time({"data": 6.0, "forward": 1.0, "backward": 3.0, "vae": 0.5}) == [
        "Time: data 6.00 s (60%), backward 3.00 s (30%), forward 1.00 s (10%), vae 0.50 s (5%)."
    ]


def test_what_steps_and_handlers_log_is_averaged_over_samples_and_can_choose_the_best():
    def step(model, batch):
        sr.log("size", batch[0].mean())
        return F.cross_entropy(model(batch[0]), batch[1])

    x, y = toys.points(8, dtype=torch.float64)
    saving = sr.Checkpoints(best="luck", mode="max")
    trainer = toys.trainer("run", toys.plain_net(torch.float64), step_fn=step, micro=3, checkpoints=saving)
    trainer.add_event_handler(
        sr.Events.EVALUATION_COMPLETED, lambda: sr.log("luck", [1, 5, 2][trainer.state.epoch - 1])
    )
    trainer.add_event_handler(sr.Events.COMPLETED, lambda: sr.log("test/loss", trainer.evaluate((x, y))["loss"]))
    for _ in range(2):
        trainer.fit((x, y), (x[:7], y[:7]))
    assert toys.curve("run", "size") == pytest.approx([x.mean().item()] * 3, abs=1e-12)
    assert toys.curve("run", "valid/size") == pytest.approx([x[:7].mean().item()] * 3, abs=1e-12)
    assert (toys.record("run")["best"]["step"], len(toys.curve("run", "test/loss"))) == (2, 1)
    assert step(trainer.model, (x, y)) > 0  # outside a run, logging does nothing


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: h.Freeze("nothing"), "not in the model"),
        (lambda: h.TimeLimit("100 steps"), "time on the clock"),
        (lambda: h.Ema(1.0), "below 1"),
        (lambda: h.EarlyStopping(patience=0), "at least 1"),
        (h.EarlyStopping, "needs evaluations"),
        (lambda: h.LogSamples(render), "validation data"),
        (h.Profile, "needs a folder"),
        (h.TensorBoard, "needs a log_dir"),
        (h.TerminateOnNan, "SkipNonFinite"),
        (lambda: h.Checkpoint({}, "folder"), "run_dir"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sr.ConfigError, match=message):
        toys.trainer(handlers=[make()]).fit(TRAIN)


def test_weights_that_are_loaded_after_training_with_ema_are_the_ones_evaluated():
    trainer = toys.trainer(
        "run", lr=1.0, handlers=[h.Ema(0.5)], evaluate_first=True, checkpoints=sr.Checkpoints(best="loss", mode="max")
    )
    last = trainer.fit(TRAIN, VALID).metrics["loss"]
    trainer.model.load_state_dict(toys.weights("run", "best"))
    assert trainer.evaluate(VALID)["loss"] == max(toys.curve("run", "valid/loss")) != last


def test_a_frozen_part_stays_so_inside_one_that_thaws_and_after_model_train():
    model = nn.Sequential(toys.noisy_net())
    before = {name: value.clone() for name, value in model[0][1].state_dict().items()}
    trainer = toys.trainer(
        model=nn.Sequential(nn.Linear(4, 4), model), handlers=[h.Freeze("1.0.1"), h.Freeze("1", until=3)]
    )
    trainer.add_event_handler(sr.Events.EPOCH_COMPLETED, lambda: trainer.model.train())
    trainer.fit(TRAIN)
    toys.assert_identical(model[0][1].state_dict(), before)


def test_a_value_that_only_training_logs_cannot_pass_for_a_validation_metric():
    trainer = toys.stepping(
        lambda batch: trainer.model.training and sr.log("luck", 1), checkpoints=sr.Checkpoints(best="luck", mode="max")
    )
    with pytest.raises(sr.ConfigError, match="no metric 'luck'"):
        trainer.fit(TRAIN, VALID)
