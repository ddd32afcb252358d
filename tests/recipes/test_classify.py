"""The `classify` recipe from table to predictions."""

import csv
import json
from pathlib import Path
from statistics import mean

import datasets
import pandas as pd
import pytest
import talkers
import torch
import toys
from processes import command, refuse, succeed

import samerun.cli.train
import samerun.recipes.classify.recipe  # noqa: F401
from samerun.recipes.classify import data, large_tables

LABELS = ["007", "=cmd()", "-1", "thé, \x1b[31mvert"]


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def trained():
    rows = [[f"{i:04}", i % 4 * 10 + i % 3, f"note number {i}", LABELS[i % 4] if i > 1 else ""] for i in range(122)]
    write("train.csv", [["id", "size", "note", "no"], *rows])
    succeed("train", "classify", "data.train=train.csv", "data.target=no", "train.lr=0.02", "run_dir=run")


@pytest.mark.usefixtures("trained")
def test_inspect_names_what_is_used_left_out_and_skipped():
    summary = command("inspect", "run/config.yaml", "--json").json()
    assert {each["what"]: each["count"] for each in summary["train"].pop("changes")} == {
        "rows skipped, since they have no label": 2,
        "columns left out, namely id (id-like), note (free text)": 2,
    }
    assert summary["train"] == {
        "examples": 108,
        "skipped": 2,
        "classes": {"no": ["-1", "007", "=cmd()", LABELS[3]]},
        "numeric": ["size"],
        "categorical": [],
        "left_out": {"id": "id-like", "note": "free text"},
    }
    assert summary["valid"]["examples"] == 12
    shown = succeed("inspect", "run/config.yaml", "data.ignore=note", "data.categorical=[size]").out
    assert "note (ignored)" in shown
    assert "\x1b" not in shown


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet"])
def test_predict_writes_original_labels_in_row_order_without_the_training_file(suffix):
    Path("train.csv").unlink()
    Path("run").rename("moved")
    write("new.csv", [["SIZE", "id"], [31, "009"], [0, "008"], [20, "007"], [11, "x"]])
    succeed("predict", "moved", "--data", "new.csv", "--out", f"out/p.{suffix}")
    readers = {"xlsx": lambda path: pd.read_excel(path, dtype=str), "parquet": pd.read_parquet}
    table = readers.get(suffix, lambda path: pd.read_csv(path, sep="\t" if suffix == "tsv" else ",", dtype=str))(
        f"out/p.{suffix}"
    )
    formula = "'=cmd()" if suffix in ("csv", "tsv") else "=cmd()"
    assert table["id"].tolist() == ["009", "008", "007", "x"]
    assert table["no"].tolist()[1:] == ["007", "-1", formula]
    probabilities = table.filter(like="probability_").astype(float)
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * 4)
    assert probabilities.to_numpy().argmax(1).tolist() == [3, 1, 0, 2]


@pytest.mark.usefixtures("trained")
def test_mistakes_in_predicting_and_evaluating_are_named():
    write("new.csv", [["sise", "no"], [1, "007"]])
    assert "no column 'size'" in refuse("predict", "run", "--data", "new.csv", "--out", "p.csv")
    assert "overwrite" in refuse("predict", "run", "--data", "train.csv", "--out", "./train.csv")
    assert ".csv, .tsv" in refuse("predict", "run", "--data", "train.csv", "--out", "p.doc")
    write("new.csv", [["size", "no"], [1, "007"], [2, "new"]])
    assert "line 3, column 'no': 'new' is not among the classes" in refuse("evaluate", "run", "data.valid=new.csv")
    assert not Path("p.csv").exists()


@pytest.mark.parametrize("in_training", ["absent", "ignored"])
def test_predict_carries_over_ids_that_training_did_not_see(in_training):
    table = pd.DataFrame({"ticket_id": range(30), "size": [1.5, 2, 9] * 10, "y": list("aab") * 10})
    table.drop(columns=["ticket_id"] * (in_training == "absent")).to_csv("train.csv", index=False)
    words = ["data.ignore=ticket_id"] * (in_training == "ignored")
    succeed("train", "classify", "data.train=train.csv", "data.target=y", "train.steps=1", "run_dir=run", *words)
    new = [["07", "x-1", 1.5, "a"], ["3", "y-9", 2, "a"], ["5", "z-4", 9, "b"]]
    write("new.csv", [["ticket_id", "code", "size", "shop"], *new])
    succeed("predict", "run", "--data", "new.csv", "--out", "p.csv")
    found = pd.read_csv("p.csv", dtype=str)
    assert list(found) == ["ticket_id", "code", "y", "probability_a", "probability_b"]
    assert found[["ticket_id", "code"]].to_numpy().tolist() == [row[:2] for row in new]


def test_a_datasets_folder_gives_its_splits_and_the_names_of_its_classes():
    features = datasets.Features({"size": datasets.Value("float32"), "y": datasets.ClassLabel(names=["small", "big"])})
    parts = {
        split: datasets.Dataset.from_dict({"size": [0.5, 9] * count, "y": [0, 1] * count}, features)
        for split, count in {"train": 20, "validation": 3, "test": 2}.items()
    }
    datasets.DatasetDict(parts).save_to_disk("set")
    succeed("train", "classify", "data.train=set", "data.valid=set", "data.target=y", "run_dir=run")
    summary = succeed("inspect", "run/config.yaml", "--json").json()
    assert (summary["train"]["examples"], summary["valid"]["examples"]) == (40, 6)
    for name, count in {"set": 2, "set:validation": 3}.items():
        succeed("predict", "run", "--data", name, "--out", "p.csv")
        assert pd.read_csv("p.csv")["y"].tolist() == ["small", "big"] * count


def test_a_large_table_is_read_once_and_gives_what_it_would_without_the_cache(monkeypatch):
    rows = [[i / 7 if i % 9 else "", "pqr"[i % 3], "ab"[i % 2] if i else ""] for i in range(50)]
    write("train.csv", [["x", "kind", "y"], *rows])

    def built(*words):
        experiment = talkers.experiment("data.train=train.csv", "data.target=y", *words, recipe="classify")
        parts, noted = experiment.parts, experiment.changes
        assert noted
        tensors = [torch.cat(parts[split], 1).tolist() for split in ("train", "valid") if parts[split]]
        return tensors, noted, [parts[key] for key in ("fingerprint", "preprocessing", "summary")], parts["_describe"]

    settings = ["train.seed=0", "train.seed=1", "data.valid=train.csv", "data.valid_fraction=0"]
    settings += ["model.class_weights=balanced"]
    expected = [built(each) for each in settings]
    monkeypatch.setattr(large_tables, "SMALLEST_BYTES", 0)
    assert [built(each)[:3] for each in settings] == [each[:3] for each in expected]
    with monkeypatch.context() as patch:
        patch.delattr(data, "prepare")
        *found, describe = built()
    assert (*found, describe(3)) == (*expected[0][:3], expected[0][3](3))
    write("train.csv", [["x", "kind", "y"], *rows[::-1]])
    assert (reversed_rows := built()[0]) != found[0]
    monkeypatch.setenv("SAMERUN_CACHE", "train.csv/no-folder")
    assert built()[0] == reversed_rows


def test_preprocessing_is_fitted_on_the_training_part_alone():
    write("train.csv", [["x", "y"], *([value, value % 2] for value in [1, 2, 3, 6] * 5)])
    write("valid.csv", [["x", "y"], [1000, 0]])
    succeed(
        "train",
        "classify",
        "data.train=train.csv",
        "data.valid=valid.csv",
        "data.target=y",
        "train.epochs=1",
        "run_dir=run",
    )
    assert json.loads(Path("run/model/preprocessing.json").read_text())["features"]["numeric"]["x"]["mean"] == 3


@pytest.mark.parametrize(
    ("file", "target", "least"), [("penguins/penguins.csv", "species", 0.97), ("titanic/train.csv", "Survived", 0.79)]
)
@pytest.mark.long
def test_real_tables_reach_their_accuracy_over_five_seeds(shared_data, file, target, least):
    final, best = [], []
    for seed in range(5):
        succeed("train", "classify", f"data.train={shared_data / file}", f"data.target={target}", f"train.seed={seed}")
        final.append(toys.curve("runs/latest", "valid/accuracy")[-1])
        best.append(command("evaluate", "runs/latest", "--json").json()["accuracy"])
    assert min(mean(final), mean(best)) >= least


def test_titanic_leaves_out_ids_and_text_and_predicts_its_test_file(shared_data):
    table = ["classify", f"data.train={shared_data}/titanic/train.csv", "data.target=Survived"]
    assert "Cabin (id-like), Name (free text), PassengerId (id-like), Ticket (id-like)" in succeed("train", *table).err
    succeed("predict", "runs/latest", "--data", shared_data / "titanic/test.csv", "--out", "p.csv")
    ours, by_sex = pd.read_csv("p.csv"), pd.read_csv(shared_data / "titanic/gender_submission.csv")
    assert ours["PassengerId"].tolist() == by_sex["PassengerId"].tolist()
    assert (ours["Survived"] == by_sex["Survived"]).mean() > 0.8
