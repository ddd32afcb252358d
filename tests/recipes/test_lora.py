"""Adapters: what trains, what is saved, and what loads in plain transformers and peft."""

import shutil
from pathlib import Path

import peft
import pytest
import talkers
import torch
import toys
import transformers
from processes import refuse, succeed
from safetensors.torch import load_file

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
        assert "holds only adapters" in refuse("train", "dialogue", "model.name=run/model", "data.train=chats.jsonl")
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


def test_a_killed_run_ends_bit_identical_and_every_layout_agrees_to_rounding(monkeypatch):
    words = [*TRAIN, talkers.saved(), talkers.echoes(), "checkpoints.every=2", "runtime.micro_batch_size=3"]
    words += ["optimizer.name=sgd", "train.lr=0.3"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 5)
    for at, layout in enumerate(["shard=false", "shard=true", "tensor_parallel=2"]):
        succeed(*words, f"run_dir={at}", f"runtime.{layout}", "runtime.recompute=true", "--procs", 2)
        torch.testing.assert_close(toys.weights(str(at)), toys.weights("whole"), rtol=0, atol=1e-6)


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
