"""Exports: they are tried before training, others can read them, and a user's peft model loads in peft."""

import json
import os
import stat
import tempfile
import warnings
from pathlib import Path

import peft
import pytest
import ranks
import talkers
import tiny_recipes
import torch
import toys
import transformers
from processes import succeed
from torch import nn

import samerun as sr
from samerun.checkpoint import trial_export, weights

TOKENS = torch.randint(2, 300, (16, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def trainer_of(model, run_dir="run", **options):
    return toys.trainer(run_dir, model, loss_fn=None, steps=4, lr=0.03, **options)


def logits(model):
    return model.eval()(input_ids=TOKENS[:2]).logits


def with_a_temperature_but_no_sampling():
    model = talkers.model()
    model.generation_config.temperature = 0.8
    return model


def with_a_tie_that_it_does_not_declare():
    model = talkers.model()
    model.model.layers[1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return model


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(trial_export, "MOST_BYTES", 1000)
    return request.param


@pytest.mark.parametrize(
    ("make", "cause"),
    [(with_a_temperature_but_no_sampling, "temperature"), (with_a_tie_that_it_does_not_declare, "up_proj")],
)
def test_a_model_that_cannot_be_exported_is_refused_before_the_run_has_a_folder(make, cause, size):
    with pytest.raises((ValueError, RuntimeError), match=cause):
        make().save_pretrained("stock")
    with pytest.raises(sr.ConfigError, match=f"(?s)could not be exported.*{cause}"):
        trainer_of(make()).fit(ROWS)
    assert not Path("run").exists()
    assert trainer_of(make(), run_dir=None).fit(ROWS).iteration == 4  # which exports nothing


def test_every_rank_is_refused_whatever_the_layout():
    def work(layout):
        runtime = ranks.runtime(layout, tensor_plan=None)
        with pytest.raises(sr.ConfigError) as refusal:
            trainer_of(with_a_temperature_but_no_sampling(), runtime=runtime).fit(ROWS)
        return "temperature" in str(refusal.value)

    layouts = ["sum2", "fsdp2", "tensor2"]
    assert ranks.on_each_layout(work, layouts) == dict.fromkeys(layouts, (True, True))
    assert not Path("run").exists()


def test_a_format_of_the_users_is_tried_with_true_shapes_or_else_without_weights(size):
    class Broken:
        def write(self, state, folder, *, stands_alone):
            raise RuntimeError(f"write got {list(state['0.weight'].shape)}")

        def write_config(self, folder):
            raise RuntimeError("write_config")

    weights.use_format(model := toys.plain_net(), Broken())
    model.register_buffer("table", torch.zeros(1000))
    with pytest.raises(sr.ConfigError, match=r"write got \[8, 4\]" if size == "small" else "write_config"):
        toys.trainer("run", model).fit(toys.Noisy(8))


class Files(sr.Handler):
    """Notes the size of each export that it is asked to add to."""

    def __init__(self):
        self.seen = {}

    def write_beside_weights(self, folder):
        self.seen[folder] = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("kind", ["Mixtral", "plain", "peft"])
def test_the_trial_of_a_large_model_writes_few_of_its_weights(kind, monkeypatch):
    monkeypatch.setattr(trial_export, "MOST_BYTES", 10_000)
    model, files = talkers.model("Mixtral" if kind == "Mixtral" else "Llama"), Files()
    if kind == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    whole = nn.ModuleDict({"inner": model}) if kind == "plain" else model
    trainer_of(whole, step_fn=lambda _, batch: model(**batch).loss, handlers=[files]).fit(ROWS)
    (scratch, tried), (_, exported) = files.seen.items()
    assert tried < 40_000 < 150_000 < exported
    assert not scratch.exists()


def test_the_trial_leaves_no_trace_on_training_or_in_the_run_folder(monkeypatch):
    class Careless:
        """Draws random numbers, and changes the tensors that it is given."""

        def write(self, state, folder, *, stands_alone):
            if "run" not in folder.parts:
                for tensor in state.values():
                    tensor.detach().add_(torch.randint(1, 9, ()))
            weights.export(nn.Module(), state, folder)

    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir="."))
    weights.use_format(model := toys.noisy_net(), Careless())
    toys.trainer("run", model).fit(toys.Noisy(16))
    assert not list(Path(tempfile.tempdir).iterdir())
    monkeypatch.setattr("samerun.checkpoint.state.require_exportable", lambda *arguments: None)
    toys.trainer("untried").fit(toys.Noisy(16))
    toys.assert_same_run("run", "untried")
    assert {path.name for path in Path("run").iterdir()} == {path.name for path in Path("untried").iterdir()}


def test_a_users_handler_that_fails_in_the_trial_is_told_and_may_still_succeed_after_training(caplog):
    class Card(sr.Handler):
        def write_beside_weights(self, folder):
            (folder / "card.txt").write_text(str(subject.state.metrics["valid/loss"]))

    subject = toys.trainer("run", handlers=[Card()])
    told = []
    subject.add_event_handler(sr.Events.STARTED, lambda: told.append(caplog.text))
    subject.fit(toys.Noisy(8), toys.Noisy(8))
    assert "Card.write_beside_weights was tried before training, and raised KeyError" in told[0]
    assert float(Path("run/model/card.txt").read_text()) == toys.curve("run", "valid/loss")[-1]


@pytest.mark.parametrize("rank", ["null", pytest.param("2", marks=pytest.mark.long)])
def test_a_base_with_a_temperature_but_no_sampling_is_exported_with_its_flags(rank):
    words = [talkers.saved(template=talkers.TEMPLATE), talkers.echoes(), f"model.lora.rank={rank}", "train.steps=1"]
    Path("base/generation_config.json").write_text(json.dumps({"temperature": 0.8, "top_p": 0.7, "num_beams": 1}))
    succeed("train", "dialogue", *words, "run_dir=run")
    succeed("export", "run", "--out", "out")
    for folder in ("run/model", "out"):
        found = transformers.GenerationConfig.from_pretrained(folder)
        assert (found.temperature, found.top_p, found.eos_token_id) == (0.8, 0.7, [1])
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("recipe", "umask"),
    [("dialogue with LoRA", 0o002), pytest.param("diffusion with LoRA", 0o027, marks=pytest.mark.long)],
)
def test_all_that_a_run_and_its_exports_write_follows_the_umask(recipe, umask):
    words = tiny_recipes.WORDS[recipe]()
    for path in Path("base").rglob("*"):  # parts of a pipeline are copied from here
        path.chmod(0o700)
    given, before = set(Path().rglob("*")), os.umask(umask)
    try:
        succeed("train", *words, "train.steps=1", "run_dir=run")
        succeed("export", "run", "--out", "out")
    finally:
        os.umask(before)
    written = set(Path().rglob("*")) - given
    assert {"run", "out"} <= {path.parts[0] for path in written if path.suffix == ".safetensors"}
    modes = {path: stat.S_IMODE(path.stat().st_mode) & 0o777 for path in written}
    assert {
        path: oct(mode) for path, mode in modes.items() if mode != (0o777 if path.is_dir() else 0o666) & ~umask
    } == {}


RECIPE = """
import peft, torch, transformers
import samerun as sr


def build(config):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    lora = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["norm"], task_type="CAUSAL_LM")
    if config.model.how == "get_peft_model":
        model = peft.get_peft_model(model, lora)
    elif config.model.how == "add_adapter":
        model.add_adapter(lora)
    else:
        peft.inject_adapter_in_model(lora, model)
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(config.data.tokens)]
    return sr.Parts(model=model, train=rows, valid=rows[:2])
"""


@pytest.mark.parametrize(
    ("how", "layout"),
    [
        *((how, []) for how in ("get_peft_model", "add_adapter", "inject_adapter_in_model")),
        pytest.param("get_peft_model", ["runtime.shard=true", "--procs", 2], marks=pytest.mark.long),
    ],
)
def test_a_recipes_peft_model_exports_to_peft_and_to_transformers(how, layout):
    talkers.saved()
    Path("mine.py").write_text(RECIPE)
    words = ["mine.py:build", f"model.how={how}", f"data.tokens={TOKENS.tolist()}", "train.steps=4", "train.lr=0.03"]
    assert "lacks" not in succeed("train", *words, "run_dir=run", *layout).err
    succeed("export", "run", "--out", "out", "--recipe", "mine.py:build", "--weights", "final")
    evaluated = succeed("evaluate", "run", "--recipe", "mine.py:build", "--weights", "final", "--json").json()["loss"]
    assert evaluated == pytest.approx(toys.curve("run", "valid/loss")[-1], rel=1e-5)

    def loss(model):
        return model.eval()(input_ids=TOKENS[:2], labels=TOKENS[:2]).loss.item()

    load = transformers.AutoModelForCausalLM.from_pretrained
    assert loss(load("base")) > evaluated + 0.05
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        assert loss(peft.PeftModel.from_pretrained(load("base"), "run/model")) == pytest.approx(evaluated, rel=1e-5)
    assert loss(load("run/model")) == pytest.approx(evaluated, rel=1e-5)
    Path("base").rename("gone")
    assert loss(load("out")) == pytest.approx(evaluated, rel=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj"]),
        peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8, task_type="CAUSAL_LM"),
    ],
    ids=["DoRA", "p-tuning"],
)
def test_an_adapter_has_the_weights_of_its_checkpoint_and_not_those_that_the_model_has_by_then(config):
    def make():
        sr.seed(0)
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)

    talkers.saved()
    trainer_of(model := make()).fit(ROWS)
    Path("out").mkdir()
    weights.export(make(), {name: each.detach() for name, each in model.state_dict().items()}, Path("out"))
    assert not torch.allclose(logits(make()), logits(model), atol=1e-3)
    for folder in ("run/model", "out"):
        talkers.tokenizer().save_pretrained(folder)  # or peft would look for one on the hub
        auto = peft.AutoPeftModelForCausalLM if config.task_type else peft.AutoPeftModel
        torch.testing.assert_close(logits(auto.from_pretrained(folder)), logits(model))


def test_weights_that_train_outside_the_adapter_are_named_and_kept(caplog):
    model = peft.get_peft_model(toys.plain_net(), peft.LoraConfig(r=2, target_modules=["0"]))
    model.base_model.model[2].requires_grad_()
    toys.trainer("run", model).fit(toys.Noisy(8))
    assert "The exported adapter lacks base_model.model.2.weight, base_model.model.2.bias," in caplog.text
    again = peft.PeftModel.from_pretrained(toys.plain_net(), "run/model")
    weights.load_weights(again, Path("run/model"))
    toys.assert_identical(again.state_dict(), model.state_dict())
