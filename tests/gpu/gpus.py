"""What the tests on a GPU share."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import toys

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no cuda device")]


def python(script, *words, launcher=()):
    """In a new interpreter, since a process that has used CUDA cannot fork."""
    Path("script.py").write_text(script)
    paths = os.pathsep.join(
        map(
            str,
            [
                Path(__file__).parent,
                Path(__file__).parents[1] / "support",
                *filter(None, [os.environ.get("PYTHONPATH")]),
            ],
        )
    )
    settings = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    del settings["USE_HUB_KERNELS"]  # as for a user. Offline, a download would be an error.
    command = [sys.executable, *launcher, "script.py", *map(str, words)]
    return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=400)


def on_two_ranks(script):
    return python(script, launcher=["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"])


@contextmanager
def waits_between(trainer, first, last):
    """Gives a list, which afterwards has each place at which the host waited for the GPU between those two steps."""
    places = []
    toys.at_step(trainer, first, lambda: torch.cuda.set_sync_debug_mode("warn"))
    toys.at_step(trainer, last, lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield places
    finally:
        torch.cuda.set_sync_debug_mode("default")
    places += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
