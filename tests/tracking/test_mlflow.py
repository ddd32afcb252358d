"""MLflow, with a real server that these tests start on this machine."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import toys
from processes import forked, succeed, wait_until
from ranks import free_port

import samerun as sr
from samerun.cli.main import main

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def with_server(test):
    return pytest.mark.long(pytest.mark.xdist_group("mlflow")(test))


class Server:
    """Read through its REST interface, since MLflow's client starts threads and the tests fork."""

    def __init__(self, port):
        self.uri = f"http://127.0.0.1:{port}"

    def ask(self, route, body=None, **query):
        url = f"{self.uri}/api/2.0/mlflow/{route}?{urllib.parse.urlencode(query)}"
        request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def is_up(self):
        with suppress(OSError):
            return self.runs("Default") == []

    def runs(self, experiment):
        """From the oldest."""
        number = self.ask("experiments/get-by-name", experiment_name=experiment)["experiment"]["experiment_id"]
        return self.ask("runs/search", {"experiment_ids": [number]}).get("runs", [])[::-1]

    def curve(self, run, name):
        points = self.ask("metrics/get-history", run_id=run["info"]["run_id"], metric_key=name, max_results=9999)
        return sorted((point["step"], point["value"]) for point in points.get("metrics", []))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    words = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///runs.db", "--workers", "1"]
    folder, found = tmp_path_factory.mktemp("mlflow"), Server(port)
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*words, "--port", str(port)], cwd=folder, env=os.environ | QUIET, stdout=log, stderr=log, process_group=0
        )
    try:
        wait_until(found.is_up, 120)
        yield found
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


def true_curve(name):
    return [(line["step"], line[name]) for line in toys.history("run") if name in line]


def finish(make, **options):
    outcome = forked(lambda: make().fit(TRAIN, VALID, **options))
    assert outcome.code == 0, outcome.err
    return outcome


@with_server
def test_a_run_that_is_killed_and_paused_stays_one_mlflow_run_with_each_step_once(server):
    def make():
        subject = toys.trainer("run", handlers=[sr.handlers.MLflow("resumed", tracking_uri=server.uri)], every=5)
        subject.add_event_handler(sr.Events.EVALUATION_COMPLETED, lambda: [sr.log("reply", "hi"), sr.log("a|b", 2)])
        return subject

    for step in (3, 9, 9):  # before any checkpoint, and twice after the same one
        toys.fit_until_killed(make, step, TRAIN, VALID)
    finish(lambda: toys.paused_at(make(), 12))
    assert server.runs("resumed")[0]["info"]["status"] == "KILLED"
    assert "gets it as 'a_b'" in finish(make).err
    finish(make)
    (run,) = server.runs("resumed")
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "run")
    assert [step for step, _ in server.curve(run, "train/loss")] == list(range(1, 16))
    for name in ("train/loss", "valid/loss", "lr"):
        assert server.curve(run, name) == true_curve(name)
    assert {"key": "batch_size", "value": "8"} in run["data"]["params"]
    samples = server.ask("artifacts/list", run_id=run["info"]["run_id"], path="samples/step-00000010")
    assert [each["path"] for each in samples["files"]] == ["samples/step-00000010/reply.txt"]


@with_server
def test_a_tracker_that_is_added_late_gets_all_and_going_back_starts_a_new_run(server):
    def make(**options):
        handlers = [sr.handlers.MLflow("rewound", tracking_uri=server.uri)]
        return toys.trainer("run", handlers=handlers, checkpoints=sr.Checkpoints(every=3, keep=9), **options)

    finish(lambda: toys.paused_at(toys.trainer("run", checkpoints=sr.Checkpoints(every=3, keep=9)), 7))
    finish(make)
    assert server.curve(server.runs("rewound")[0], "train/loss") == (first := true_curve("train/loss"))
    finish(lambda: make(lr=0.5), resume_from=toys.checkpoint("run", 6), accept_changes=True)
    old, new = server.runs("rewound")
    assert server.curve(old, "train/loss") == first != true_curve("train/loss") == server.curve(new, "train/loss")


@with_server
def test_a_config_switches_it_on_for_several_processes(server):
    own = [f"trackers.mlflow.tracking_uri={server.uri}", "trackers.mlflow.experiment=cli", "trackers.mlflow.tags.a=b"]
    words = ["train", "classify", "train.steps=4", "run_dir=run", "handlers.log_samples=true", *own]
    succeed(*words, "--procs", 2)
    succeed(*words, "train.steps=6", "--accept-changes")
    (run,) = server.runs("cli")
    assert server.curve(run, "valid/accuracy") == true_curve("valid/accuracy")
    assert server.curve(run, "train/loss") == true_curve("train/loss")
    assert {"key": "train.steps", "value": "4"} in run["data"]["params"]
    for tag in ({"key": "a", "value": "b"}, {"key": "changed.train.steps", "value": "6"}):
        assert tag in run["data"]["tags"]


@with_server
def test_a_server_that_is_down_costs_a_warning_and_is_caught_up_later(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = [sr.handlers.MLflow("late", tracking_uri=f"http://127.0.0.1:{closed.getsockname()[1]}")]
        assert "MLflow" in finish(lambda: toys.paused_at(toys.trainer("run", handlers=down), 7)).err
    finish(lambda: toys.trainer("run", handlers=[sr.handlers.MLflow("late", tracking_uri=server.uri)]))
    assert server.curve(server.runs("late")[0], "train/loss") == true_curve("train/loss")


def test_without_mlflow_the_error_has_the_pip_line_and_nothing_starts():
    def without():
        sys.modules["mlflow"], sys.argv = None, ["samerun", "train", "classify", "trackers.mlflow=true"]
        main()

    assert 'pip install "samerun[mlflow]"' in forked(without).err
    assert not Path("runs").exists()


def test_a_run_opens_on_a_machine_that_lacks_its_trackers(monkeypatch):
    succeed("train", "classify", "train.steps=2", "run_dir=run")
    expected, config = succeed("evaluate", "run", "--json").json(), Path("run/config.yaml")
    tracked = config.read_text().replace("wandb: null", "wandb: {}").replace("mlflow: null", "mlflow: {}")
    assert tracked.count(": {}") == config.read_text().count(": {}") + 2
    config.write_text(tracked)
    for name in ("wandb", "mlflow"):
        monkeypatch.setitem(sys.modules, name, None)
    assert succeed("evaluate", "run", "--json").json() == expected
