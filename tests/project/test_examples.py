"""The scripts in examples/ run as they are written."""

import runpy
from pathlib import Path

import pytest
from processes import forked

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("script", "is_good"),
    [
        ("ignite_style", lambda accuracy: accuracy > 0.95),
        ("model_with_steps", lambda accuracy: accuracy > 0.95),
        ("gan", lambda distance: distance < 0.25),
        ("muon", lambda accuracy: accuracy > 0.95),
        ("contrastive", lambda matched: matched > 0.95),
        ("distillation", lambda agreement: agreement > 0.9),
    ],
)
def test_an_example_learns_and_has_nothing_left_to_do_the_second_time(script, is_good):
    path = str(ROOT / "examples" / f"{script}.py")
    first, second = (forked(runpy.run_path, path, run_name="__main__") for _ in range(2))
    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert is_good(float(first.out.split()[-1]))
    assert "step 1/" in first.err
    assert "step 1/" not in second.err
