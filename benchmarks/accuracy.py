"""How well `classify` does with its defaults, beside scikit-learn on the same splits."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment
from samerun.experiments.trained import TrainedRun
from samerun.recipes.classify.tabular import one_hot
from samerun.tracking.folder import RunFolder

DATA = Path(__file__).parents[2] / "shared" / "data"
TABLES = {
    "Digits": [],
    "Penguins, `species`": [f"data.train={DATA}/penguins/penguins.csv", "data.target=species"],
    "Titanic, `Survived`": [f"data.train={DATA}/titanic/train.csv", "data.target=Survived"],
}
SEEDS = 20


def accuracies(settings, seed):
    experiment = Experiment(*load_config("classify", [*settings, f"train.seed={seed}", "runtime.log_level=error"]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(scratch)
        experiment.fit(folder, resume_from=None, accept_changes=False, debug=False)
        ours = [TrainedRun(folder, [], which, None).evaluate()["accuracy"] for which in ("final", "best")]
    features = experiment.parts["preprocessing"]["features"]
    train, valid = ((one_hot(x, features), y[:, 0]) for x, y in (experiment.train, experiment.valid))
    return [*ours, LogisticRegression(max_iter=1000).fit(*train).score(*valid)]


def errors(table, target, seed):
    """The RMSE on a fifth of the rows, which no model has seen: ours, and then scikit-learn's."""
    train, test = train_test_split(table, test_size=0.2, random_state=seed)
    with tempfile.TemporaryDirectory() as scratch:
        train.to_csv(f"{scratch}/train.csv", index=False)
        test.to_csv(f"{scratch}/test.csv", index=False)
        settings = [f"data.train={scratch}/train.csv", f"data.target={target}", "data.task=regression"]
        folder = RunFolder(f"{scratch}/run")
        Experiment(*load_config("classify", settings)).fit(folder, resume_from=None, accept_changes=False, debug=False)
        found = [TrainedRun(folder, [f"data.valid={scratch}/test.csv"], None, None).evaluate()["rmse"]]
    boosted = GradientBoostingRegressor(random_state=0), HistGradientBoostingRegressor()
    for model in (make_pipeline(StandardScaler(), Ridge()), *boosted):
        model.fit(train.drop(columns=target), train[target])
        found.append(root_mean_squared_error(test[target], model.predict(test.drop(columns=target))))
    return found


def show_regression():
    tables = {"Diabetes": (load_diabetes(as_frame=True, scaled=False).frame, "target")}
    if DATA.is_dir():
        wine = pd.read_csv(DATA / "wine_quality" / "winequality-red.csv", sep=None, engine="python")
        tables["Wine Quality, red"] = wine, "quality"
    print("| Table | samerun | Ridge | Boosting | Histogram boosting | Ratio to the best: mean, worst |")
    print("|---" * 6 + "|")
    for name, (table, target) in tables.items():
        measured = np.array([errors(table, target, seed) for seed in range(100, 100 + SEEDS)])
        ratios = measured[:, 0] / measured[:, 1:].min(1)
        means = " | ".join(f"{mean:.3g}" for mean in measured.mean(0))
        print(f"| {name} | {means} | {ratios.mean():.2f}, {ratios.max():.2f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    show_regression()
    print("| Table | Seeds | Final weights | Best weights | Logistic regression |\n|---|---|---|---|---|")
    for name, settings in TABLES.items():
        if settings and not DATA.is_dir():
            continue
        measured = np.array([accuracies(settings, seed) for seed in range(SEEDS)])
        for count in (5, SEEDS):
            means = " | ".join(f"{mean:.3f}" for mean in measured[:count].mean(0))
            print(f"| {name} | 0 to {count - 1} | {means} |", flush=True)
