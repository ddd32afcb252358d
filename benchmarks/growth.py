"""The time and the peak memory of whole commands, at a usual size and at ten times that. Linux only."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memory import DATA, write_chats


def samerun(*words):
    """Returns its seconds, and its peak in MB."""
    start, settings = time.perf_counter(), os.environ | {"SAMERUN_CACHE": "cache", "OMP_NUM_THREADS": "1"}
    with Path("output").open("w") as output:
        child = subprocess.Popen([sys.executable, "-m", "samerun", *words], env=settings, stdout=output, stderr=output)
        _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        sys.exit(Path("output").read_text())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def write_table(name, rows):
    draw = random.Random(rows)
    with Path(name).open("w") as file:
        print(*(f"x{at}" for at in range(8)), "colour", "label", sep=",", file=file)
        for _ in range(rows):
            numbers = [round(draw.gauss(), 3) for _ in range(8)]
            print(*numbers, draw.choice("rgb"), "abc"[(numbers[0] > 0) + (numbers[1] > 0)], sep=",", file=file)
    return name


def tokenising(times):
    write_chats(Path("chats.jsonl"), 10 * times)
    return samerun("inspect", "dialogue", "data.train=chats.jsonl")


def evaluating(times):
    return samerun("evaluate", "run", f"data.valid={write_table('rows.csv', 100_000 * times)}")


def predicting(times):
    return samerun("predict", "run", "--data", write_table("rows.csv", 100_000 * times), "--out", f"out{times}.csv")


def reporting(times):
    history = Path(shutil.copytree("run", f"long{times}"), "metrics.jsonl")
    lines = [line for line in map(json.loads, history.read_text().splitlines()) if "train/loss" in line]
    with history.open("w") as file:
        for step in range(100_000 * times):
            print(json.dumps(lines[step % len(lines)] | {"step": step + 1}), file=file)
    return samerun("report", str(history.parent))


JOBS = {
    "`evaluate`, 100,000 rows": evaluating,
    "`predict`, 100,000 rows": predicting,
    "`report`, 100,000 steps": reporting,
    **({"Tokenising 10 MB of chats": tokenising} if DATA.exists() else {}),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        samerun("train", "classify", f"data.train={write_table('train.csv', 2000)}", "data.target=label", "run_dir=run")
        print("\n| Job | As it is | Ten times as large |\n|---|---|---|")
        for name, job in JOBS.items():
            print(f"| {name} |", " | ".join("{:.1f} s, {:,.0f} MB".format(*job(n)) for n in (1, 10)), "|", flush=True)
