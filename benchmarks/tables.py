"""From the command to its first step on a table of a million rows, against pandas reading that file. Linux only.

Each figure is the median of several fresh processes. Each first imports the modules that a trial run needed, which
tells the imports from the work. With --cpu, times are CPU times, for a busy machine.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROWS, REPEATS = 1_000_000, 5
CLOCK = "time.process_time()" if "--cpu" in sys.argv else "time.time()"

PROLOGUE = f"""
import contextlib, importlib, json, os, sys, time
def so_far():
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
    return [{CLOCK} - began, int(peak) / 1024]
def measured():
    figures = so_far() + imports
    with open("measured.json", "w") as file:
        json.dump([figures, list(sys.modules)], file)
began = {CLOCK}
for name in json.load(sys.stdin):
    with contextlib.suppress(ImportError):  # some are only aliases that another module puts there
        importlib.import_module(name)
imports = so_far()
"""
WRITE = f"""
import numpy as np, pandas as pd
random = np.random.RandomState(0)
table = pd.DataFrame({{"id": range({ROWS})}})
for at in range(6):
    table[f"measure_{{at}}"] = (random.randn({ROWS}) * 10 ** (at % 3)).round(4)
table.loc[random.rand({ROWS}) < 0.05, "measure_0"] = np.nan
table["age"], table["visits"] = random.randint(18, 90, {ROWS}), random.poisson(3, {ROWS})
for count in (3, 8, 20, 50):
    table[f"one_of_{{count}}"] = random.choice([f"kind_{{at}}" for at in range(count)], {ROWS})
table["label"] = np.where(table["measure_1"] > 0, "yes", "no")
table.to_csv("table.csv", index=False)
measured()
"""
# The command as it is, except that the end of its first update is recorded and asks for a pause, as Ctrl-C does.
TRAIN = """
import signal
from samerun.cli.main import main
from samerun.training.update import Update
run = Update.run
def first(*arguments, **named):
    Update.run, result = run, run(*arguments, **named)
    measured()
    signal.raise_signal(signal.SIGINT)
    return result
Update.run = first
sys.argv = ["samerun", "train", "classify", "data.train=table.csv", "data.target=label"]
main()
"""
PANDAS = """
import pandas
pandas.read_csv("table.csv")
measured()
"""


def measure(program, modules=(), expected=""):
    """Its seconds and its peak in MB, and the same after the imports. Then the modules that it needed."""
    Path("measured.json").unlink(missing_ok=True)
    words, settings = [sys.executable, "-c", PROLOGUE + program], {"SAMERUN_CACHE": "cache", "CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.run(words, input=json.dumps(modules), env=os.environ | settings, capture_output=True, text=True)
    if not Path("measured.json").exists() or expected not in said.stderr:
        sys.exit(said.stderr)
    return json.loads(Path("measured.json").read_text())


def one_round(theirs, ours):
    for folder in ("runs", "cache"):
        shutil.rmtree(folder)
    return measure(PANDAS, theirs)[0], measure(TRAIN, ours)[0], measure(TRAIN, ours, "Resuming")[0]


def main():
    measure(WRITE)
    modules = [measure(program)[1] for program in (PANDAS, TRAIN)]
    rounds = [one_round(*modules) for _ in range(REPEATS)]
    print(f"{ROWS:,} rows, {Path('table.csv').stat().st_size / 1e6:.0f} MB\n")
    print("| | Imports, s | After them, s | Peak of the imports, MB | More after them, MB |\n|---|---|---|---|---|")
    added = []
    for name, runs in zip(("`pandas.read_csv`", "First start", "Resume"), zip(*rounds, strict=True), strict=True):
        each = [(before, seconds - before, low, peak - low) for seconds, peak, before, low in runs]
        before, seconds, low, more = map(statistics.median, zip(*each, strict=True))
        print(f"| {name} | {before:.2f} | {seconds:.2f} | {low:.0f} | {more:.0f} |")
        added.append((seconds, more))
    pandas, first, resume = added
    print("\n| Beyond the imports | Measured | Target | |\n|---|---|---|---|")
    for name, figure, target, unit in [
        ("Time to the first step", first[0] / pandas[0], 3, "x pandas"),
        ("Time to the first step of a resume", resume[0], 2, " s"),
        ("Peak memory", max(first[1], resume[1]) / pandas[1], 1.5, "x pandas"),
    ]:
        print(f"| {name} | {figure:.2f}{unit} | {target}{unit} | {'met' if figure <= target else 'MISSED'} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
