"""A model's revision, and what the recipes say when the Hub denies access, through the real Hugging Face libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pictures
import pytest
import talkers
import tiny_recipes
import transformers

import samerun as sr

SUPPORT = Path(__file__).parents[1] / "support"

# huggingface_hub reads HF_ENDPOINT when it is imported, so the commands need a new interpreter. They share one.
COMMANDS = """
import json, sys
from samerun import ConfigError
from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment

for recipe, *words in json.loads(sys.argv[1]):
    try:
        Experiment(*load_config(recipe, words))
    except ConfigError as error:
        print(error)
"""


@pytest.fixture
def errors_of(tmp_path):
    server = [sys.executable, SUPPORT / "hub_server.py"]
    with subprocess.Popen(server, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}

        def run(commands, script=COMMANDS):
            words = [sys.executable, "-c", script, json.dumps(commands)]
            done = subprocess.run(words, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout.replace(endpoint, "HUB").splitlines()

        yield run
        process.kill()


def test_a_gated_or_private_model_is_refused_with_the_way_to_get_access(errors_of):
    causes = {
        "gated": "is gated. Ask for access at HUB/org/gated,",
        "gated-not-granted": "is gated. Ask for access at HUB/org/gated-not-granted,",
        "gated-narrow-token": "denies access (Please enable access to public gated repositories",
        "private": "Check the name",
        "private-to-others": "no such repository, or it is private",
        "expired-token": "denies access (Invalid credentials",
    }
    data = tiny_recipes.documents(5)
    *denied, empty = errors_of([["lm", data, f"model.name=org/{name}"] for name in (*causes, "empty")])
    for cause, message in zip(causes.values(), denied, strict=True):
        assert (cause in message, "access" in message, "`hf auth login`" in message) == (True, True, True), message
    assert ("Cannot load" in empty, "login" in empty) == (True, False)


# Each run is opened again, and exported to out/ in its folder.
REVISIONS = """
import json, sys
from samerun import ConfigError
from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment
from samerun.experiments.export import Export
from samerun.experiments.trained import TrainedRun

for at, (recipe, *words) in enumerate(json.loads(sys.argv[1])):
    try:
        experiment = Experiment(*load_config(recipe, [*words, "train.steps=0", f"run_dir=run{at}"]))
    except ConfigError as error:
        print(error)
        continue
    experiment.fit(experiment.folder(), resume_from=None, accept_changes=False, debug=False)
    Export(experiment.folder().path / "out", None, False).write(TrainedRun(experiment.folder(), [], None, None))
    print("exported")
"""


@pytest.mark.long
def test_all_of_a_model_comes_from_its_revision(errors_of):
    talkers.saved(folder="hub/llama/v2", template=talkers.TEMPLATE, intermediate_size=24)
    talkers.saved_bert("hub/bert/v2")
    vit = transformers.ViTConfig(image_size=16, patch_size=8, **tiny_recipes.TINY)
    transformers.ViTModel(vit).save_pretrained("hub/vit/v2")
    Path("hub/vit/v2/preprocessor_config.json").write_text(json.dumps({"size": 16, "image_mean": [0.25] * 3}))
    for name in ("llama", "bert", "vit"):
        Path("hub", name, "main").mkdir()  # so whatever is asked for there is missing
    chats, texts, reviews = tiny_recipes.chats(5, 10), tiny_recipes.documents(5), tiny_recipes.WORDS["classify texts"]()
    commands = [
        ["dialogue", chats, "model.name=org/llama", "model.lora.rank=2"],
        ["dialogue", chats, "model.name=org/bert", talkers.saved("GPT2").replace("name", "decoder")],
        ["lm", texts, "model.name=org/llama"],
        ["lm", texts, "model.name=org/llama", "model.pretrained=false"],
        [*reviews, "model.name=org/bert", "model.lora.rank=2"],
        ["classify", pictures.class_folders(each=2), "model.name=org/vit"],
    ]
    commands = [[*words, "model.revision=v2", "data.valid_fraction=0"] for words in commands]
    *exported, wrong = errors_of([*commands, [*commands[2], "model.revision=v3"]], REVISIONS)
    assert exported == ["exported"] * 6
    assert "it has no branch, tag or commit v3. Take model.revision from HUB/org/llama." in wrong

    def written(file):
        return json.loads(Path(file).read_text())

    assert [written(f"run{at}/out/config.json")["intermediate_size"] for at in (0, 2, 3)] == [24] * 3
    assert [written(f"run{at}/model/adapter_config.json")["revision"] for at in (0, 4)] == ["v2"] * 2
    assert written("run5/out/preprocessor_config.json")["image_mean"] == [0.25] * 3


def test_a_revision_of_a_local_folder_is_refused():
    with pytest.raises(sr.ConfigError, match=r"model\.revision is for a model on the hub"):
        talkers.experiment(talkers.saved(), talkers.echoes(), "model.revision=v2")


@pytest.mark.long
def test_every_key_that_names_a_repository_says_so(errors_of):
    images, chats, texts = pictures.class_folders(), tiny_recipes.chats(5), tiny_recipes.documents(5)
    reviews, bert = tiny_recipes.WORDS["classify texts"]()[:-1], talkers.saved_bert()
    cases = [
        (["dialogue", chats], "model.name"),
        (["dialogue", chats, bert], "model.decoder"),
        (["lm", texts, "model.pretrained=false"], "model.name"),
        (["lm", texts, bert, "model.pretrained=false"], "model.tokenizer"),
        (reviews, "model.name"),
        (["classify", images], "model.name"),
        (["diffusion", images], "model.name"),
        (["diffusion", images], "model.text_encoder"),
    ]
    commands = [[*words, f"{key}=org/{name}"] for words, key in cases for name in ("gated", "private-to-others")]
    for words, message in zip(commands, errors_of(commands), strict=True):
        assert message.startswith(f"Cannot load {words[-1]}: "), message
        assert ("access" in message, "`hf auth login`" in message) == (True, True), message
