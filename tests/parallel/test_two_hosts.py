"""Two hosts, made from network namespaces, train together or fail to. `make test-hosts` runs this."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import tagging
import toys
from processes import wait_until

pytestmark = pytest.mark.hosts

SCRIPT = """
import sys, time
from pathlib import Path
import tagging, toys
import samerun as sr

def wait_for_the_cut():
    if sys.argv[1] == "cut" and not Path("cut off").exists():
        Path("ready").touch()
        while not Path("cut off").exists():
            time.sleep(0.1)

runtime = sr.Runtime(device="cpu", micro_batch_size=2, shard=True, timeout="15 seconds")
trainer = tagging.trainer(runtime, sys.argv[1], tagging.tagger(0.2), epochs=4, checkpoints=sr.Checkpoints(every=3))
toys.at_step(trainer, 8, wait_for_the_cut).fit(tagging.sentences(22), tagging.sentences(9, 1))
"""
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture
def hosts():
    if shutil.which("ip") is None or os.geteuid() != 0:
        pytest.skip("making network namespaces needs root, and iproute2")
    names = [f"samerun-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as undo:
        for name in names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
        ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def torchrun(host, number, undo):
    options = {
        "nnodes": "1:2",
        "nproc-per-node": 2,
        "max-restarts": 3,
        "local-addr": ADDRESSES[number],
        "rdzv-id": "test",
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"{ADDRESSES[0]}:29400",
        "rdzv-conf": f"is_host={int(number == 0)},last_call_timeout=15",
    }
    words = [sys.executable, "-m", "torch.distributed.run", *(f"--{name}={value}" for name, value in options.items())]
    output = undo.enter_context(Path(f"host-{number}.log").open("w"))  # noqa: SIM115
    command = ["ip", "netns", "exec", host, *words, "script.py", "cut"]
    agent = undo.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
    undo.callback(agent.kill)
    return agent


def test_the_run_finishes_with_the_same_result_when_one_of_two_hosts_is_cut_off(hosts, monkeypatch):
    Path("script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"))
    subprocess.run([sys.executable, "script.py", "whole"], check=True)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wire")
    with ExitStack() as undo:
        first, _ = (torchrun(host, number, undo) for number, host in enumerate(hosts))
        wait_until(lambda: Path("ready").exists() and 6 in toys.saved_steps("cut"), 300)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        Path("cut off").touch()
        assert first.wait(400) == 0, Path("host-0.log").read_text()
    assert "Ranks 2, 3 have kept the others waiting" in Path("host-0.log").read_text()
    starts = toys.record("cut")["starts"]
    assert [(start["layout"]["processes"], start["step"]) for start in starts] == [(4, 0), (2, 6)]
    tagging.assert_close(toys.weights("cut"), toys.weights("whole"))
    tagging.assert_close(toys.history("cut"), toys.history("whole"))


def test_hosts_whose_gloo_listens_on_loopback_are_told_to_name_the_interface(hosts):
    """As when a host's name resolves to 127.0.1.1, which is Debian's default."""
    script = "from samerun.parallel import gloo, world; gloo._CONNECT_SECONDS = 2; world.join()"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29400", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as undo:
        ranks = []
        for rank, host in enumerate(hosts):
            words = ["ip", "netns", "exec", host, sys.executable, "-c", script]
            variables = os.environ | shared | {"RANK": str(rank)}
            ranks.append(undo.enter_context(subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True)))
            undo.callback(ranks[-1].kill)
        for process in ranks:
            assert "set GLOO_SOCKET_IFNAME" in process.communicate(timeout=90)[1]
