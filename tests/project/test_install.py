"""The package works when it is installed, away from the checkout. `make test-install` runs this."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from manual import ROOT, assert_keeps_its_word, follow, in_a_shell

pytestmark = pytest.mark.install


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def shell(line):
    return in_a_shell(line, Path("env/bin").absolute())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_and_the_tutorial_run_from_an_installed_copy(source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (requirement,) = Path("dist").glob("*.whl")
        assert "samerun/py.typed" in zipfile.ZipFile(requirement).namelist()
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", requirement)
    assert "Try next" in run("env/bin/samerun", "train", "classify")
    assert json.loads(run("env/bin/samerun", "evaluate", "runs/latest", "--json"))["accuracy"] >= 0.97
    assert 'pip install "samerun[sweep]"' in shell("samerun sweep classify --over train.lr=1,2").err
    for page in (ROOT / "README.md", ROOT / "docs" / "tutorial.md"):
        assert_keeps_its_word(page, follow(page, None, shell))
