"""What the recipes say of a repository that the Hub denies access to, through the real Hugging Face libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pictures
import pytest
import talkers
import tiny_recipes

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

        def run(commands):
            words = [sys.executable, "-c", COMMANDS, json.dumps(commands)]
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
