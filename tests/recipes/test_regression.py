"""`classify` with `data.task=regression`, against scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import pictures
import pytest
import talkers
from processes import refuse, succeed
from sklearn import metrics
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_classify_inputs import predicted

WINE = Path(__file__).parents[3] / "shared" / "data" / "wine_quality" / "winequality-red.csv"
TRAIN = ["train", "classify", "data.task=regression", "data.train=table.csv"]
SCORES = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}


def houses(name="table.csv", count=200, seed=0):
    """One target is in the millions, and the other in thousandths."""
    generator = np.random.default_rng(seed)
    area, side = generator.uniform(30, 200, count), generator.choice(["north", "south"], count)
    price = 1e6 + 9000 * area + 2e5 * (side == "south") + generator.normal(0, 1e4, count)
    table = pd.DataFrame({"area": area, "side": side, "price": price, "risk": 0.004 - area / 1e5})
    table.to_csv(name, index=False)
    return table


def test_predictions_and_metrics_are_in_each_targets_own_units():
    table, new = houses(), houses("new.csv", 50, seed=1)
    table.loc[::9, "risk"] = new.loc[::7, "risk"] = None
    table.to_csv("table.csv", index=False)
    new.to_csv("new.csv", index=False)
    succeed(*TRAIN, "data.target=price,risk", "run_dir=run")
    found, scores = predicted("run", "new.csv"), succeed("evaluate", "run", "data.valid=new.csv", "--json").json()
    for name, score in SCORES.items():
        known = {target: new[target].notna() for target in ("price", "risk")}
        each = {target: score(new[target][rows], found[target][rows]) for target, rows in known.items()}
        assert {target: scores[f"{target}/{name}"] for target in each} == pytest.approx(each, rel=1e-4)
        assert scores[name] == pytest.approx(np.mean(list(each.values())), rel=1e-4)
    assert min(scores["price/r2"], scores["risk/r2"]) > 0.98
    succeed("export", "run", "--out", "out")
    assert "output for `price` is (value - 21" in Path("out/README.md").read_text()


def test_a_target_far_from_zero_keeps_its_digits():
    table = houses()
    table.assign(time=1.7e12 + table["area"]).to_csv("table.csv", index=False)
    succeed(*TRAIN, "data.target=time", "train.epochs=10", "run_dir=run")
    assert metrics.r2_score(table["area"], predicted("run", "table.csv")["time"] - 1.7e12) > 0.9


def test_folds_make_an_ensemble_and_out_of_fold_scores():
    table = houses(count=60)
    succeed(*TRAIN, "data.target=price", "data.ignore=risk", "data.folds=2", "train.steps=6", "run_dir=cv")
    each = [predicted(f"cv/fold-{fold}", "table.csv")["price"] for fold in range(2)]
    assert predicted("cv", "table.csv")["price"].tolist() == pytest.approx(np.mean(each, axis=0), rel=1e-6)
    held = pd.read_csv("cv/out_of_fold.csv").sort_values("line")
    assert held["true_price"].tolist() == pytest.approx(table["price"].tolist())
    scores = succeed("evaluate", "cv", "--json").json()
    for name, score in SCORES.items():
        assert scores[name] == pytest.approx(score(table["price"], held["price"]), rel=1e-4)


def test_a_missing_task_and_a_target_that_is_no_number_are_refused_with_the_fix():
    table = houses()
    assert "data.task=regression" in refuse("train", "classify", "data.train=table.csv", "data.target=price")
    assert "is not a finite number" in refuse(*TRAIN, "data.target=side")
    assert "is for classes" in refuse(*TRAIN, "data.target=price", "model.label_smoothing=0.1")
    table.assign(price=3).to_csv("table.csv", index=False)
    assert "no two different numbers" in refuse(*TRAIN, "data.target=price")
    assert not Path("runs").exists()


@pytest.mark.long
def test_it_learns_the_brightness_of_images_and_a_count_in_texts():
    shades = np.random.default_rng(0).integers(256, size=120)
    for number, shade in enumerate(shades):
        pictures.save(np.full((8, 8, 3), shade, np.uint8), f"images/{number}.png")
    pd.DataFrame({"file": [f"images/{at}.png" for at in range(120)], "lux": 40 * shades}).to_csv(
        "table.csv", index=False
    )
    succeed(*TRAIN, "data.target=lux", "data.image=file", "run_dir=images/run")
    assert metrics.r2_score(40 * shades, predicted("images/run", "table.csv")["lux"]) > 0.95

    counts = shades % 6
    texts = [" ".join(["red"] * count + ["cat"] * (6 - count)) for count in counts]
    pd.DataFrame({"text": texts, "reds": 100.5 + counts}).to_csv("table.csv", index=False)
    own = [talkers.saved_bert(), "train.lr=0.003", "train.epochs=30", "run_dir=texts"]
    succeed(*TRAIN, "data.target=reds", "data.text=text", *own)
    assert metrics.r2_score(100.5 + counts, predicted("texts", "table.csv")["reds"]) > 0.9


@pytest.mark.long
def test_it_is_the_same_run_however_it_is_run(monkeypatch):
    houses(count=60)
    pictures.assert_same_however_it_is_run([*TRAIN[1:], "data.target=price,risk", "model.dropout=0"], monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("name", ["diabetes", "wine"])
def test_the_defaults_come_within_5_percent_of_the_best_of_scikit_learn(name):
    if name == "wine" and not WINE.exists():
        pytest.skip("the data is absent")
    table = pd.read_csv(WINE, sep=None, engine="python") if name == "wine" else load_diabetes(as_frame=True).frame
    target, ratios = table.columns[-1], []
    for seed in range(3):
        train, test = train_test_split(table, test_size=0.2, random_state=seed)
        train.to_csv("table.csv", index=False)
        test.drop(columns=target).to_csv("test.csv", index=False)
        succeed(*TRAIN, f"data.target={target}", f"run_dir=run-{seed}")
        guesses = [predicted(f"run-{seed}", "test.csv")[target]]
        boosted = GradientBoostingRegressor(random_state=0), HistGradientBoostingRegressor()
        for model in (make_pipeline(StandardScaler(), Ridge()), *boosted):
            guesses.append(model.fit(train.drop(columns=target), train[target]).predict(test.drop(columns=target)))
        ours, *theirs = (metrics.root_mean_squared_error(test[target], each) for each in guesses)
        ratios.append(ours / min(theirs))
    assert max(ratios) < 1.05
