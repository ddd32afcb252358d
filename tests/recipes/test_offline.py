"""No recipe fetches code from the Hub unless the user asks for it."""

import json
from pathlib import Path

import pytest
import talkers
import tiny_recipes
import transformers
from processes import forked

from samerun.modeling import hub


def as_a_user(work, monkeypatch, setting=None):
    """In a process without the tests' own setting, where a download of a kernel only prints its name."""
    monkeypatch.delenv("USE_HUB_KERNELS") if setting is None else monkeypatch.setenv("USE_HUB_KERNELS", setting)

    def child():
        transformers.integrations.hub_kernels.get_kernel_hub = lambda name, **_: print("downloading", name)
        hub._keep_hub_kernels_out.cache_clear()
        work()

    return forked(child)


@pytest.mark.parametrize("name", ["dialogue", "lm", "classify texts", "classify with a ResNet", "diffusion with LoRA"])
def test_no_model_of_a_recipe_is_set_to_use_hub_kernels(name, monkeypatch):
    recipe, *words = tiny_recipes.WORDS[name]()

    def work():
        model = talkers.experiment(*words, recipe=recipe).parts["model"].train()
        print({each.use_kernels for each in model.modules() if isinstance(each, transformers.PreTrainedModel)})

    outcome = as_a_user(work, monkeypatch)
    assert outcome.out == "{False}\n", outcome.err


def test_the_user_can_ask_for_them(monkeypatch):
    words = talkers.saved(), talkers.echoes()
    outcome = as_a_user(lambda: print(talkers.experiment(*words).parts["model"].use_kernels), monkeypatch, "YES")
    assert outcome.out == "True\n", outcome.err


@pytest.mark.parametrize("setting", [None, "YES"])
def test_a_kernel_that_a_models_config_names_is_downloaded_only_if_asked_for(setting, monkeypatch):
    words, config = (talkers.saved(), talkers.echoes()), Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "kernels-community/any"}))
    outcome = as_a_user(lambda: talkers.experiment(*words), monkeypatch, setting)
    assert ("downloading" in outcome.out, "USE_HUB_KERNELS=YES" in outcome.err) == (bool(setting), not setting), (
        outcome.err
    )
