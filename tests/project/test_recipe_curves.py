"""Every recipe trains as the release did, and keeps its run in the same folder."""

import json
import re
from pathlib import Path

import pytest
import recipe_curves
import tiny_recipes

# Each variant is in the file of the version that brought it. 0.1.0 is commit cfc772b.
RECORDS = [json.loads(path.read_text()) for path in Path(__file__).with_name("recipe_curves").glob("*.json")]

QUICK = {"classify a table", "segment images", "diffusion", "dialogue with candidates", "lm"}
# The folder names of the others hash generated weights, arrays or PNG files, whose bytes depend on the environment.
SAME_FOLDER_EVERYWHERE = {"classify a table"}


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in tiny_recipes.WORDS]
)
def test_a_recipe_gives_the_recorded_curves_and_folder(variant):
    (record,) = (each for each in RECORDS if variant in each["runs"])
    found, released = recipe_curves.train(variant), record["runs"][variant]
    assert not re.search(r"WARNING samerun\.(training|checkpoint)", Path("runs/latest/train.log").read_text())
    for name, curve in released["curves"].items():
        assert found["curves"][name] == pytest.approx(curve, rel=1e-4), name
    if variant in SAME_FOLDER_EVERYWHERE:
        assert found["folder"] == released["folder"]
    if recipe_curves.environment() == record["environment"]:
        assert found == released
