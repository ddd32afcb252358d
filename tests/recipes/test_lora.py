"""Adapters: what trains, what is saved, and what loads in plain transformers and peft."""

import shutil
import warnings
from pathlib import Path

import peft
import pictures
import pytest
import talkers
import tiny_recipes
import torch
import toys
import transformers
from processes import refuse, succeed
from safetensors.torch import load_file

import samerun as sr
from samerun.checkpoint.format import Checkpoint
from samerun.experiments.trained import TrainedRun
from samerun.modeling import loss
from samerun.tracking.folder import RunFolder

TOKENS = torch.tensor([[0, 40, 50, 300, 7, 1]])
TRAIN = ["train", "dialogue", "model.lora.rank=4", "model.lora.alpha=12", "train.lr=0.01", "train.epochs=2"]


def logits(model):
    return model.eval()(TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})).logits


def adapter(run):
    return load_file(f"{run}/model/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("kind", "has_template"), [("GPT2", False), ("Llama", False), ("Flan-T5", False), ("GPT2", True), ("T5", True)]
)
def test_only_what_trains_is_saved_and_every_export_gives_the_trained_models_logits(kind, has_template, monkeypatch):
    monkeypatch.setitem(loss.TARGETS_AT_ONCE, "cpu", 16)
    if kind == "Llama":  # whose output layer has rows of its own for the added tokens
        monkeypatch.setattr(loss, "from_hidden_states", loss.fused)  # as on a GPU
    template = talkers.TEMPLATE if has_template else None
    succeed(*TRAIN, talkers.saved(kind, template=template), talkers.echoes(), "data.candidates=2", "run_dir=run")
    saved = Checkpoint.open(max(Path("run/checkpoints").glob("step-*"))).section("model")
    rows = [each for name, each in saved.items() if "trainable_tokens" in name]
    assert all("lora_" in name or "trainable_tokens_delta" in name or "choice_head" in name for name in saved)
    assert [list(each.shape) for each in rows] == [[4, 32]] * (0 if template else 1 + (kind != "GPT2"))
    assert template or not all(each[0].equal(each[1]) for each in rows)  # they started alike

    auto = transformers.AutoModelForSeq2SeqLM if "T5" in kind else transformers.AutoModelForCausalLM
    trained = logits(TrainedRun(RunFolder("run"), [], "final", None).trainer.model)
    assert not torch.allclose(trained[..., :300], logits(auto.from_pretrained("base"))[..., :300], atol=0.01)
    torch.testing.assert_close(logits(auto.from_pretrained("run/model")), trained, rtol=0, atol=2e-5)
    if template:
        continued = talkers.experiment("model.name=run/model", "data.train=chats.jsonl").parts["model"]
        torch.testing.assert_close(logits(continued), trained, rtol=0, atol=2e-5)
        assert not Path("run/model/model.safetensors").exists()
        wrapped = peft.PeftModel.from_pretrained(auto.from_pretrained("base"), "run/model")
        torch.testing.assert_close(logits(wrapped.merge_and_unload()), trained, rtol=0, atol=2e-5)
    assert succeed("evaluate", "run", "--json").json()["loss"] == pytest.approx(min(toys.curve("run", "valid/loss")))

    succeed("export", "run", "--out", "out", "--weights", "final")
    assert "is in use" in refuse("export", "run", "--out", "out")
    shutil.rmtree("base")
    assert not list(Path("out").glob("adapter*"))
    torch.testing.assert_close(logits(auto.from_pretrained("out")), trained, rtol=0, atol=2e-5)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template


@pytest.mark.long
def test_a_killed_run_ends_bit_identical_and_every_layout_agrees_to_rounding(monkeypatch):
    words = [*TRAIN, talkers.saved(), talkers.echoes(), "checkpoints.every=2", "runtime.micro_batch_size=3"]
    words += ["optimizer.name=sgd", "train.lr=0.3"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 5)
    for at, layout in enumerate(["shard=false", "shard=true", "tensor_parallel=2"]):
        succeed(*words, f"run_dir={at}", f"runtime.{layout}", "runtime.recompute=true", "--procs", 2)
        torch.testing.assert_close(toys.weights(str(at)), toys.weights("whole"), rtol=0, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("procs", [1, 2])
def test_the_base_may_be_in_half_precision_while_the_adapters_are_not(procs):
    words = [talkers.saved(), talkers.echoes(), "model.dtype=bfloat16", "data.candidates=2", "runtime.shard=true"]
    succeed(*TRAIN, *words, "run_dir=run", "train.evaluate_first=true", "--procs", procs)
    assert {each.dtype for each in adapter("run").values()} == {torch.float32}
    assert toys.weights("run")["model.norm.weight"].dtype == torch.bfloat16
    first, *_, last = toys.curve("run", "valid/perplexity")
    assert last < first
    assert talkers.chat("run", "hi", "--max-tokens", "3")


def test_other_pretrained_weights_are_noticed_and_a_moved_base_is_not_a_change():
    words = [*TRAIN, talkers.saved(), talkers.echoes(), "run_dir=run"]
    succeed(*words)
    shutil.copytree("base", "moved")
    talkers.saved(initializer_range=0.1)
    assert "other pretrained weights" in refuse("evaluate", "run")
    assert "frozen_weights" in refuse(*words, "train.epochs=3")
    succeed(*words, "train.epochs=3", "model.name=moved")
    succeed("evaluate", "run")


@pytest.mark.parametrize("spare_rows", [0, 20])
def test_an_output_layer_that_only_says_it_is_tied_stays_as_it_was(spare_rows):
    words = talkers.saved("Flan-T5", vocab_size=len(talkers.tokenizer()) + spare_rows), talkers.echoes()
    stock = logits(transformers.AutoModelForSeq2SeqLM.from_pretrained("base"))[..., : len(talkers.tokenizer())]
    for rank in ("null", "2"):
        ours = logits(talkers.experiment(*words, f"model.lora.rank={rank}").parts["model"])
        torch.testing.assert_close(ours[..., : stock.shape[-1]], stock)
        torch.testing.assert_close(ours[..., stock.shape[-1]], stock.mean(-1))


def trained_names(model):
    return {name.removeprefix("base_model.model.") for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "T5"])
def test_all_linear_and_dropout_give_the_adapters_and_the_noise_of_stock_peft(kind):
    words = [talkers.saved(kind, template=talkers.TEMPLATE), talkers.echoes(), "model.lora.rank=2"]
    experiment = talkers.experiment(*words, "model.lora.targets=all-linear", "model.lora.dropout=0.3", "train.steps=3")
    trainer, *data = experiment.assembled(RunFolder("run"))
    trainer.fit(*data)
    ours = trainer.model
    auto = transformers.AutoModelForSeq2SeqLM if kind == "T5" else transformers.AutoModelForCausalLM
    with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed layers
        wrapped = peft.get_peft_model(auto.from_pretrained("base"), peft.LoraConfig(target_modules="all-linear"))
    assert trained_names(ours) == trained_names(wrapped)
    assert {each.training for name, each in ours.named_modules() if name.endswith("lora_dropout.default")} == {True}

    stock = peft.PeftModel.from_pretrained(auto.from_pretrained("base"), "run/model", is_trainable=True).train()
    outputs = []
    for model, seed in ((ours, 0), (stock, 0), (stock, 1)):
        torch.manual_seed(seed)
        outputs.append(model(input_ids=TOKENS, **({"decoder_input_ids": TOKENS} if kind == "T5" else {})).logits)
    torch.testing.assert_close(outputs[0], outputs[1], rtol=0, atol=2e-6)
    assert not torch.allclose(outputs[1], outputs[2], rtol=0, atol=2e-5)


def test_adapters_on_a_mixtures_experts_are_merged_as_peft_merges_them():
    words = [talkers.saved("Mixtral", template=talkers.TEMPLATE), talkers.echoes(), "train.steps=3"]
    succeed(*TRAIN, *words, "run_dir=run")
    assert any("experts" in name for name in adapter("run"))
    succeed("export", "run", "--out", "out", "--weights", "final")
    load = transformers.AutoModelForCausalLM.from_pretrained
    merged = peft.PeftModel.from_pretrained(load("base"), "run/model").merge_and_unload()
    torch.testing.assert_close(load("out").state_dict(), merged.state_dict())


def with_dropout():
    words = ["train", "lm", talkers.saved(), tiny_recipes.documents(20), "data.max_length=16", "train.steps=4"]
    words += ["model.lora.rank=4", "model.lora.dropout=0.3", "optimizer.name=sgd", "train.lr=0.3"]
    return [*words, "checkpoints.every=2", "runtime.micro_batch_size=3", "train.evaluate_every=never"]


def test_with_dropout_a_killed_run_ends_bit_identical_and_may_not_go_on_without_it(monkeypatch):
    toys.assert_a_kill_changes_nothing(words := with_dropout(), monkeypatch, 3)
    assert "model.lora" in refuse(*words, "run_dir=whole", "model.lora.dropout=0")


@pytest.mark.long
def test_with_dropout_two_processes_agree_with_one_at_the_same_micro_batch_size():
    succeed(*(words := with_dropout()), "run_dir=one")
    for shard in ("false", "true"):
        succeed(*words, f"run_dir={shard}", f"runtime.shard={shard}", "runtime.recompute=true", "--procs", 2)
        torch.testing.assert_close(toys.weights(shard), toys.weights("one"), rtol=0, atol=1e-6)


def saved_vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **tiny_recipes.TINY)
    transformers.ViTModel(config).save_pretrained("base")
    return "model.name=base"


def saved_roberta():
    """Its head has a layer of the same name as layers of its backbone."""
    config = transformers.RobertaConfig(vocab_size=330, **tiny_recipes.TINY)
    transformers.RobertaForMaskedLM(config).save_pretrained("base")
    talkers.tokenizer().save_pretrained("base")
    return "model.name=base"


def texts():
    rows = [f"say {colour} {thing},{colour}\n" for colour in pictures.COLOURS for thing in talkers.THINGS]
    Path("texts.csv").write_text("text,colour\n" + "".join(rows))
    return ["data.train=texts.csv", "data.text=text", "data.target=colour"]


CLASSIFIERS = {  # the keys, and what trains beside the adapters
    "BERT": (lambda: [*texts(), talkers.saved_bert("base")], {"bert.pooler.dense", "classifier"}),
    "RoBERTa": (
        lambda: [*texts(), saved_roberta(), "model.lora.targets=[query,dense]"],
        {"classifier.dense", "classifier.out_proj"},
    ),
    "GPT-2": (lambda: [*texts(), talkers.saved("GPT2")], {"score"}),
    "ViT": (lambda: [pictures.class_folders(each=4), saved_vit(), "model.lora.targets=all-linear"], {"classifier"}),
    "ResNet": (lambda: tiny_recipes.WORDS["classify with a ResNet"]()[1:], {"classifier.1"}),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_trains_adapters_and_its_head_and_every_export_gives_its_logits(kind):
    make, head = CLASSIFIERS[kind]
    words = [*make(), "model.lora.rank=2", "model.lora.dropout=0.1", "train.lr=0.02", "train.steps=4"]
    words += ["data.valid_fraction=0.25"]
    succeed("train", "classify", *words, "run_dir=run")
    saved = Checkpoint.open(max(Path("run/checkpoints").glob("step-*"))).section("model")
    assert {name.rpartition(".")[0] for name in saved if "lora_" not in name} == head
    assert all(each.any() for each in saved.values())  # lora_B starts at 0
    run = TrainedRun(RunFolder("run"), [], "final", None)
    assert run.evaluate()["loss"] == pytest.approx(toys.curve("run", "valid/loss")[-1], rel=1e-6)

    is_text = kind not in ("ViT", "ResNet")
    inputs = {"input_ids": torch.tensor([[2, 5, 7, 13, 3]])} if is_text else {"pixel_values": torch.randn(2, 3, 16, 16)}
    auto = transformers.AutoModelForSequenceClassification if is_text else transformers.AutoModelForImageClassification
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    base = auto.from_pretrained("base", **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        stock = [peft.PeftModel.from_pretrained(base, "run/model"), auto.from_pretrained("run/model", **options)]
    succeed("export", "run", "--out", "out", "--weights", "final")
    shutil.rmtree("base")
    stock.append(auto.from_pretrained("out"))
    assert sorted(stock[-1].config.label2id) == sorted(pictures.COLOURS)
    for model in stock:
        torch.testing.assert_close(model.eval()(**inputs).logits, run.trainer.model.eval()(**inputs).logits)


@pytest.mark.long
def test_a_classifier_with_adapters_is_the_same_run_however_it_is_run(monkeypatch):
    words = ["classify", *tiny_recipes.WORDS["classify with a ResNet"]()[1:], "model.lora.rank=2", "data.augment=false"]
    pictures.assert_same_however_it_is_run(words, monkeypatch, ["shard=true"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.lora.targets=[all-linear,query]"], "all-linear beside other names"),
        (["model.lora.targets=classifier"], "a part of the head"),
        (["model.lora.targets=qeury"], "no such layer"),
        (["model.lora.rank=null", "model.lora.dropout=0.1"], "off without a rank"),
        (["model.name=mlp"], "for a pretrained model"),
    ],
)
def test_adapters_that_cannot_be_added_are_refused(words, cause):
    with pytest.raises(sr.ConfigError, match=cause):
        talkers.experiment(*texts(), talkers.saved_bert(), "model.lora.rank=2", *words, recipe="classify")
