"""A model that a recipe would train on the wrong objective, or from random weights, is refused."""

import re

import pytest
import talkers
import tiny_recipes
import torch
import transformers
from safetensors.torch import load_file, save_file

import samerun as sr


def built(recipe, *words):
    data = {"lm": [tiny_recipes.documents(5)], "dialogue": [talkers.echoes()]}
    return talkers.experiment(*data.get(recipe, []), *words, recipe=recipe)


def drop_weights(folder, pattern):
    weights = load_file(f"{folder}/model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if not re.search(pattern, name)}
    assert len(kept) < len(weights)
    save_file(kept, f"{folder}/model.safetensors", {"format": "pt"})


def saved_xlnet():
    config = transformers.XLNetConfig(vocab_size=330, d_model=16, n_layer=1, n_head=2, d_inner=16)
    transformers.XLNetLMHeadModel(config).save_pretrained("base")
    talkers.tokenizer().save_pretrained("base")
    return "model.name=base"


BIDIRECTIONAL = {
    "Llama": lambda: talkers.saved(is_causal=False),
    "Gemma": lambda: talkers.saved("Gemma3Text", use_bidirectional_attention=True),
    "XLNet": saved_xlnet,
}


@pytest.mark.parametrize("kind", BIDIRECTIONAL)
@pytest.mark.parametrize(("recipe", "words"), [("lm", ["model.pretrained=false"]), ("lm", []), ("dialogue", [])])
def test_a_model_that_sees_later_tokens_is_refused(kind, recipe, words):
    with pytest.raises(sr.ConfigError, match="a token attends to later ones"):
        built(recipe, BIDIRECTIONAL[kind](), *words)


def test_half_precision_does_not_hide_that():
    with pytest.raises(sr.ConfigError, match="a token attends to later ones"):
        built("lm", talkers.saved(is_causal=False), "model.lora.rank=2", "model.dtype=bfloat16")


def test_new_weights_for_a_masked_language_model_are_refused_unless_its_config_is_made_causal():
    words = [talkers.saved_bert(), "model.pretrained=false", "data.max_length=16"]
    with pytest.raises(sr.ConfigError, match="a token attends to later ones"):
        built("lm", *words)
    assert built("lm", *words, "model.config.is_decoder=true").parts["model"].config.is_decoder


@pytest.mark.parametrize("kind", ["Llama", "T5", "Bart"])
def test_a_causal_model_is_not_refused_for_logits_that_do_not_repeat_to_the_bit(kind):
    def jitter(module, inputs, output):
        return output + 1e-6 * torch.randn_like(output) if isinstance(module, torch.nn.Linear) else None

    name = talkers.saved(kind, template=talkers.TEMPLATE)
    with torch.nn.modules.module.register_module_forward_hook(jitter):
        model = built("dialogue", name).parts["model"]
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("recipe", ["lm", "dialogue"])
def test_a_checkpoint_without_its_output_layer_is_refused(recipe):
    name = talkers.saved()
    transformers.AutoModel.from_pretrained("base").save_pretrained("headless")
    talkers.tokenizer().save_pretrained("headless")
    with pytest.raises(sr.ConfigError, match=r"no weights that fit lm_head\.weight of a LlamaForCausalLM"):
        built(recipe, "model.name=headless")
    config = transformers.AutoConfig.from_pretrained("base", intermediate_size=48)
    config.save_pretrained("base")
    with pytest.raises(sr.ConfigError, match=r"no weights that fit model\.layers\.0\.mlp"):
        built(recipe, name)


@pytest.mark.parametrize(("folder", "layer"), [("bert", "query"), ("base", "c_fc")])
def test_either_half_of_a_joined_model_must_be_complete(folder, layer):
    words = [talkers.saved_bert(), talkers.saved("GPT2").replace("name", "decoder")]
    drop_weights(folder, layer)
    with pytest.raises(sr.ConfigError, match=f"{folder} has no weights that fit .*{layer}"):
        built("dialogue", *words)


def test_a_classifier_may_lack_its_head_and_pooler_but_no_layer_of_its_backbone(caplog):
    _, *words = tiny_recipes.WORDS["classify texts"]()
    built("classify", *words)
    assert "no weights" not in caplog.text
    drop_weights("bert", "embeddings.LayerNorm")
    built("classify", *words)
    assert "has no weights for bert.embeddings.LayerNorm.weight" in caplog.text
    drop_weights("bert", "query")
    with pytest.raises(sr.ConfigError, match=r"no weights that fit bert\.encoder\.layer\.0\.attention\.self\.query"):
        built("classify", *words)


@pytest.mark.parametrize("weight", [0.02, 0.0])
def test_an_auxiliary_loss_that_is_not_applied_is_told(weight, caplog):
    built("lm", talkers.saved("Mixtral", router_aux_loss_coef=0.01, router_z_loss_coef=weight))
    assert caplog.text.count(f"an auxiliary loss (router_z_loss_coef={weight})") == (weight > 0)
    assert "router_aux_loss_coef" not in caplog.text
