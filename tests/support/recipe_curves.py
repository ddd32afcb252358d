"""The runs behind tests/project/recipe_curves/. `python recipe_curves.py FILE [VARIANT ...]` records them.

To record another commit, put its `src` on PYTHONPATH.
"""

import contextlib
import json
import os
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

if __name__ == "__main__":  # as tests/conftest.py does, before torch loads
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import tiny_recipes
import torch
import toys
from processes import succeed

import samerun as sr

SETTINGS = ["train.steps=4", "train.batch_size=4", "train.evaluate_every=2", "runtime.device=cpu"]
AS_RELEASED = ["optimizer.no_decay=false"] * ("no_decay" in type(sr.Config(recipe="").optimizer).model_fields)
LOGGED = ("train/loss", "train/grad_norm", "valid/loss")


def environment():
    """What decides the last bits. MKL and oneDNN choose kernels by the processor's model as well as its capability."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "processor": model[1] if model else platform.machine(),
        "capability": torch.backends.cpu.get_cpu_capability(),
        **{name: version(name) for name in ("torch", "transformers", "diffusers", "pillow")},
    }


def train(variant):
    """Trains in the working directory. Returns the automatic name of the run folder, and the curves."""
    words = [*tiny_recipes.WORDS[variant](), *SETTINGS]
    folder = re.search(r"run folder +runs/(.*)", succeed("inspect", *words).out)[1]
    succeed("train", *words, *AS_RELEASED)
    return {"folder": folder, "curves": {name: toys.curve("runs/latest", name) for name in LOGGED}}


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # imports much of torch, once for all forked runs
    runs = {}
    for variant in sys.argv[2:] or tiny_recipes.WORDS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["SAMERUN_CACHE"] = f"{folder}/.cache"
            runs[variant] = train(variant)
    Path(sys.argv[1]).write_text(json.dumps({"environment": environment(), "runs": runs}, indent=1) + "\n")
