"""The package works when it is installed, away from the checkout. `make test-install` runs this."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.install


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = Path("dist").glob("*.whl")
        assert "samerun/py.typed" in zipfile.ZipFile(requirement).namelist()
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", requirement)
    assert "Try next" in run("env/bin/samerun", "train", "classify")
    assert json.loads(run("env/bin/samerun", "evaluate", "runs/latest", "--json"))["accuracy"] >= 0.97
