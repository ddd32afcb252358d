"""RollBackOnSpike, beside a plain loop that leaves the same batches out."""

import pytest
import ranks
import torch
import torch.nn.functional as F
import toys
from processes import KILLED, forked, kill_self, succeed
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.utils.data import DataLoader

import samerun as sr
from samerun.checkpoint.store import Store

STEPS, POISONED = 60, 27


def data(poison=1e3, at=(POISONED,)):
    """In order, so that step k has the rows from 6(k - 1) on."""
    x = toys.points(6 * STEPS, dtype=torch.float64)[0]
    y = x[:, :3].sin()
    for step in at:
        y[6 * step - 2] = poison
    return DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=6)


def make(run_dir, guard=True, model=None, **options):
    model = model or toys.plain_net(torch.float64)
    handlers = [sr.handlers.RollBackOnSpike(every=10, window=10, tries=3)] * guard + [sr.handlers.Ema(0.5)]
    usual = {"steps": STEPS, "batch_size": 6, "loss_fn": nn.MSELoss(), "handlers": handlers, "evaluate_every": 7}
    usual["checkpoints"] = sr.Checkpoints(every=4, keep=1, best="loss")
    return toys.trainer(run_dir, model, torch.optim.SGD(model.parameters(), 0.05, 0.9), **usual | options)


VALID = data(at=()).dataset[:20]


def plain_loop(left_out):
    model = toys.plain_net(torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for step, (x, y) in enumerate(data(at=()), 1):
        if step not in left_out:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


def skipped(run):
    return {line["step"]: line["rollback/samples"] for line in toys.history(run) if "rollback/samples" in line}


def test_it_rescues_a_run_from_a_poisoned_batch_as_if_that_had_never_been():
    ruined, rescued = make("ruined", guard=False), make("rescued")
    starts = []
    rescued.add_event_handler(sr.Events.STARTED, lambda: starts.append(1))
    losses = [each.fit(data(), VALID).metrics["loss"] for each in (ruined, rescued)]
    assert losses[0] > 10 * losses[1]
    toys.assert_identical(rescued.model.state_dict(), plain_loop({26, 27}))
    assert skipped("rescued") == {26: "150, 151, 152, 153, 154, 155", 27: "156, 157, 158, 159, 160, 161"}
    assert [line["step"] for line in toys.history("rescued") if "lr" in line] == list(range(1, STEPS + 1))
    assert [step for step, _ in toys.scalars("rescued", "lr")] == list(range(1, STEPS + 1))
    assert len(starts) == len(toys.record("rescued")["starts"]) == 1


@pytest.mark.parametrize(("poison", "at", "left_out"), [(torch.nan, [2], {1, 2}), (1e3, [21, 48], {20, 21, 47, 48})])
def test_a_nan_is_a_spike_too_and_the_checkpoint_is_from_before_the_blamed_batches(poison, at, left_out):
    subject = make("run")
    subject.fit(data(poison, at), VALID)
    assert skipped("run").keys() == left_out
    toys.assert_identical(subject.model.state_dict(), plain_loop(left_out))


def test_a_clean_run_is_left_alone_and_one_that_keeps_spiking_gives_up():
    subject = make("clean")
    subject.fit(data(at=()), VALID)
    toys.assert_identical(subject.model.state_dict(), plain_loop(()))
    with pytest.raises(
        sr.SpikeError, match="at step 30, although the run has gone back from spikes at steps 27, 28, 29"
    ):
        make("run").fit(data(at=range(27, 40)), VALID)
    assert (toys.record("run")["status"], toys.history("run")[-1]["step"]) == ("failed", 30)
    with pytest.raises(sr.ConfigError, match="needs a run_dir"):
        make(None).fit(data(), VALID)


def test_spikes_that_are_apart_each_cost_two_updates_however_many_come_between_two_checkpoints():
    subject = make("run", handlers=[sr.handlers.RollBackOnSpike(window=10, tries=1)])
    subject.fit(data(torch.nan, [14, 27, 40, 53]), VALID)
    toys.assert_identical(subject.model.state_dict(), plain_loop({13, 14, 26, 27, 39, 40, 52, 53}))


@pytest.mark.parametrize(
    ("losses", "last_size", "left_out"),
    [
        ({50: 1.0}, 4, []),  # a hard batch
        ({50: 1.0, 51: 1.0}, 4, []),
        ({50: 1.0, 51: 1.0, 52: 1.0}, 4, [49, 50, 51, 52]),
        ({50: 9.0}, 4, [49, 50]),
        ({60: 9.0}, 4, [59, 60]),
        ({60: 9.0}, 1, []),  # one hard sample, alone in the last batch
    ],
)
def test_a_high_loss_is_a_spike_if_it_lasts_or_is_far_worse_than_at_the_start(losses, last_size, left_out):
    def step(model, batch):
        return batch.mean() + 0 * model[0].weight.sum()

    curve = torch.tensor([losses.get(at, 2.0 if at <= 10 else 0.1 + at % 2 / 100) for at in range(1, 61)])
    subject = toys.trainer(
        "run", step_fn=step, steps=60, batch_size=4, handlers=[sr.handlers.RollBackOnSpike(window=10)]
    )
    subject.fit(DataLoader(curve.repeat_interleave(4)[: 236 + last_size]))
    assert list(skipped("run")) == left_out


def test_a_healthy_run_on_real_data_with_small_batches_is_left_alone():
    load_breast_cancer(as_frame=True).frame.to_csv("cancer.csv", index=False)
    words = ["data.train=cancer.csv", "data.target=target", "train.batch_size=16", "train.epochs=30"]
    succeed("train", "classify", *words, "handlers.roll_back_on_spike=true", "run_dir=run")
    assert not skipped("run")


def test_the_clock_and_kills_around_the_rollback_change_nothing(monkeypatch):
    poisoned = data(at=(27, 29))
    make("whole").fit(poisoned, VALID)
    make("timed", checkpoints=sr.Checkpoints(every="0.001 seconds", keep=1, best="loss")).fit(poisoned, VALID)
    toys.assert_same_run("timed", "whole")
    toys.fit_until_killed(lambda: make("cut"), 25, poisoned, VALID)
    with monkeypatch.context() as patch:  # once the later checkpoints are gone, and before any knows of the spike
        rewind = Store.rewind_to
        patch.setattr(Store, "rewind_to", lambda *each: (rewind(*each), kill_self()))
        assert forked(lambda: make("cut").fit(poisoned, VALID)).code == KILLED
    for step in (28, 33):
        toys.fit_until_killed(lambda: make("cut"), step, poisoned, VALID)
    make("cut").fit(poisoned, VALID)
    toys.assert_same_run("cut", "whole")


@pytest.mark.parametrize("layout", ["ddp2", "fsdp2"])
def test_on_ranks_it_skips_the_same_batches_and_resumes_to_the_same_bits(layout):
    def work():
        for run, pauses in (("whole", []), ("paused", [23, 30])):
            for pause in [*pauses, 99]:
                toys.paused_at(make(run, runtime=ranks.runtime(layout)), pause).fit(data(), VALID)

    ranks.on_ranks(ranks.LAYOUTS[layout][0], work)
    toys.assert_same_run("paused", "whole")
    make("one").fit(data(), VALID)
    assert skipped("whole") == skipped("one") != {}
    torch.testing.assert_close(toys.weights("whole"), toys.weights("one"), rtol=0, atol=1e-10)
