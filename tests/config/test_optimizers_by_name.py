"""The optimizers and schedules that a config can name, against torch's and transformers' own."""

import copy
import json
from pathlib import Path

import pytest
import talkers
import torch
import toys
import transformers
from processes import succeed
from torch import nn

import samerun as sr
from samerun.config.loading import load_config
from samerun.config.optimizer import CLASSES
from samerun.experiments import optimizers
from samerun.experiments.experiment import checked_settings


def made(model, *words, recipe="classify"):
    return optimizers.of_recipe(load_config(recipe, words)[1], {"model": model})


def names_in(model, parameters):
    return {name for name, each in model.named_parameters() if each in set(parameters)}


def undecayed(model, *words):
    groups = made(model, *words).param_groups
    return names_in(model, [each for group in groups if not group["weight_decay"] for each in group["params"]])


def step_twice(model, *each):
    for _ in range(2):
        model(torch.ones(3, 4)).square().sum().backward()
        for optimizer in each:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"lbfgs", "sparseadam", "muon"}))
def test_each_class_of_torch_steps_as_one_made_by_hand(name):
    ours = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    theirs, kind = copy.deepcopy(ours), CLASSES[name]
    words = [f"optimizer.name={kind.__name__}", "train.lr=0.1", "optimizer.maximize=true", "optimizer.no_decay=false"]
    step_twice(ours, made(ours, *words))
    step_twice(
        theirs, kind(theirs.parameters(), 0.1, maximize=True, **{} if name == "rprop" else {"weight_decay": 0.01})
    )
    toys.assert_identical(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "T5"])
def test_the_parameters_without_weight_decay_are_those_of_the_hugging_face_trainer(kind):
    model = talkers.pair(kind) if kind == "T5" else talkers.model(kind)
    expected = dict(model.named_parameters()).keys() - transformers.Trainer.get_decay_parameter_names(None, model)
    assert undecayed(model) == expected != set()


def test_no_decay_finds_norms_by_class_and_takes_other_names():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.GroupNorm(1, 2), nn.Linear(2, 2, bias=False))
    assert undecayed(model) == {"0.bias", "1.weight", "1.bias"}
    assert undecayed(model, "optimizer.no_decay=[]") == set()
    assert undecayed(model, "optimizer.no_decay=bias,2.weight") == {"0.bias", "1.bias", "2.weight"}
    with pytest.raises(sr.ConfigError, match="'embed', which is in the name of no parameter"):
        made(model, "optimizer.no_decay=embed")


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(caplog):
    model = talkers.model()
    both = made(model, "optimizer.name=muon", "optimizer.ns_steps=3", "optimizer.betas=[0.8,0.9]", recipe="lm")
    assert names_in(model, both["muon"].param_groups[0]["params"]) == {
        name for name, _ in model.named_parameters() if "_proj" in name
    }
    assert sum(len(group["params"]) for each in both.values() for group in each.param_groups) == 21
    assert (both["muon"].defaults["ns_steps"], both["adamw"].defaults["betas"]) == (3, (0.8, 0.9))
    assert type(made(nn.Linear(2, 2), "optimizer.name=muon")) is torch.optim.AdamW
    assert "has no hidden matrix" in caplog.text


def test_muon_with_wsd_learns_and_resumes_to_the_same_bits():
    words = ["train", "classify", "optimizer.name=muon", "train.schedule=wsd", "train.steps=30", "checkpoints.every=10"]
    succeed(*words, "run_dir=whole")
    succeed(*words, "run_dir=again", "--resume-from", toys.checkpoint("whole", 20))
    toys.assert_identical(toys.weights("whole"), toys.weights("again"))
    assert toys.curve("whole", "valid/accuracy")[-1] > 0.8
    assert toys.curve("whole", "lr/muon")[23:] == pytest.approx([0.003, *(0.0005 * n for n in range(6, 0, -1))])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("optimizer.name=adamww", "Did you mean 'adamw'"),
        ("optimizer.wieght_decay=0", "no key optimizer.wieght_decay.*Did you mean 'weight_decay'"),
        ("optimizer.lr=0.1", "Did you mean train.lr"),
        ("optimizer.amsgrad=maybe", "optimizer.amsgrad is true or false"),
        ("optimizer.name=sgd optimizer.nesterov=true", "refuses .*nesterov=True: Nesterov momentum requires"),
        ("optimizer.name=muon optimizer.ns_steps=many", "refuses .*ns_steps=many"),
        ("optimizer.name=rprop optimizer.weight_decay=0.1", "not an option of rprop"),
        ("optimizer.name=lbfgs", "Use an sr.Engine"),
        ("train.cooldown=10%", 'schedule "wsd"'),
    ],
)
def test_a_mistake_is_found_without_a_model(words, reason):
    with pytest.raises(sr.ConfigError, match=reason):
        checked_settings(load_config("classify", words.split())[1])


def test_sparse_adam_is_for_sparse_embeddings():
    assert type(made(nn.Embedding(3, 2, sparse=True), "optimizer.name=sparseadam")) is torch.optim.SparseAdam
    with pytest.raises(sr.ConfigError, match="unlike weight, bias"):
        made(nn.Linear(2, 2), "optimizer.name=sparseadam")


@pytest.mark.parametrize(("warmup", "cooldown", "final"), [(0, 10, 0.0), (5, 20, 0.1), (10, 40, 0.0)])
def test_wsd_decays_as_that_of_transformers(warmup, cooldown, final):
    ours = sr.Schedule("wsd", warmup=warmup, cooldown=cooldown, final=final).factors(warmup, None, 50)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_wsd_schedule(
        optimizer, warmup, cooldown, num_training_steps=50, decay_type="linear", min_lr_ratio=final
    ).lr_lambdas
    assert [ours(done + 1) for done in range(warmup, 50)] == pytest.approx(list(map(theirs, range(warmup, 50))))


@pytest.mark.parametrize("source", ["folder", "mirror", "checkpoint"])
def test_a_run_that_began_with_decay_on_everything_keeps_it(source):
    words = ["train", "classify", "train.schedule=constant", "train.warmup=0", "checkpoints.mirror=copy"]
    succeed(*words, "train.steps=2", "run_dir=run", "optimizer.no_decay=false")
    more = {"folder": ["run_dir=run"], "mirror": ["run_dir=new"]}.get(source)
    more = more or ["run_dir=new", "checkpoints.mirror=null", "--resume-from", toys.checkpoint("run", 2)]
    assert "Resuming from step 2" in succeed(*words, "train.steps=3", *more).err
    record = json.loads(Path(more[0].removeprefix("run_dir="), "run.json").read_text())
    assert record["settings"]["optimizer.weight_decay"] == "0.01"
