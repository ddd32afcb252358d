"""Hugging Face data sets, from folders and from a server that answers as the Hub does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from samerun import ConfigError, DataError
from samerun.config.loading import load_config, read_saved_config, to_yaml, validate
from samerun.readers.datasets import resolved

SUPPORT = Path(__file__).parents[1] / "support"
MOOD = datasets.ClassLabel(names=["sad", "glad"])


def rows(path, split="train"):
    return pd.read_parquet(resolved(Path(path), split)).to_dict("list")


def saved(folder="sets", **splits):
    datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": splits[name]}) for name in splits}).save_to_disk(
        folder
    )


def test_a_folder_gives_the_split_that_it_names_or_else_the_keys_own():
    saved(train=["a", "b"], validation=["c"], test=["d"])
    asked = [("sets", "train"), ("sets", "validation"), ("sets:test", "train"), ("sets/test", "validation")]
    assert [rows(*each)["text"] for each in asked] == [["a", "b"], ["c"], ["d"], ["d"]]


def test_class_labels_come_out_as_their_names():
    features = datasets.Features({"one": MOOD, "many": datasets.List(MOOD), "count": datasets.Value("int64")})
    columns = {"one": [1, -1, 0] * 400, "many": [[0, 1], [], [1]] * 400, "count": range(1200)}
    datasets.Dataset.from_dict(columns, features).with_format("numpy", ["count"]).save_to_disk("set")
    assert datasets.Dataset.from_parquet(str(resolved(Path("set"), "train")), cache_dir="read").to_dict() == {
        "one": ["glad", None, "sad"] * 400,
        "many": [["sad", "glad"], [], ["glad"]] * 400,
        "count": list(range(1200)),
    }


def test_the_file_follows_the_content_and_not_the_place():
    saved("here", train=["a"]), saved("there", train=["a"])
    first = resolved(Path("here"), "train").read_bytes()
    assert resolved(Path("there"), "train").read_bytes() == first
    saved("here", train=["b"])
    assert rows("here") == {"text": ["b"]}


def test_only_a_data_set_that_is_not_cached_needs_the_library(monkeypatch):
    saved(train=["a"], test=["b"]), rows("sets")
    Path("data").mkdir(), Path("notes:old").write_text("text")
    monkeypatch.setitem(sys.modules, "datasets", None)
    for other in map(Path, ["data", "notes:old", "nowhere/train", "nowhere/train.csv", "data/sets:train", "set:train"]):
        assert resolved(other, "train") == other
    assert rows("sets") == {"text": ["a"]}
    with pytest.raises(ConfigError, match=r'pip install "samerun\[datasets]"'):
        rows("sets:test")


def test_a_version_that_can_run_scripts_is_refused(monkeypatch):
    saved(train=["a"])
    monkeypatch.setattr(datasets, "__version__", "3.6.0")
    with pytest.raises(ConfigError, match="datasets 4 or later"):
        rows("sets")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("sets", "sets has no split 'validation'. The choices are: train, valid, cut."),
        ("sets/train:train", "has no splits. Leave out :train"),
        ("sets:en:train", "has no subsets. Write sets:train"),
        ("sets:cut", "Cannot load the data set sets:cut: "),
    ],
)
def test_a_mistake_is_refused_with_its_fix(path, message):
    saved(train=["a"], valid=["b"], cut=["c"])
    os.truncate(next(Path("sets/cut").glob("*.arrow")), 100)
    with pytest.raises(DataError, match=message):
        rows(path, "validation")


def test_a_config_keeps_a_hub_name_as_it_is_and_finds_a_folder_beside_it():
    saved("project/data/sets", train=["a"])
    Path("project/lm.yaml").write_text("recipe: lm\ndata:\n  valid: data/sets:train\n")
    recipe, config = load_config("project/lm.yaml", ["data.train=[org/tales:train,org/wiki:2023.en:test]"])
    Path("saved.yaml").write_text(to_yaml(config))
    for data in (config.data, validate(read_saved_config(Path("saved.yaml")), recipe.schema).data):
        assert list(map(str, data.train)) == ["org/tales:train", "org/wiki:2023.en:test"]
        assert data.valid == [Path("project/data/sets:train").absolute()]


# huggingface_hub reads HF_ENDPOINT when it is imported, so this needs a new interpreter.
CLIENT = """
import sys, time, datasets, pyarrow.parquet
from pathlib import Path
from samerun import DataError
from samerun.readers.datasets import resolved

# These two would ask other servers.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
time.sleep = lambda seconds: None  # between retries
for name in sys.stdin:
    try:
        print(pyarrow.parquet.read_table(resolved(Path(name.strip()), "validation")).to_pydict(), flush=True)
    except DataError as error:
        print(error, flush=True)
"""


def test_a_data_set_on_the_hub_is_downloaded_once_and_none_of_its_code_is_run(tmp_path):
    subsets = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}.csv"}]} for name in "ab"]
    files = {
        "tales/train.jsonl": '{"text": "once"}\n{"text": "upon"}',
        "tales/test.jsonl": '{"text": "a time"}',
        "two/README.md": f"---\nconfigs: {json.dumps(subsets)}\n---\n",
        "two/a.csv": "text\nfirst",
        "two/b.csv": "text\nsecond",
        "scripted/scripted.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
        "pets/train/cat/1.png": "",
        "pets/train/dog/1.png": "",
    }
    for name, content in files.items():
        (file := Path("hub/org", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content) if content else Image.new("L", (2, 2)).save(file)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, SUPPORT / "dataset_server.py", "hub"], **pipes) as server:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{int(server.stdout.readline())}", "NO_PROXY": "127.0.0.1"}
        variables |= {"HF_HOME": str(tmp_path / "hf")}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=variables, stdin=subprocess.PIPE, **pipes) as client:

            def answer(name):
                print(name, file=client.stdin, flush=True)
                return client.stdout.readline().strip()

            try:
                assert answer("org/tales:train") == "{'text': ['once', 'upon']}"
                assert answer("org/two:b:train") == "{'text': ['second']}"
                pets = answer("org/pets:train")
                assert (pets.count("PNG"), "'label': ['cat', 'dog']" in pets) == (2, True), pets
                assert "has no split 'tests'. Did you mean 'test'?" in answer("org/tales:tests")
                assert "['a', 'b']. Name a subset, as in org/two:SUBSET:SPLIT." in answer("org/two:train")
                assert "['a', 'b']. Name a subset" in answer("org/two:c:train")
                assert "Check the name or, for a private" in answer("org/nothing:train")
                assert "runs no data set's code" in answer("org/scripted:train")
                assert not Path("ran").exists()
            finally:
                server.kill()
            server.wait()
            assert answer("org/tales:train") == "{'text': ['once', 'upon']}"
            assert "the Hugging Face Hub cannot be reached" in answer("org/other:train")
