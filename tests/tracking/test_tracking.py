"""The run folder's logs, TensorBoard, and what the terminal shows."""

import logging
import os
import pty
import re
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import toys
from processes import Child, forked

from samerun.tracking.history import read_backwards

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


@pytest.mark.parametrize("mishap", ["none", "torn lines", "tensorboard deleted"])
def test_a_resume_drops_no_step_and_doubles_none(mishap):
    toys.trainer("whole").fit(TRAIN, VALID)
    with pytest.raises(ZeroDivisionError):  # by which time steps 7 and 8 are in the logs
        toys.at_step(toys.trainer("run"), 9, lambda: 1 / 0).fit(TRAIN, VALID)
    assert toys.scalars("run", "train/loss")[-1][0] == 8
    if mishap == "torn lines":
        for path in [Path("run/metrics.jsonl"), *Path("run/tensorboard").iterdir()]:
            path.write_bytes(path.read_bytes()[:-5])
    elif mishap == "tensorboard deleted":
        shutil.rmtree("run/tensorboard")
    toys.trainer("run").fit(TRAIN, VALID)
    toys.assert_same_run("whole", "run")
    for tag in ("train/loss", "valid/loss", "lr"):
        assert toys.scalars("run", tag) == [
            (line["step"], pytest.approx(line[tag])) for line in toys.history("run") if tag in line
        ]


def test_train_log_has_the_users_own_lines_with_their_rank():
    def speak():
        logging.getLogger("mine").info("first\nsecond \x1b[31m")
        warnings.simplefilter("always")
        warnings.warn("careful", stacklevel=1)

    assert forked(toys.at_step(toys.trainer("run"), 2, speak).fit, TRAIN).code == 0
    log = Path("run/train.log").read_text()
    assert all("[rank 0]" in line for line in log.splitlines())
    assert all(
        text in log for text in ("mine: first", "second \\x1b[31m", "UserWarning: careful", "Finished at step 15")
    )


def test_off_a_terminal_progress_is_plain_lines():
    outcome = forked(toys.trainer().fit, TRAIN, VALID)
    assert re.search(r"^step 15/15  epoch 3  loss [\d.]+  lr 0.01  [\d.k]+ samples/s  0:00:00 left$", outcome.err, re.M)
    assert "step 5  epoch 1  valid/loss" in outcome.err
    assert "\x1b" not in outcome.err
    assert outcome.out == ""


def test_on_a_terminal_progress_is_a_bar():
    ours, theirs = pty.openpty()

    def train():
        os.environ.update(TERM="xterm", COLUMNS="100")
        sys.stderr = open(theirs, "w", encoding="utf-8")  # noqa: SIM115, PTH123
        toys.trainer().fit(TRAIN, VALID)
        print("END", file=sys.stderr, flush=True)

    child, screen = Child(train), b""
    os.close(theirs)
    while b"END" not in screen:
        screen += os.read(ours, 65536)
    os.close(ours)
    assert child.wait().code == 0
    assert re.search(r"━.*step 15/15  epoch 3  loss .* lr .* samples/s .* left", screen.decode())


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_history_reads_backwards_past_a_torn_line(block):
    Path("lines").write_text("".join(f'{{"step": {n}}}\n' for n in range(12)) + '{"ste')
    assert [line["step"] for line in read_backwards(Path("lines"), block)] == list(range(11, -1, -1))
