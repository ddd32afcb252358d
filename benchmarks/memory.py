"""Peak memory while a file of chats is tokenised and then read for a whole epoch, with workers. Linux only."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

DATA = Path(__file__).parents[2] / "shared" / "data" / "chat" / "messages_multiturn.jsonl"
MEGABYTES, WORKERS = (100, 1000), 4


def write_chats(path, megabytes):
    """The sample over and over, each copy with a number of its own so that it counts as another conversation."""
    chats = [json.loads(line)["messages"] for line in DATA.read_text().splitlines()]
    with path.open("w") as file:
        for number, (first, *rest) in enumerate(itertools.cycle(chats)):
            print(json.dumps({"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]}), file=file)
            if file.tell() > megabytes * 1e6:
                return


def read_an_epoch(path):
    """The recipe's data under the trainer, with a model that costs no time."""
    import torch

    import samerun as sr
    from samerun.config.loading import load_config
    from samerun.config.schema import with_workers
    from samerun.experiments.experiment import Experiment

    experiment = Experiment(*load_config("dialogue", [f"data.train={path}", f"runtime.workers={WORKERS}"]))
    print(flush=True)
    model = torch.nn.Linear(1, 1)
    optimizer, runtime = torch.optim.SGD(model.parameters(), lr=0.1), sr.Runtime(progress=False)
    trainer = sr.Trainer(
        model, optimizer, step_fn=lambda model, batch: model.bias.square(), batch_size=64, epochs=1, runtime=runtime
    )
    trainer.fit(with_workers(experiment.train, experiment.config))


def own_megabytes(pid):
    """Of a process and its workers, with shared pages counted once, and without files that are only mapped."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"Pss_Anon:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024
        return own + sum(map(own_megabytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def measure(megabytes):
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(path := Path(scratch, "chats.jsonl"), megabytes)
        settings = os.environ | {"SAMERUN_CACHE": scratch, "OMP_NUM_THREADS": "1"}
        child = subprocess.Popen([sys.executable, __file__, path], env=settings, stdout=subprocess.PIPE)
        os.set_blocking(child.stdout.fileno(), False)
        peaks = [0]
        while child.poll() is None:
            peaks += [0] * bool(child.stdout.read())  # it has gone on to the epoch
            peaks[-1] = max(peaks[-1], own_megabytes(child.pid))
            time.sleep(2)
    if child.returncode:
        sys.exit(child.returncode)
    return peaks


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(read_an_epoch(sys.argv[1]))
    if not DATA.exists():
        sys.exit(f"This needs the chats in {DATA}.")
    print("| JSON Lines | Tokenising | An epoch |\n|---|---|---|")
    for size in MEGABYTES:
        print(f"| {size:,} MB |", " | ".join(f"{peak:,.0f} MB" for peak in measure(size)), "|", flush=True)
