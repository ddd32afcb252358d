"""A built-in recipe can be copied out of samerun, changed, and trained under another name."""

import ast
import shutil
from pathlib import Path

import flowers
import pytest
import toys
from processes import succeed

import samerun.recipes
from samerun.config.recipe import BUILT_IN

RECIPES = Path(samerun.recipes.__file__).parent


def test_a_copy_trains_as_the_original_does_and_uses_its_own_code():
    flowers.write_table()
    shutil.copytree(RECIPES / "classify", "my_recipe", ignore=shutil.ignore_patterns("__pycache__"))
    copy = ["my_recipe:build", *flowers.TABLE[1:]]
    succeed("train", *flowers.TABLE, "run_dir=original")
    succeed("train", *copy, "run_dir=copy")
    toys.assert_same_run("copy", "original")

    networks = Path("my_recipe/networks.py")
    networks.write_text(networks.read_text().replace("nn.ReLU()", "nn.PReLU()"))
    succeed("train", *copy, "run_dir=changed")
    assert toys.weights("changed").keys() - toys.weights("copy").keys() == {"1.weight", "4.weight"}
    succeed("predict", "changed", "--recipe", "my_recipe:build", "--data", "flowers.csv", "--out", "out.csv")
    assert len(Path("out.csv").read_text().splitlines()) == 91


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recipe_never_imports_itself_by_its_full_name(name):
    """Or a copy would silently run the original's modules."""
    nodes = [node for path in (RECIPES / name).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert [line for line in imports if f"samerun.recipes.{name}" in line] == []
