"""Memory and open files over 100,000 updates, and the report of a run of a million. Linux only."""

import json
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import samerun as sr
from samerun.tracking.folder import RunFolder
from samerun.tracking.report.page import write_report

UPDATES, STEPS_IN_THE_REPORT, SPIKE_AT = 100_000, 1_000_000, 654_321
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def train(run):
    sr.seed(0)
    x, model = (
        torch.randn(4096, 8),
        torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)),
    )
    data = x, (x.sum(1) + torch.randn(4096) > 0).long()
    trainer = sr.Trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        loss_fn=torch.nn.CrossEntropyLoss(),
        batch_size=64,
        steps=UPDATES,
        metrics={"accuracy": sr.metrics.Accuracy()},
        evaluate_every=1000,
        checkpoints=sr.Checkpoints(every=500, best="loss"),
        handlers=[sr.handlers.Ema()],
        runtime=sr.Runtime(log_level="warning", progress=False),
        run_dir=run,
    )

    @trainer.on(
        sr.Events.ITERATION_STARTED(event_filter=lambda _, step: step in (UPDATES // 10, UPDATES // 2, UPDATES))
    )
    def measure():
        megabytes = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        files = len(list(Path("/proc/self/fd").iterdir()))
        print(f"Update {trainer.state.iteration:,}: {megabytes:.0f} MB, {files} open files")

    trainer.fit(data, data)


def lengthen(run):
    """The real lines over and over, with one spike."""
    lines = list(map(json.loads, run.history.read_text().splitlines()))
    with run.history.open("w") as file:
        for lap in range(STEPS_IN_THE_REPORT // UPDATES):
            for line in lines:
                step = line["step"] + lap * UPDATES
                print(json.dumps(line | {"step": step} | ({"train/loss": 9.0} if step == SPIKE_AT else {})), file=file)


def open_report(run):
    start = time.perf_counter()
    write_report([run], run.report)
    print(f"Written in {time.perf_counter() - start:.1f} s, the report has {run.report.stat().st_size / 1e6:.1f} MB.")
    seconds = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for _ in range(5):
            page = browser.new_page(viewport={"width": 1280, "height": 800})  # each with a cache of its own
            page.goto(run.report.as_uri())
            page.wait_for_function("""() => [...document.querySelectorAll('.chart')]
                .every(chart => chart.getBoundingClientRect().top >= innerHeight || chart.querySelector('.trace'))""")
            seconds.append(page.evaluate("performance.now()") / 1000)
            curve = page.evaluate("document.querySelector('.chart').data[0]")
            assert curve["y"][curve["x"].index(SPIKE_AT)] == 9
            page.close()
    print(
        f"Its first screen is drawn in {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        train(scratch)
        lengthen(RunFolder(scratch))
        open_report(RunFolder(scratch))
