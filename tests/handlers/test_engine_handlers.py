"""A script on the bare engine, with the trainer's parts attached."""

import copy
import itertools
import math

import ignite.engine
import ignite.metrics
import pytest
import torch
import torch.nn.functional as F
import toys
from processes import forked
from torch.optim import lr_scheduler as lrs
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr
from samerun import Events
from samerun import handlers as h
from samerun.checkpoint.format import Checkpoint


class Script:
    def __init__(self, folder, order=range(6), workers=0, every=2):
        self.model = toys.noisy_net()
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.3)
        self.engine = engine = sr.create_supervised_trainer(self.model, optimizer, F.cross_entropy)
        evaluator = sr.create_supervised_evaluator(self.model, {"loss": sr.metrics.Loss(F.cross_entropy)})
        data = TensorDataset(*toys.points(40))
        self.loader = DataLoader(data, 8, shuffle=True, num_workers=workers, collate_fn=self.jitter)
        schedule = sr.Schedule(lrs.StepLR(optimizer, 2, 0.5), warmup=4, interval="epoch")
        attach = [
            lambda: sr.metrics.Average().attach(engine, "mean"),
            lambda: h.TensorBoard(f"{folder}/tensorboard").attach(engine, evaluator),
            lambda: h.EarlyStopping(patience=3).attach(engine, evaluator),
            lambda: h.Checkpoint({"model": self.model, "optimizer": optimizer}, folder, every=every).attach(engine),
            lambda: h.LearningRate(optimizer, schedule).attach(engine),
            lambda: h.ReduceOnPlateau(factor=0.5, patience=0).attach(engine, evaluator),
        ]
        for index in order:
            attach[index]()
        engine.add_event_handler(
            Events.STARTED | Events.EPOCH_COMPLETED | Events.COMPLETED,
            lambda: evaluator.run(DataLoader(TensorDataset(*toys.points(9, 1)), 4)),
        )

    @staticmethod
    def jitter(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x + 0.1 * torch.randn_like(x), y

    def fit(self):
        return self.engine.run(self.loader, max_epochs=30)

    def __getattr__(self, name):
        return getattr(self.engine, name)


def curves(folder):
    return [toys.scalars(folder, tag) for tag in ("train/loss", "train/mean", "valid/loss", "lr")]


@pytest.mark.parametrize(("workers", "every"), [(0, 2), (2, 3), (0, "1 epoch")])
def test_a_killed_script_ends_bit_identical_with_no_point_dropped_or_doubled(workers, every):
    whole = Script("whole", workers=workers, every=every)
    last = whole.fit().iteration
    for step in (8,) if workers else (1, 4, 6, 11, 13, last):  # orphaned workers take seconds to notice
        toys.fit_until_killed(lambda: Script("cut", workers=workers, every=every), step)
    for _ in range(2):
        cut = Script("cut", workers=workers, every=every)
        assert cut.fit().iteration == last < 150
        toys.assert_identical(cut.model.state_dict(), whole.model.state_dict())
        assert curves("cut") == curves("whole")
    # Which epochs gain depends on the dropout, which differs between makes of processor.
    losses, rates = ([value for _, value in curve] for curve in curves("whole")[2:])
    misses = [0, *(loss >= min(losses[:at]) * (1 - 1e-4) for at, loss in enumerate(losses) if at)]
    halvings = [step // 10 + sum(misses[: step // 5 + 1]) for step in range(last)]
    assert rates == pytest.approx([0.3 * min((step + 1) / 4, 1) * 0.5 ** halvings[step] for step in range(last)])
    assert halvings[-1] > (last - 1) // 10


def test_the_order_of_metric_logger_early_stopping_and_checkpointing_changes_nothing():
    outcomes = set()
    for number, order in enumerate(itertools.permutations(range(4))):
        last = Script(f"run{number}", [*order, 4, 5], every="1 epoch").fit().iteration
        outcomes.add((str(curves(f"run{number}")), Checkpoint.open(toys.checkpoint(f"run{number}", last)).checksum))
    assert len(outcomes) == 1
    assert all(curves("run0"))


def test_supervised_engines_do_what_ignites_do():
    loader, results = DataLoader(TensorDataset(*toys.points(40)), 8), []
    for engines, metrics in ((sr, sr.metrics), (ignite.engine, ignite.metrics)):
        model = toys.noisy_net()
        trainer = engines.create_supervised_trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), F.cross_entropy)
        evaluator = engines.create_supervised_evaluator(model, {"accuracy": metrics.Accuracy()})
        trainer.add_event_handler(engines.Events.EPOCH_COMPLETED, lambda _, evaluator=evaluator: evaluator.run(loader))
        results.append((trainer.run(loader, max_epochs=3).output, evaluator.state.metrics, model.state_dict()))
    toys.assert_identical(*results)


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("scales", [False, True])
def test_supervised_engines_take_ignites_options_in_its_order(scales):
    data, results = [toys.points(4, seed) for seed in range(5)], []
    shared = ("cpu", False, lambda batch, **_: batch, lambda output: output["logits"])
    for engines in (sr, ignite.engine):
        model = toys.noisy_net()
        options = {"model_fn": lambda model, x: {"logits": model(2 * x)}, "amp_mode": "amp" if scales else None}
        scaler = scales and torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        trainer = engines.create_supervised_trainer(
            model, optimizer, F.cross_entropy, *shared, gradient_accumulation_steps=2, scaler=scaler, **options
        )
        loss = trainer.run(data, max_epochs=2).output
        logits, _ = engines.create_supervised_evaluator(model, None, *shared, **options).run(data).output
        results.append((loss, logits, model.state_dict(), scaler and scaler.get_scale()))
    toys.assert_identical(*results)


def test_a_nan_terminates_and_is_not_saved():
    model = toys.plain_net()
    x, y = toys.points(40)
    x[20] = math.nan
    engine, states = sr.create_supervised_trainer(model, torch.optim.SGD(model.parameters()), F.cross_entropy), []
    h.Checkpoint({"model": model}, "run", every=1, keep=1).attach(engine)
    h.TerminateOnNan().attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: states.append(copy.deepcopy(model.state_dict())))
    assert engine.run(DataLoader(TensorDataset(x, y), 8)).iteration == 3
    assert toys.saved_steps("run") == [2]
    toys.assert_identical(Checkpoint.open(toys.checkpoint("run", 2)).section("objects")["model"]["weights"], states[1])


def test_another_model_or_data_in_the_same_folder_is_refused():
    def run(model, count):
        engine = sr.Engine(lambda engine, batch: None)
        h.Checkpoint({"model": model}, "run").attach(engine)
        engine.run(range(count))

    run(torch.nn.Linear(1, 1), 3)
    with pytest.raises(sr.ResumeError, match="'model' differs in weight"):
        run(torch.nn.Linear(2, 1), 3)
    with pytest.raises(sr.ResumeError, match="epochs of 3 iterations, and this one of 4"):
        run(torch.nn.Linear(1, 1), 4)


def test_without_checkpoints_tensorboard_adds_to_what_is_there_and_gets_what_is_logged():
    for value in (1, 2):
        engine = sr.Engine(lambda engine, batch, value=value: sr.log("mine", value))
        h.TensorBoard("run/tensorboard").attach(engine)
        assert engine.run([0]).metrics["mine"] == value
    assert toys.scalars("run", "mine") == [(1, 1), (1, 2)]


def test_the_progress_bar_shows_outputs_and_running_metrics():
    engine = sr.Engine(lambda engine, batch: {"loss": batch, "logits": torch.zeros(3)})
    sr.metrics.RunningAverage(alpha=0.5).attach(engine, "smooth")
    h.ProgressBar().attach(engine)
    assert "step 2/2  epoch 1  loss 3  smooth 2 " in forked(engine.run, [1.0, 3.0]).err


def test_a_persistent_bar_leaves_the_chosen_numbers_of_each_epoch():
    engine = sr.Engine(lambda engine, batch: batch)
    sr.metrics.Average().attach(engine, "mean")
    bar = h.ProgressBar(persist=True, desc="Fit", bar_format="")
    bar.attach(engine, metric_names="all", output_transform=lambda loss: {"double": 2 * loss})
    shown = forked(engine.run, [1.0, 3.0], max_epochs=3).err
    assert all(f"Fit  step {2 * epoch}/6  epoch {epoch}  mean 2  double 6 " in shown for epoch in (1, 2, 3))
    with pytest.raises(sr.ConfigError, match="Did you mean 'persist'"):
        h.ProgressBar(persists=True)


def test_plateau_without_a_rate_to_change_is_refused():
    engine = sr.Engine(lambda engine, batch: None)
    h.ReduceOnPlateau().attach(engine)
    with pytest.raises(sr.ConfigError, match="LearningRate"):
        engine.run([0])


def test_every_tracker_gets_each_line_once_from_every_evaluator():
    model = toys.plain_net()
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.5), [toys.points(4)] * 2
    engine, seen = sr.create_supervised_trainer(model, optimizer, F.cross_entropy), []
    h.LearningRate(optimizer, sr.Schedule(warmup=4)).attach(engine)
    boards = [h.TensorBoard(f"{run}/tensorboard") for run in ("one", "two")]
    for name in ("valid", "test"):
        evaluator = sr.create_supervised_evaluator(model, {"accuracy": sr.metrics.Accuracy()})
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _, evaluator=evaluator: evaluator.run(data))
        for board in boards:
            board.attach(engine, evaluator, name=name)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(optimizer.param_groups[0]["lr"]))
    engine.run(data)
    assert seen == [0.25]
    for run in ("one", "two"):
        assert toys.scalars(run, "lr") == [(1, 0.125), (2, 0.25)]
        assert [len(toys.scalars(run, tag)) for tag in ("train/loss", "valid/accuracy", "test/accuracy")] == [2, 1, 1]


def test_runs_that_share_a_tensorboard_folder_do_not_cut_each_other():
    for folder in ("one", "two"):
        engine = sr.Engine(lambda engine, batch: batch)
        h.Checkpoint({}, folder).attach(engine)
        h.TensorBoard("shared/tensorboard").attach(engine)
        engine.run([1.0])
    assert toys.scalars("shared", "train/loss") == [(1, 1.0)] * 2


def test_accumulated_gradients_unfreezing_and_custom_counters_survive_a_resume():
    def run(folder, pause=None):
        model = toys.plain_net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model[0].requires_grad_(False)

        def step(engine, batch):
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            engine.state.backwards += 1
            engine.fire_event("backward")

        engine = sr.Engine(step)
        engine.register_events("backward", event_to_attr={"backward": "backwards"})
        engine.add_event_handler(
            "backward", lambda: engine.state.backwards % 4 or (optimizer.step(), optimizer.zero_grad())
        )
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model.requires_grad_(True))
        h.Checkpoint({"model": model, "optimizer": optimizer}, folder).attach(engine)
        (toys.paused_at(engine, pause) if pause else engine).run(
            [toys.points(4, seed) for seed in range(3)], max_epochs=5
        )
        return model.state_dict()

    run("cut", pause=7)
    toys.assert_identical(run("cut"), run("whole"))


def test_weights_that_became_nan_under_a_finite_loss_are_not_saved():
    model, engine = toys.plain_net(), sr.Engine(lambda engine, batch: 0.0)
    h.Checkpoint({"model": model}, "run", every=1, keep=1).attach(engine)
    toys.at_step(engine, 3, lambda: model[0].bias.data.fill_(math.nan)).run(range(5))
    assert toys.saved_steps("run") == [2]
