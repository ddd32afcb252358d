"""Stop anywhere, same result."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from processes import KILLED, Child, forked, wait_until
from torch import nn
from torch.utils.data import DataLoader

import samerun as sr
from samerun import Events

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


def full(run_dir, **options):
    """With everything on that a resume could get wrong."""
    defaults = {
        "schedule": sr.Schedule("cosine", warmup=4),
        "metrics": {"accuracy": sr.metrics.Accuracy()},
        "checkpoints": sr.Checkpoints(every=2, keep=2, best="loss"),
        "max_grad_norm": 0.5,
        "evaluate_every": 3,
        "micro": 4,
        "lr": 0.1,
    }
    trainer = toys.trainer(run_dir, **(defaults | options))
    sr.metrics.Accuracy().attach(trainer, "accuracy")
    return trainer


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("step", [1, 3, 8, 11])
def test_a_run_killed_in_mid_epoch_ends_bit_identical(workers, step):
    loader = DataLoader(TRAIN, shuffle=True, num_workers=workers)
    full("whole").fit(loader, VALID)
    toys.fit_until_killed(lambda: full("cut"), step, loader, VALID)
    resumed = full("cut")
    steps = toys.iterations(resumed)
    resumed.fit(loader, VALID)
    assert step - 1 <= steps[0] <= step
    toys.assert_same_run("whole", "cut")


def test_kills_from_outside_at_random_moments_change_nothing():
    loader, moments = DataLoader(TRAIN, shuffle=True, num_workers=2), random.Random(0)
    full("whole", epochs=12).fit(loader, VALID)

    def work():
        trainer = full("cut", epochs=12)
        trainer.add_event_handler(Events.STARTED, lambda: Path("started").touch())
        trainer.fit(loader, VALID)

    codes = []
    for _ in range(12):
        child = Child(work)
        wait_until(Path("started").exists)
        time.sleep(moments.uniform(0, 0.15))
        os.kill(child.pid, signal.SIGKILL)
        codes.append(child.wait().code)
        Path("started").unlink()
    full("cut", epochs=12).fit(loader, VALID)
    assert KILLED in codes
    assert set(codes) <= {KILLED, 0}
    toys.assert_same_run("whole", "cut")
    assert toys.saved_steps("cut") == toys.saved_steps("whole")
    assert [path.name for path in Path("cut").rglob(".*") if "set-aside" not in path.parts] == [".lock"]


@given(
    stops=st.sets(st.integers(1, 15), min_size=1, max_size=3),
    first=st.booleans(),
    epoch_length=st.sampled_from([None, 4]),
)
def test_any_pauses_change_nothing(tmp_path_factory, stops, first, epoch_length):
    whole, cut = Path(f"whole-{first}-{epoch_length}"), tmp_path_factory.mktemp("cut")
    options = {"evaluate_first": first, "epoch_length": epoch_length, "evaluate_every": 4}
    if not whole.exists():
        full(whole, **options).fit(TRAIN, VALID)
    for stop in sorted(stops):
        toys.paused_at(full(cut, **options), stop).fit(TRAIN, VALID)
    full(cut, **options).fit(TRAIN, VALID)
    toys.assert_same_run(whole, cut)


def traced(trainer):
    trace = []
    for event in set(Events) - {Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED}:
        trainer.add_event_handler(
            event, lambda *_, event=event: trace.append(f"{event.name} {trainer.state.iteration}")
        )
    return trace


def test_phases_come_in_order_and_a_resume_in_mid_epoch_does_not_start_it_again():
    first = toys.paused_at(toys.trainer("run", batch_size=20, steps=3), 1)
    second = toys.trainer("run", batch_size=20, steps=3)
    traces = traced(first), traced(second)
    assert first.fit(TRAIN, VALID).status == "paused"
    assert second.fit(TRAIN, VALID).status == "finished"
    assert traces[0] == ["STARTED 0", "EPOCH_STARTED 0", "ITERATION_STARTED 1", "ITERATION_COMPLETED 1", "INTERRUPT 1"]
    assert traces[1] == [
        *["STARTED 1", "ITERATION_STARTED 2", "ITERATION_COMPLETED 2", "EVALUATION_COMPLETED 2", "EPOCH_COMPLETED 2"],
        *["EPOCH_STARTED 2", "ITERATION_STARTED 3", "ITERATION_COMPLETED 3", "EVALUATION_COMPLETED 3", "COMPLETED 3"],
    ]


@pytest.mark.parametrize("stop", ["terminate", "interrupt"])
def test_the_same_trainer_continues_inside_its_epoch(stop):
    whole, trainer = toys.trainer(), toys.trainer()
    trace = traced(toys.at_step(trainer, 7, getattr(trainer, stop)))
    whole.fit(TRAIN)
    assert trainer.fit(TRAIN).iteration == 7
    trainer.fit(TRAIN)
    assert [entry for entry in trace if entry.startswith("EPOCH_COMPLETED")] == [
        f"EPOCH_COMPLETED {n}" for n in (5, 10, 15)
    ]
    toys.assert_identical(trainer.model.state_dict(), whole.model.state_dict())


def test_a_finished_run_trains_on_only_if_asked_for_more():
    toys.trainer("whole", epochs=4).fit(TRAIN, VALID)
    toys.trainer("run", epochs=2).fit(TRAIN, VALID)
    longer = toys.trainer("run", epochs=4)
    steps = toys.iterations(longer)
    longer.fit(TRAIN, VALID)
    assert steps == list(range(11, 21))
    toys.assert_same_run("whole", "run")
    before = toys.contents("run")
    for epochs in (2, 4):
        again = toys.trainer("run", epochs=epochs)
        steps = toys.iterations(again)
        assert again.fit(TRAIN, VALID).metrics == longer.state.metrics
        assert (steps, toys.contents("run")) == ([], before)
        toys.assert_identical(again.model.state_dict(), toys.weights("whole"))


def test_a_terminated_run_is_evaluated_exported_and_stays_finished():
    trainer = toys.trainer("run")
    toys.at_step(trainer, 7, trainer.terminate).fit(TRAIN, VALID)
    assert [line["step"] for line in toys.history("run") if "valid/loss" in line] == [5, 7]
    shutil.rmtree("run/model")
    assert toys.trainer("run", epochs=9).fit(TRAIN, VALID).iteration == 7
    toys.assert_identical(toys.weights("run"), trainer.model.state_dict())


class Meddler:
    """A handler with state, that draws at random and changes the model and the optimizer as it goes."""

    def __init__(self):
        self.state = {
            "draws": [],
            "by_epoch": {},
            "best": (-np.inf, None),
            "numpy": np.random.RandomState(0).get_state(),
        }

    def attach(self, trainer):
        trainer.model[0].requires_grad_(False)
        trainer.add_event_handler(Events.EPOCH_STARTED | Events.ITERATION_COMPLETED, self.draw)
        trainer.add_event_handler(Events.EPOCH_STARTED(once=2), self.unfreeze)

    def draw(self, trainer):
        self.state["draws"].append(torch.rand(()).item() + random.random())
        self.state["by_epoch"][trainer.state.epoch] = len(self.state["draws"])
        trainer.optimizer.param_groups[0]["lr"] *= 1 - self.state["draws"][-1] / 100

    def unfreeze(self, trainer):
        trainer.model[0].requires_grad_(True)
        trainer.model[3].eval()
        trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.02})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("step", [3, 5, 8])
def test_what_handlers_hold_draw_and_change_survives_a_resume(step):
    def make(run_dir, meddler):
        model = toys.noisy_net()
        return full(run_dir, model=model, optimizer=torch.optim.AdamW(model[1:].parameters()), handlers=[meddler])

    unbroken, resumed = Meddler(), Meddler()
    make("whole", unbroken).fit(TRAIN, VALID)
    assert forked(lambda: toys.paused_at(make("cut", Meddler()), step).fit(TRAIN, VALID)).code == 0
    make("cut", resumed).fit(TRAIN, VALID)
    toys.assert_same_run("whole", "cut")
    np.testing.assert_equal(resumed.state, unbroken.state)


def test_registered_objects_are_restored_and_handlers_may_be_added():
    first, second, late = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    trainer = toys.paused_at(toys.trainer("run"), 2)
    trainer.register("teacher", first)
    trainer.register("late", first)
    trainer.fit(TRAIN)
    trainer = toys.trainer("run")
    trainer.register("teacher", second)
    trainer.register("new", nn.Linear(1, 1))
    trainer.add_event_handler(Events.STARTED, lambda: trainer.register("late", late))
    trainer.fit(TRAIN)
    toys.assert_identical([second.weight, late.weight], [first.weight, first.weight])


def test_state_that_cannot_be_saved_is_refused_before_the_first_step():
    trainer, meddler = toys.trainer("run"), Meddler()
    meddler.state["when"] = [Path()]
    trainer.register("mine", meddler)
    with pytest.raises(sr.ConfigError, match="parts/mine/when/0, which is a PosixPath"):
        trainer.fit(TRAIN)
    assert trainer.state.iteration == 0


@pytest.mark.parametrize("name", ["NAdam", "SGD", "RMSprop", "Adagrad", "Adafactor", "ASGD"])
def test_optimizers_resume_exactly_with_tied_unused_and_outside_parameters(name):
    def make(run_dir):
        sr.seed(0)
        model = nn.ModuleDict({key: nn.Linear(4, 4) for key in ("first", "second", "unused")}).double()
        model["second"].weight = model["first"].weight
        temperature = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        optimizer = getattr(torch.optim, name)([*model.parameters(), temperature], lr=0.01)

        def step(model, batch):
            return nn.functional.cross_entropy(
                model["second"](model["first"](batch[0].double())) * temperature, batch[1]
            )

        return toys.trainer(run_dir, model, optimizer, step_fn=step)

    make("whole").fit(TRAIN)
    toys.paused_at(make("cut"), 7).fit(TRAIN)
    make("cut").fit(TRAIN)
    toys.assert_same_run("whole", "cut")
    make(None).model.load_state_dict(toys.weights("cut"), strict=True)


@pytest.mark.long
def test_compiling_and_wrappers_can_change_between_starts_and_key_names_do_not(caplog):
    def make(run_dir, how):
        model = toys.plain_net()
        model.insert(2, nn.Dropout(0.3))
        if how == "part wrapped":
            model[0] = torch.compile(model[0], backend="eager")
        wrapped = {"wrapped": lambda: torch.compile(model, backend="eager"), "parallel": lambda: nn.DataParallel(model)}
        return toys.trainer(
            run_dir, wrapped.get(how, lambda: model)(), runtime=sr.Runtime(compile=how == "compiled", device="cpu")
        )

    make("whole", "plain").fit(TRAIN)
    torch._dynamo.utils.counters.clear()
    names = []
    for how, step in [("compiled", 3), ("wrapped", 6), ("plain", 8), ("part wrapped", 10), ("compiled", 13)]:
        toys.paused_at(make("cut", how), step).fit(TRAIN)
        state = json.loads((toys.checkpoint("cut", step) / "state.json").read_text())
        names.append((list(state["model"]), list(state["optimizer"]["state"])))
    make("cut", "plain" if torch.cuda.is_available() else "parallel").fit(TRAIN)
    assert names == [(list(make(None, "plain").model.state_dict()),) * 2] * 5
    assert torch._dynamo.utils.counters["inductor"]
    assert "compile: was True, is now False" in caplog.text
    torch.testing.assert_close(toys.weights("cut"), toys.weights("whole"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_every_process_pauses_after_the_step(number):
    loader = DataLoader(TRAIN, shuffle=True, num_workers=2)
    full("whole").fit(loader, VALID)
    trainer = toys.at_step(full("cut"), 7, lambda: os.killpg(0, number), Events.ITERATION_STARTED)
    outcome = forked(trainer.fit, loader, VALID)
    assert outcome.code == 128 + number, outcome.err
    assert "Traceback" not in outcome.err
    assert (toys.saved_steps("cut")[-1], toys.record("cut")["status"]) == (7, "paused")
    assert not Path("cut/model").exists()
    full("cut").fit(loader, VALID)
    toys.assert_same_run("whole", "cut")


def test_a_second_ctrl_c_leaves_at_once():
    def hang():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        time.sleep(600)

    assert forked(toys.at_step(toys.trainer("run"), 2, hang).fit, TRAIN).code == 130
    assert toys.saved_steps("run") == []
    assert toys.record("run")["status"] != "finished"


def test_fit_leaves_signal_handlers_and_generators_as_it_found_them():
    def surroundings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return handlers, random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    trainer = toys.trainer("run")
    before = surroundings()
    trainer.fit(TRAIN, VALID)
    assert surroundings() == before


def test_loader_workers_do_not_outlive_a_killed_run():
    class Large(toys.Noisy):
        def __getitem__(self, index):
            Path(f"worker-{os.getpid()}").touch()
            return "x" * 200_000  # more than a pipe holds

    toys.fit_until_killed(lambda: toys.stepping(len), 2, DataLoader(Large(40), num_workers=2))
    assert len(list(Path().glob("worker-*"))) == 2  # and waiting for the child has seen its group empty


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, affine=False)

    def forward(self, y_pred, y):
        self.norm(y_pred.detach())
        return nn.functional.cross_entropy(y_pred - self.norm.running_mean, y)


def test_a_loss_with_buffers_is_saved_and_evaluation_leaves_it_alone():
    toys.trainer("whole", loss_fn=Centred()).fit(TRAIN)
    toys.paused_at(toys.trainer("cut", loss_fn=Centred()), 7).fit(TRAIN, VALID)
    toys.trainer("cut", loss_fn=Centred()).fit(TRAIN, VALID)
    toys.assert_identical(toys.weights("whole"), toys.weights("cut"))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_buffers_resume_and_export():
    def make(run_dir, scale=1):
        model, eye, constant = toys.noisy_net(), scale * torch.eye(3), torch.ones(3).expand(2, 3)
        for number, buffer in enumerate([eye.to_sparse(), eye.to_sparse_csr(), eye.cdouble(), constant]):
            model.register_buffer(f"odd{number}", buffer)
        return toys.trainer(run_dir, model)

    make("whole").fit(TRAIN, VALID)
    toys.paused_at(make("cut"), 7).fit(TRAIN, VALID)
    make("cut", scale=2).fit(TRAIN, VALID)  # so the values must come from the checkpoint
    toys.assert_same_run("whole", "cut")
    assert make(None).fit(TRAIN, init_from="cut").status == "finished"
