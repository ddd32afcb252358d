"""A changed setting on resume is refused, or applied and reported. It is never ignored."""

from pathlib import Path

import pytest
import torch
import toys
from safetensors.torch import save_file
from torch import nn

import samerun as sr

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


@pytest.fixture(autouse=True)
def _paused_run(_in_scratch_folder):
    toys.paused_at(toys.trainer("run"), 7).fit(TRAIN, VALID)


def wider():
    model = toys.noisy_net()
    model[4] = nn.Linear(8, 5)
    return {"model": model}


def with_sgd():
    model = toys.noisy_net()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01)}


def partly_frozen():
    model = toys.noisy_net()
    model[0].requires_grad_(False)
    return {"model": model}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("seed", lambda: {"seed": 1}, "seed: was 0, is now 1"),
        ("batch_size", lambda: {"batch_size": 4}, "batch_size: was 8, is now 4"),
        ("data_length", lambda: {"train": toys.Noisy(48)}, "data_length: was 40, is now 48"),
        ("data_length", lambda: {"train": toys.Noisy(8)}, "data_length: was 40, is now 8"),
        ("lr", lambda: {"lr": 0.5}, "lr: was 0.01, is now 0.5"),
        ("optimizer", with_sgd, "was AdamW, is now SGD"),
        ("schedule", lambda: {"schedule": sr.Schedule("linear")}, "was constant, is now linear"),
        ("max_grad_norm", lambda: {"max_grad_norm": 1.0}, "was None, is now 1.0"),
        ("evaluate_every", lambda: {"evaluate_every": 2}, "was 1 epoch, is now 2 steps"),
        ("model", wider, "model.4.weight: was [3, 8], is now [5, 8]"),
        ("frozen", partly_frozen, "0.weight"),
    ],
)
def test_a_change_is_refused_until_it_is_accepted(name, change, message, caplog):
    def fit(**how):
        options = change()
        train = options.pop("train", TRAIN)
        return toys.trainer("run", **options).fit(train, VALID, **how)

    before, earlier_lines = toys.contents("run"), toys.history("run")
    with pytest.raises(sr.ResumeError) as raised:
        fit()
    assert message in str(raised.value)
    assert f"accept_changes=[{name!r}]" in str(raised.value)
    assert toys.contents("run") == before
    caplog.clear()
    assert fit(accept_changes=[name]).epoch == 3
    assert message in caplog.text
    assert toys.history("run")[: len(earlier_lines)] == earlier_lines
    assert fit().status == "finished"


def test_an_accepted_rate_is_the_one_that_is_used():
    toys.trainer("run", lr=0.5).fit(TRAIN, VALID, accept_changes=["lr"])
    assert toys.curve("run", "lr") == [0.01] * 7 + [0.5] * 8


def test_accepting_one_change_does_not_accept_another_and_a_typo_is_named():
    with pytest.raises(sr.ResumeError, match="seed"):
        toys.trainer("run", lr=0.5, seed=3).fit(TRAIN, VALID, accept_changes=["lr"])
    with pytest.raises(sr.ConfigError, match="Did you mean 'batch_size'"):
        toys.trainer("run").fit(TRAIN, VALID, accept_changes=["batchsize"])


def test_a_new_batch_size_sees_each_remaining_sample_once():
    seen = []
    toys.paused_at(toys.stepping(seen.append, run_dir="ids", epochs=1), 2).fit(torch.arange(40))
    toys.stepping(seen.append, run_dir="ids", epochs=1, batch_size=5).fit(torch.arange(40), accept_changes=True)
    assert sorted(torch.cat(seen).tolist()) == list(range(40))
    assert toys.record("ids")["total_steps"] == len(seen) == 7


def test_a_changed_runtime_is_allowed_and_logged(caplog):
    toys.trainer("run", micro=4).fit(TRAIN, VALID)
    assert "micro_batch_size: was None, is now 4" in caplog.text
    assert [start["layout"]["micro_batch_size"] for start in toys.record("run")["starts"]] == [None, 4]


def test_the_same_objects_can_be_used_again_after_a_decay():
    model = toys.noisy_net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    toys.trainer("whole", schedule=sr.Schedule("cosine")).fit(TRAIN)
    toys.paused_at(toys.trainer("again", model, optimizer, schedule=sr.Schedule("cosine")), 7).fit(TRAIN)
    toys.trainer("again", model, optimizer, schedule=sr.Schedule("cosine")).fit(TRAIN)
    toys.assert_same_run("whole", "again")


def test_resume_from_branches_another_run_with_its_history():
    toys.trainer("whole").fit(TRAIN, VALID)
    before = toys.contents("run")
    toys.trainer("branch").fit(TRAIN, VALID, resume_from=toys.checkpoint("run", 3))
    toys.assert_same_run("whole", "branch")
    assert toys.contents("run") == before


def test_resume_from_rewinds_once_and_sets_what_came_later_aside():
    def go_on(trainer):
        steps = toys.iterations(trainer)
        trainer.fit(TRAIN, VALID, resume_from=toys.checkpoint("run", 3), accept_changes=["lr"])
        return steps

    assert go_on(toys.paused_at(toys.trainer("run", lr=0.5), 13)) == list(range(4, 14))
    assert 3 not in toys.saved_steps("run")
    assert go_on(toys.trainer("run", lr=0.5)) == [14, 15]
    assert toys.curve("run", "lr") == [0.01] * 3 + [0.5] * 12
    shelved = {path.name for path in Path("run/set-aside").iterdir()}
    assert shelved == {"superseded-step-00000006", "superseded-step-00000007", "superseded-metrics.jsonl"}


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-00000007", "plain.safetensors"])
def test_init_from_loads_weights_only(source):
    trained = toys.paused_at(toys.trainer(), 7)
    trained.fit(TRAIN)
    save_file(trained.model.state_dict(), "plain.safetensors")
    toys.trainer("expected", model=trained.model, lr=0.1, seed=5).fit(TRAIN)
    toys.paused_at(toys.trainer("new", lr=0.1, seed=5), 4).fit(TRAIN, init_from=source)
    toys.trainer("new", lr=0.1, seed=5).fit(TRAIN, init_from=source)
    toys.assert_same_run("expected", "new")


def test_weights_that_do_not_fit_or_could_run_code_are_refused():
    with pytest.raises(sr.CheckpointError, match=r"4.weight is \[3, 8\] there and \[5, 8\] here"):
        toys.trainer(**wider()).fit(TRAIN, init_from="run")
    torch.save(toys.noisy_net().state_dict(), "weights.pt")
    with pytest.raises(sr.CheckpointError, match="pickled"):
        toys.trainer().fit(TRAIN, init_from="weights.pt")
    with pytest.raises(sr.CheckpointError, match="Beside it are step-00000003"):
        toys.trainer().fit(TRAIN, resume_from=toys.checkpoint("run", 4))
