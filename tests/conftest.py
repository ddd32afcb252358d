import functools
import importlib
import os
import sys

# Before torch loads. Tests fork, which a process with a thread pool cannot do safely.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["USE_HUB_KERNELS"] = "NO"  # also for the stock models that ours are compared with
# Nor can a process that has used a GPU, so only `make test-gpu` gets to see one.
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from samerun.parallel import ordered_sum, replicated

if not os.environ.get("TEST_ON_GPU"):
    torch.backends.mps.is_available = functools.cache(lambda: False)  # MPS has no such switch

# Syncing takes a quarter of a tiny run's time, and only a power cut could tell that it was left out: a killed process's
# writes stay in the page cache. One test checks what is synced when, and `make gauntlet` syncs for real.
if not os.environ.get("FULL_GAUNTLET"):
    os.fsync = lambda descriptor: None

pytest_plugins = ["flash_on_cpu"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The first optimizer and DTensor import seconds' worth of torch. Forked children then have it already.
torch.optim.SGD([torch.zeros(1)], lr=1.0)
importlib.import_module("samerun.parallel.sharded")
importlib.import_module("samerun.parallel.tensor_plan")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for path in tmp_path.glob("*.py"):  # the next test may write another module of that name
        sys.modules.pop(path.stem, None)


@pytest.fixture(autouse=True)
def _usual_gradient_route(monkeypatch):
    """Undoes what `ranks.runtime` and `awkward.runtime` set, which the children of later tests would inherit."""
    monkeypatch.setattr(replicated, "ONE_BUCKET", replicated.ONE_BUCKET)
    for name in ("BUCKET_BYTES", "GATHERS_BY_BROADCAST"):
        monkeypatch.setattr(ordered_sum, name, getattr(ordered_sum, name))


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder
