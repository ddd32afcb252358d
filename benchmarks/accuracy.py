"""How well `classify` does with its defaults, beside logistic regression on the same features and splits."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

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


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Table | Seeds | Final weights | Best weights | Logistic regression |\n|---|---|---|---|---|")
    for name, settings in TABLES.items():
        if settings and not DATA.is_dir():
            continue
        measured = np.array([accuracies(settings, seed) for seed in range(SEEDS)])
        for count in (5, SEEDS):
            means = " | ".join(f"{mean:.3f}" for mean in measured[:count].mean(0))
            print(f"| {name} | 0 to {count - 1} | {means} |", flush=True)
