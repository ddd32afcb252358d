"""Every recipe at its defaults: killed, resumed in a new process, and compared with a run that was never stopped."""

import signal
from pathlib import Path

import pytest
import tiny_recipes
import toys
from gpus import needs_cuda, python

pytestmark = needs_cuda

# The runs are forked before CUDA starts. Each compiles for itself, and the resumed one starts from another row.
SCRIPT = """
import os, sys
from processes import Child, kill_self
from samerun.cli.main import main
from samerun.training.recorder import Recorder
import toys

def run(name, words, killed_at=None):
    def log_or_die(self, line, log=Recorder.log):
        if line["step"] == killed_at:
            toys.wait_for_the_disk()
            kill_self()
        log(self, line)
    Recorder.log = log_or_die
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"inductor-{name}")
    sys.argv = ["samerun", "train", *words]
    main()

words = sys.argv[1:]
whole = Child(run, "whole", [*words, "run_dir=whole"])
cut = Child(run, "cut", [*words, "run_dir=cut"], killed_at=8).wait(300)
resumed = Child(run, "resumed", [*words, "run_dir=cut"]).wait(300)
for outcome in (whole.wait(300), cut, resumed):
    print(outcome.code)
    print(outcome.err, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dialogue with candidates", ["runtime.compile=true"]),
        ("lm", ["runtime.compile=true"]),
        ("dialogue with LoRA", ["runtime.compile=true", "runtime.recompute=true"]),
        *((name, []) for name in tiny_recipes.WORDS),
    ],
)
def test_a_killed_run_ends_bit_identical(name, more):
    done = python(SCRIPT, *tiny_recipes.WORDS[name](), *more, "train.steps=12", "checkpoints.every=3")
    assert done.stdout.split() == ["0", str(-signal.SIGKILL), "0"], done.stderr
    assert "Resuming from step 6" in done.stderr
    toys.assert_same_run("cut", "whole")
    layout = toys.record("cut")["starts"][-1]["layout"]
    assert (layout["device"], layout["deterministic"]) == ("cuda", "auto")
    assert layout["mixed_precision"] == ("bf16" if name in tiny_recipes.PRETRAINED else None)
    log = Path("cut/train.log").read_text()
    assert not any(sign in log for sign in ("deterministic", "uncompiled", "example by example")), log
