"""The run behind tests/project/stored_names.json. `python stored_names.py FILE` records it.

To record another commit, put its `src` on PYTHONPATH.
"""

import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import toys

import samerun as sr


def draw():
    """Whole numbers, which are the same on any processor."""
    return [
        random.randrange(999),
        int(np.random.randint(999)),
        int(torch.randint(999, ())),
        int(sr.rng().integers(999)),
    ]


def paths(tree, prefix=""):
    if not (isinstance(tree, dict) and tree) or next(iter(tree)).startswith("$"):
        return [prefix]
    return [path for name, part in tree.items() for path in paths(part, f"{prefix}/{name}")]


def record():
    """Trains in the working directory. Returns the names in its files, and what is drawn at each place."""
    drawn = {}

    def note(place):
        drawn.setdefault(place, []).append(draw())

    class Data(toys.Noisy):
        def __getitem__(self, index):
            note(f"sample {index} of {len(self)}")
            return super().__getitem__(index)

    class Optimizer(torch.optim.AdamW):
        def step(self):
            note("optimizer")
            super().step()

    def collate(samples):
        note("collate")
        return torch.utils.data.default_collate(samples)

    def step(model, batch):
        note("training step" if model.training else "evaluation step")
        return torch.nn.functional.cross_entropy(logits := model(batch[0]), batch[1]), logits, batch[1]

    model, h = toys.plain_net(), sr.handlers
    handlers = [h.Ema(), h.EarlyStopping(), h.ReduceOnPlateau(), h.SkipNonFinite(), h.RollBackOnSpike()]
    handlers += [h.Freeze("0", until=1), h.TimeLimit("1 hour"), h.LogSamples(lambda model, batch: ["a"], count=1)]
    options = {"step_fn": step, "batch_size": 4, "epochs": 2, "metrics": {"accuracy": sr.metrics.Accuracy()}}
    subject = toys.trainer("run", model, Optimizer(model.parameters()), micro=2, handlers=handlers, **options)
    for event in sr.Events:
        subject.add_event_handler(event, lambda engine, name: note(name), event.name)
    subject.fit(torch.utils.data.DataLoader(Data(4), shuffle=True, collate_fn=collate), Data(2))
    files = [Path("run/run.json"), toys.checkpoint("run", 2) / "state.json"]
    names = {file.name: sorted(paths(json.loads(file.read_text()))) for file in files}
    return {"names": names | {"metrics.jsonl": sorted(set().union(*toys.history("run")))}, "drawn": drawn}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        found = record()
    lists = (
        f' "{part}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in found[part].items())
        for part in found
    )
    Path(sys.argv[1]).write_text("{\n" + "\n },\n".join(lists) + "\n }\n}\n")
