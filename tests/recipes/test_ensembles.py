"""Folds, ensembles, and submission files."""

import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pictures
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from processes import KILLED, command, kill_self, refuse, succeed
from sklearn import metrics
from test_classify_inputs import predicted, two_targets

from samerun.readers.splits import fold_split
from samerun.readers.tables import reading
from samerun.training.recorder import Recorder
from samerun.training.update import Update

TRAIN = ["train", "classify", "data.train=table.csv", "train.steps=6", "train.lr=0.02"]


@given(st.lists(st.integers(0, 3), min_size=5, max_size=40).map(np.array), st.integers(2, 5), st.integers(0, 9))
def test_every_row_is_held_out_by_one_fold_and_the_folds_are_alike(labels, folds, seed):
    splits = [fold_split(labels, folds, fold, seed) for fold in range(folds)]
    assert sorted(row for _, held in splits for row in held) == list(range(len(labels)))
    assert all(sorted(train + held) == list(range(len(labels))) for train, held in splits)
    sizes = np.array([[len(held), *np.bincount(labels[held], minlength=4)] for _, held in splits])
    assert np.ptp(sizes, axis=0).max() <= 1


def test_all_folds_train_in_turn_resume_and_give_the_out_of_fold_score(monkeypatch):
    table, words = two_targets(), [*TRAIN, "data.target=root", "data.folds=3"]
    with monkeypatch.context() as patch:
        log = Recorder.log
        patch.setattr(Recorder, "log", lambda *each: kill_self() if Path("cv/fold-1").exists() else log(*each))
        assert command(*words, "data.fold=all", "run_dir=cv").code == KILLED
    assert "fold-1 has not finished" in refuse("evaluate", "cv")
    assert [each["status"] for each in succeed("status", "cv", "--json").json()["folds"]] == ["finished", "killed"]
    assert "Out-of-fold" in succeed(*words, "data.fold=all", "run_dir=cv").out
    succeed(*words, "data.fold=1", "run_dir=alone")
    toys.assert_same_run("cv/fold-1", "alone")
    assert "holds the folds" in refuse(*words, "data.fold=1", "run_dir=cv")

    held = pd.read_csv("cv/out_of_fold.csv", dtype={"id": str}).sort_values("line")
    assert held[["id", "true_root"]].to_numpy().tolist() == table[["id", "root"]].to_numpy().tolist()
    by_fold = [predicted(f"cv/fold-{fold}", "table.csv").filter(like="probability").to_numpy() for fold in range(3)]
    np.testing.assert_allclose(held.filter(like="probability"), np.array(by_fold)[held["fold"], range(90)], atol=1e-6)
    scores = succeed("evaluate", "cv", "--json").json()
    assert scores == json.loads(Path("cv/folds.json").read_text())["out_of_fold"]["best"]
    assert scores["f1"] == pytest.approx(metrics.f1_score(held["true_root"], held["root"], average="macro"))
    np.testing.assert_allclose(predicted("cv", "table.csv").filter(like="probability"), np.mean(by_fold, 0), atol=1e-7)

    assert "rows that they held out" in refuse("evaluate", "cv", "data.valid=table.csv")
    assert "has 3 folds" in refuse(*words, "data.folds=2", "run_dir=cv", "--accept-changes")
    succeed(*words, "data.folds=2", "run_dir=cv", "--fresh")
    assert [len(pd.read_csv(path)["fold"].unique()) for path in sorted(Path().glob("cv*/out_of_fold.csv"))] == [2, 3]
    assert not Path("cv/fold-2").exists()
    succeed(*words, "run_dir=two", "runtime.micro_batch_size=64", "--procs", 2)
    assert pd.read_csv("two/out_of_fold.csv").sort_values("line")["root"].tolist() == held["root"].tolist()


def test_the_folds_share_a_time_limit(monkeypatch):
    two_targets()
    words = [*TRAIN, "data.target=root", "data.folds=3", "run_dir=cv", "handlers.time_limit.limit=8.5 hours"]
    steps_done, clock, update = [], time.monotonic, Update.run
    monkeypatch.setattr(Update, "run", lambda *each, **named: steps_done.append(1) or update(*each, **named))
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(steps_done))
    assert succeed(*words).err.count("The time limit is reached") == 1
    stopped = [(each["status"], each["step"]) for each in succeed("status", "cv", "--json").json()["folds"]]
    assert stopped == [("finished", 6), ("paused", 3)]


def test_an_ensemble_lines_classes_up_by_name_and_writes_each_row_once_in_pieces_and_on_processes(monkeypatch):
    table = two_targets(250)
    table[table["root"] != "a"].to_csv("no_a.csv", index=False)
    for run, words in {"all": [], "no_a": ["data.train=no_a.csv"], "other": ["data.target=vowel"]}.items():
        succeed(*TRAIN, "data.target=root", *words, f"run_dir={run}")
    one, other = (predicted(run, "table.csv").filter(like="probability") for run in ("all", "no_a"))
    monkeypatch.setattr(reading, "CELLS_PER_CHUNK", 1)
    assert len(list(reading.read_chunks(Path("table.csv"), []))) == 3
    for procs, out, read in [
        (1, "p.parquet", pd.read_parquet),
        (3, "p.csv", lambda f: pd.read_csv(f, dtype={"id": str})),
    ]:
        succeed("predict", "no_a", "all", "--data", "table.csv", "--out", out, "--procs", procs)
        found, mean = read(out), one.add(other, fill_value=0) / 2
        assert found["id"].tolist() == table["id"].tolist()
        np.testing.assert_allclose(found[mean.columns], mean, atol=1e-6)
        assert found["root"].tolist() == [name[-1] for name in mean.idxmax(axis=1)]
    assert "must have the same targets" in refuse("predict", "all", "other", "--data", "table.csv", "--out", "p.csv")
    before = Path("p.csv").read_bytes()
    Path("late.csv").write_text(Path("table.csv").read_text() + "x,oops,1,a,u\n")
    assert "line 252" in refuse("predict", "all", "--data", "late.csv", "--out", "p.csv")
    assert Path("p.csv").read_bytes() == before


def test_an_ensemble_reports_what_it_changes_in_the_new_data_once_for_all_pieces(monkeypatch):
    table = two_targets(250)
    succeed(*TRAIN, "data.target=root", "run_dir=run")
    table.loc[[5, 240], "x"] = np.nan
    table.to_csv("new.csv", index=False)
    monkeypatch.setattr(reading, "CELLS_PER_CHUNK", 1)
    said = succeed("predict", "run", "run", "--data", "new.csv", "--out", "p.csv").err
    assert said.count("filled in") == said.count("column's mean: 2 (first: new.csv, line 7, column 'x'") == 1


def filled(template, *words, data="table.csv"):
    Path("template.csv").write_text(template)
    outcome = command("predict", "run", "--data", data, "--template", "template.csv", "--out", "filled.csv", *words)
    return Path("filled.csv").read_text() if outcome.code == 0 else (outcome.code, outcome.err)


def test_a_template_keeps_its_columns_and_rows_in_wide_and_in_long_form():
    two_targets()
    succeed(*TRAIN, "data.target=[root,vowel]", "data.ignore=id", "run_dir=run")
    guesses = predicted("run", "table.csv")
    root, vowel = guesses["root"], guesses["vowel"]
    assert filled("Vowel,id,note,root\n,042,x,0\n,007,,0\n") == (
        f"Vowel,id,note,root\n{vowel[42]},042,x,{root[42]}\n{vowel[7]},007,,{root[7]}\n"
    )
    assert filled("row_id,id,component\n01,007,vowel\n02,003,root\n03,007,root\n") == (
        f"row_id,target\n01,{vowel[7]}\n02,{root[3]}\n03,{root[7]}\n"
    )
    assert filled("id,x,root,vowel\n007,5,,\n", "--id", "id") == f"id,x,root,vowel\n007,5,{root[7]},{vowel[7]}\n"
    mistakes = {
        "id,root,vowel\n007,,\n7,,\n": "line 3, column 'id': the id '7' has no prediction",
        "id,x,root,vowel\n007,5,,\n": "shares the columns id, x",
        "id,root\n007,\n": "no column 'vowel'",
        "row_id,id,component\n1,007,vowl\n": "Did you mean 'vowel'?",
    }
    for template, message in mistakes.items():
        code, said = filled(template)
        assert (code, message in said) == (2, True), said


def test_a_template_names_images_in_a_folder_by_their_stems_and_may_ask_for_probabilities():
    succeed("train", "classify", pictures.class_folders(each=3), "train.steps=1", "run_dir=run")
    guesses = predicted("run", "photos").set_index("file")
    assert filled("image,class\nred2,?\n", data="photos") == f"image,class\nred2,{guesses['label']['red/red2.png']}\n"
    shares = filled("image,red,green,blue\nblue1.png,0,0,0\n", data="photos").split()[1].split(",")[1:]
    assert list(map(float, shares)) == [guesses[f"probability_{each}"]["blue/blue1.png"] for each in pictures.COLOURS]


def test_three_folds_fill_the_titanic_submission(shared_data):
    train, test, sample = (shared_data / "titanic" / f"{name}.csv" for name in ("train", "test", "gender_submission"))
    succeed("train", "classify", f"data.train={train}", "data.target=Survived", "data.folds=3", "train.epochs=4")
    succeed("predict", "runs/latest", "--data", test, "--template", sample, "--out", "submission.csv")
    ours, theirs = pd.read_csv("submission.csv"), pd.read_csv(sample)
    assert (list(ours), ours["PassengerId"].tolist()) == (list(theirs), theirs["PassengerId"].tolist())
    assert (ours["Survived"] == theirs["Survived"]).mean() > 0.85  # the sample goes by sex alone
