"""Real ranks over gloo, forked from a process that has imported torch already."""

import os
import pickle
import signal
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from processes import Child

import samerun as sr
from samerun.parallel import replicated

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

# Each is a number of processes, and the options of Runtime. A replicated model's gradients take one of two routes:
# "sum" is our direct sum, for models that fit in one bucket, and "ddp" is torch's DDP, for all larger ones.
LAYOUTS = {
    "one": (1, {}),
    "sum2": (2, {}),
    "sum3": (3, {}),
    "ddp2": (2, {}),
    "ddp3": (3, {}),
    "fsdp2": (2, {"shard": True}),
    "fsdp3": (3, {"shard": True}),
    "hybrid4": (4, {"shard_size": 2}),
    "tensor2": (2, {"tensor_parallel": 2, "tensor_plan": PLAN}),
    "tensor3": (3, {"tensor_parallel": 3, "tensor_plan": PLAN}),
    "tensor2-fsdp2": (4, {"tensor_parallel": 2, "tensor_plan": PLAN, "shard": True}),
    "tensor2-ddp2": (4, {"tensor_parallel": 2, "tensor_plan": PLAN}),  # FSDP replicates here
}
_ONE_BUCKET = replicated.ONE_BUCKET


def runtime(layout, **options):
    """Also chooses the route of the gradients in this process, until the next call."""
    replicated.ONE_BUCKET = 0 if layout.startswith("ddp") else _ONE_BUCKET
    return sr.Runtime(**({"device": "cpu", "timeout": "60 seconds"} | LAYOUTS[layout][1] | options))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """Runs `work()` in each of `count` processes. `variables(rank)` may give their environment instead."""

    def __init__(self, count, work, variables=None):
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)

        def be(rank):
            usual = {"RANK": rank, "WORLD_SIZE": count, "SAMERUN_STORE_FILE": scratch / "store"}
            os.environ.update({name: str(value) for name, value in (variables(rank) if variables else usual).items()})
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if "lo" in dict(socket.if_nameindex()).values() else "lo0"
            (scratch / f"{rank}.result").write_bytes(pickle.dumps(work()))

        self.children = [Child(be, rank) for rank in range(count)]

    def wait(self, seconds=120):
        try:
            return [child.wait(seconds) for child in self.children]
        except TimeoutError:
            for child in self.children:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            raise

    def results(self):
        outcomes = self.wait()
        assert not any(outcome.code for outcome in outcomes), "\n".join(outcome.err for outcome in outcomes)
        with self._scratch as scratch:
            return [pickle.loads(Path(scratch, f"{rank}.result").read_bytes()) for rank in range(len(outcomes))]


def on_ranks(count, work, variables=None):
    """What `work()` returns on each rank."""
    return Ranks(count, work, variables).results()


def on_layout(layout, work):
    return on_ranks(LAYOUTS[layout][0], work)


def on_each_layout(work, layouts=LAYOUTS):
    """`work(layout)` by layout and rank. Layouts with the same number of processes share one launch."""
    results = {}
    for count in sorted({LAYOUTS[layout][0] for layout in layouts}):
        chosen = [layout for layout in layouts if LAYOUTS[layout][0] == count]
        by_rank = on_ranks(count, lambda chosen=chosen: [work(layout) for layout in chosen])
        results |= dict(zip(chosen, zip(*by_rank, strict=True), strict=True))
    return results
