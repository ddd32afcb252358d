"""`model.quantize=4bit`, beside transformers' and peft's own use of bitsandbytes."""

from pathlib import Path

import peft
import post_training
import pytest
import talkers
import torch
import toys
import transformers
from processes import refuse, succeed

import samerun as sr
from samerun.tracking.folder import RunFolder

QLORA = ["model.quantize=4bit", "model.lora.rank=4", "train.lr=0.01"]
TOKENS = torch.arange(3, 30)[None]


def base(kind="Llama", template=talkers.TEMPLATE):
    return talkers.saved(kind, template=template, initializer_range=0.1)


@pytest.mark.parametrize(("kind", "template"), [("Llama", talkers.TEMPLATE), ("GPT2", None)], ids=["Llama", "GPT2"])
def test_the_weights_are_in_four_bits_and_the_export_is_the_trained_model_in_full(kind, template):
    experiment = talkers.experiment(base(kind, template), talkers.echoes(), *QLORA, "train.steps=3")
    model = experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False).model.eval()
    packed = [each for each in model.parameters() if each.dtype == torch.uint8]
    assert len(packed) == (14 if kind == "Llama" else 8)
    trained, load = model(TOKENS).logits, transformers.AutoModelForCausalLM.from_pretrained
    if template:  # otherwise there are added tokens, and the run's folder has the merged model
        options = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        stock = peft.PeftModel.from_pretrained(load("base", quantization_config=options), "run/model").train()
        torch.testing.assert_close(stock(TOKENS).logits, trained)
        assert "samerun export" in refuse("inspect", "dialogue", "model.name=run", talkers.echoes())

    succeed("export", "run", "--out", "out", "--weights", "final")
    assert "quantization" not in Path("out/config.json").read_text()
    torch.testing.assert_close(load("out")(TOKENS).logits, trained, rtol=0, atol=1e-4)
    assert not torch.allclose(load("base")(TOKENS).logits[..., :300], trained[..., :300], atol=0.01)


@pytest.mark.parametrize("name", ["dialogue", "dpo", "reward", "grpo"])
@pytest.mark.long
def test_a_kill_changes_no_bit_and_another_layout_only_the_rounding(name, monkeypatch):
    own = ["dialogue", talkers.echoes()] if name == "dialogue" else post_training.recipe_for(name)
    words = ["train", *own, base(), *QLORA, *post_training.SGD, "train.steps=4"]
    words += ["train.evaluate_every=2", "checkpoints.every=2"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 4)
    succeed(*words, "run_dir=split", "runtime.micro_batch_size=3", "--procs", 2)
    post_training.assert_same_to_rounding("split", "whole")
    succeed("evaluate", "whole", *[word for word in words if word.startswith("method.reward")])


@pytest.mark.parametrize(
    ("words", "told"), [(QLORA[:1], "Add adapters"), ([*QLORA, "runtime.shard=true"], "cannot be split")]
)
def test_what_cannot_work_is_refused(words, told):
    with pytest.raises(sr.ConfigError, match=told):
        talkers.experiment(*words)
