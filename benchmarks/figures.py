"""The figures and pictures in the docs of classify, segment and diffusion. A run that has finished is not repeated."""

import csv
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from long_run import OFFLINE
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits

import samerun as sr
from samerun.experiments.trained import TrainedRun
from samerun.recipes.classify.data import validation_rows
from samerun.tracking.folder import RunFolder

ROOT = Path(__file__).parents[1]
DATA, RUNS, PICTURES = ROOT.parent / "shared" / "data", ROOT / "runs" / "figures", ROOT / "docs" / "pictures"
RED, BLUE = "#c0392b", "#2166ac"


def samerun(*words):
    subprocess.run([sys.executable, "-m", "samerun", *map(str, words)], check=True)


def trained(name, *words):
    samerun("train", *words, f"run_dir={RUNS / name}")
    return RUNS / name


def last_sample(run, name):
    return max((run / "samples").glob(f"step-*/{name}.png"))


def mnist():
    """Every mistake on the held-out digits, and then a spread of the others."""
    table = [f"data.train={DATA}/mnist/mnist_5k.csv.gz", "data.image_shape=[28,28]", "data.target=-1"]
    run = TrainedRun(RunFolder(trained("mnist", "classify", *table)), [], "final", None)
    classifier = run.parts["_classifier"]
    rows = validation_rows(classifier.config, classifier.fitted)
    truth, guesses = classifier.labels(rows)[:, 0].numpy(), classifier.logits(run.trainer, rows).argmax(1).numpy()
    wrong, right = np.flatnonzero(truth != guesses), np.flatnonzero(truth == guesses)
    shown = [*wrong, *right[np.linspace(0, len(right) - 1, max(0, 24 - len(wrong))).astype(int)]]
    sheet = Image.new("RGB", (12 * 60, 80 * -(-len(shown) // 12)), "white")
    for place, row in enumerate(shown):
        left, top = place % 12 * 60, place // 12 * 80
        sheet.paste(Image.fromarray(rows.pixels[row, 0]).resize((56, 56)), (left + 2, top + 2))
        label, colour = (f"{guesses[row]}, is {truth[row]}", RED) if row in wrong else (str(guesses[row]), "black")
        ImageDraw.Draw(sheet).text((left + 30, top + 68), label, colour, anchor="mm", font_size=14)
    sheet.save(PICTURES / "mnist.png")


def titanic():
    """Those who survived above the axis, and the others below it."""
    run = trained("titanic", "classify", f"data.train={DATA}/titanic/train.csv", "data.target=Survived", "data.folds=3")
    files = ["--data", DATA / "titanic/test.csv", "--template", DATA / "titanic/gender_submission.csv"]
    samerun("predict", run, *files, "--out", RUNS / "submission.csv")
    rows = list(csv.DictReader((run / "out_of_fold.csv").read_text().splitlines()))
    chart = Image.new("RGB", (640, 340), "white")
    pen, axis = ImageDraw.Draw(chart), 130
    for label, name, colour, way in (("1", "Survived", BLUE, -1), ("0", "Did not", RED, 1)):
        shares = [float(row["probability_1"]) for row in rows if row["true_Survived"] == label]
        counts = np.histogram(shares, 10, (0, 1))[0]
        for at, count in enumerate(counts):
            end = axis + way * (1 + 0.65 * count)
            pen.rectangle([100 + 52 * at, min(axis + way, end), 148 + 52 * at, max(axis + way, end)], colour)
            pen.text((124 + 52 * at, end + way * 9), str(count), "black", anchor="mm", font_size=12)
        pen.text((12, axis + way * 14), name, colour, anchor="lm", font_size=15)
    for tenth in range(0, 11, 2):
        pen.text((98 + 52 * tenth, 305), f"{tenth / 10:g}", "black", anchor="mm", font_size=13)
    pen.text((358, 326), "Out-of-fold probability of survival", "black", anchor="mm", font_size=14)
    chart.save(PICTURES / "titanic.png")


def membranes():
    """No picture is kept, since the data may not be used commercially."""
    folders = [f"data.train={DATA}/membrane/images", f"data.masks={DATA}/membrane/masks"]
    for seed in range(3):
        trained(f"membrane{seed}", "segment", *folders, f"train.seed={seed}")


def storms():
    shutil.copyfile(last_sample(trained("storms", ROOT / "examples/storms.yaml"), "samples-0"), PICTURES / "storms.png")


def digits():
    artist, reader = trained("digits", "diffusion"), trained("reader", "classify", "data.image_shape=[8,8]")
    shutil.copyfile(last_sample(artist, "samples"), PICTURES / "digits.png")
    with tempfile.TemporaryDirectory() as drawn:
        samerun("predict", artist, "--out", drawn, "sampling.count=50", "sampling.seed=1")
        samerun("evaluate", reader, f"data.valid={drawn}")


def report():
    """Of a run with one poisoned sample, which is paused twice."""
    sr.seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    x[1200], y[1200] = x[1200] * 1e3, (y[1200] + 1) % 10
    order = [*torch.randint(1200, (6000,)).tolist(), 1200, *torch.randint(1200, (6799,)).tolist()]
    for pause in (90, 310, 999):
        model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
        trainer = sr.Trainer(
            model,
            torch.optim.AdamW(model.parameters(), lr=3e-3),
            loss_fn=torch.nn.CrossEntropyLoss(),
            epochs=1,
            schedule=sr.Schedule("cosine", warmup="5%"),
            metrics={"accuracy": sr.metrics.Accuracy(), "f1": sr.metrics.F1()},
            evaluate_every=20,
            checkpoints=sr.Checkpoints(best="accuracy"),
            handlers=[sr.handlers.RollBackOnSpike()],
            run_dir=RUNS / "poisoned-digits",
        )
        trainer.add_event_handler(sr.Events.ITERATION_COMPLETED(once=pause), trainer.interrupt)
        batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[order], y[order]), batch_size=32)
        trainer.fit(batches, (x[1300:], y[1300:]))
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1240, "height": 960})
        page.goto((RUNS / "poisoned-digits" / "report.html").as_uri())
        page.wait_for_function("() => document.querySelectorAll('.js-plotly-plot .scatterlayer').length >= 5")
        page.screenshot(path=PICTURES / "report.png")


if __name__ == "__main__":
    for make in (report, storms, digits, *[mnist, titanic, membranes] * DATA.is_dir()):
        make()
