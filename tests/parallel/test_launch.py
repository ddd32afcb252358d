"""Starting many processes: by --procs, by torchrun, and from SLURM's variables."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tagging
import torch
import toys
from processes import KILLED, Child, command, forked, refuse, start_command, succeed, wait_until
from ranks import free_port, on_ranks, runtime
from torch.distributed.run import main as torchrun

import samerun as sr
from samerun.parallel.devices import gpu_for
from samerun.parallel.place import Place, first_host

EXAMPLES = Path(__file__).parents[2] / "examples"

RECIPE = """
import os, signal, time
from pathlib import Path
import torch, toys
import samerun as sr

class Faults:
    def attach(self, trainer):
        trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, self.strike)

    def strike(self, trainer):
        for orders in Path().glob(f"rank-{sr.rank()}-step-{trainer.state.iteration}"):
            action = orders.read_text()
            orders.unlink()
            exec(action)

def build(config):
    if not Path("cache").exists():
        time.sleep(0.2)
        with Path("cache").open("a") as cache:
            cache.write(f"made by rank {sr.rank()}")
    print("building")
    data = toys.points(40, dtype=torch.float64)
    return dict(model=toys.plain_net(torch.float64), train=data, valid=data, loss_fn=torch.nn.CrossEntropyLoss(),
                handlers=[Faults()])
"""
TRAIN = ["train", "recipe.py:build", "train.batch_size=8", "train.epochs=2", "checkpoints.every=2"]
KILL = "toys.wait_for_the_disk(); os.kill(os.getpid(), signal.SIGKILL)"
LINGER = "Path('lingering').write_text(str(os.getpid()))\nwhile not trainer.should_interrupt: time.sleep(0.01)"


@pytest.fixture(autouse=True)
def _recipe(_in_scratch_folder, monkeypatch):
    Path("recipe.py").write_text(RECIPE)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"))


def order(rank, step, action):
    Path(f"rank-{rank}-step-{step}").write_text(action)


def first_steps(run):
    return [start["step"] for start in toys.record(run)["starts"]]


def start_torchrun(*words):
    return Child(torchrun, ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", *map(str, words)])


def test_procs_gives_the_run_of_one_process_and_says_everything_once():
    many = succeed(*TRAIN, "runtime.shard=true", "--procs", 3)
    succeed(*TRAIN, "run_dir=one")
    tagging.assert_close(toys.weights("runs/latest"), toys.weights("one"))
    assert [(many.out + many.err).count(text) for text in ("building", "Finished at", "Try next")] == [1, 1, 1]
    assert Path("cache").read_text() == "made by rank 0"
    assert all(f"[rank {rank}]" in Path("runs/latest/train.log").read_text() for rank in range(3))
    assert not list(Path("runs/latest").glob(".mark*"))


def test_a_tensor_parallel_run_opens_on_one_process():
    plan = ["runtime.tensor_parallel=2", "runtime.tensor_plan={'0': colwise, '3': rowwise}", "model.hidden=[16]"]
    succeed("train", "classify", "train.epochs=1", *plan, "--procs", 2)
    loss = succeed("evaluate", "runs/latest", "--json").json()["loss"]
    assert loss == pytest.approx(toys.curve("runs/latest", "valid/loss")[-1], rel=1e-5)


@pytest.mark.parametrize("mistake", ["train.epoch=3", "runtime.tensor_parallel=3", "checkpoints.best=lost"])
def test_a_mistake_is_shown_once_and_not_tried_again(mistake):
    message = refuse(*TRAIN, mistake, "--procs", 2, "--max-restarts", 2)
    assert (message.count("Error:"), "Starting all ranks again" in message) == (1, False), message


def test_an_exception_shows_that_ranks_traceback_first_and_no_other():
    order(2, 3, "1 / 0")
    outcome = command(*TRAIN, "--procs", 3)
    assert (outcome.code, outcome.err.count("Traceback")) == (1, 1)
    assert outcome.err.index("ZeroDivisionError: division by zero") < outcome.err.index("Rank 2 failed")


def test_an_exception_that_every_rank_raises_shows_one_traceback():
    Path("broken.py").write_text(
        "import toys\n"
        "def build(config):\n"
        "    return {'model': toys.plain_net(), 'train': toys.points(200), 'step_fn': lambda model, batch: 1 / 0}\n"
    )
    outcome = command("train", "broken:build", "--procs", 3)
    assert (outcome.code, outcome.err.count("Traceback")) == (1, 1), outcome.err
    assert "lambda model, batch: 1 / 0" in outcome.err


def test_with_restarts_a_killed_rank_costs_only_the_steps_since_the_last_checkpoint():
    succeed(*TRAIN, "run_dir=whole", "--procs", 3)
    order(1, 5, KILL)
    order(0, 9, KILL)
    outcome = succeed(*TRAIN, "run_dir=cut", "--procs", 3, "--max-restarts", 2, "--fresh")
    assert "Rank 1 was killed by SIGKILL" in outcome.err
    assert first_steps("cut") == [0, 4, 8]
    toys.assert_same_run("cut", "whole")


def test_without_restarts_a_killed_rank_ends_the_command():
    order(1, 3, KILL)
    assert command(*TRAIN, "--procs", 2).code == 128 + signal.SIGKILL


@pytest.mark.parametrize(("number", "send"), [(signal.SIGUSR1, os.kill), (signal.SIGINT, os.killpg)])
def test_a_signal_to_the_launcher_or_a_ctrl_c_pauses_the_run_and_nothing_restarts_it(number, send):
    order(0, 3, LINGER)
    launcher = start_command(*TRAIN, "run_dir=run", "--procs", 2, "--max-restarts", 1)
    wait_until(Path("lingering").exists)
    send(launcher.pid, number)
    assert launcher.wait().code == 128 + number
    assert (toys.record("run")["status"], toys.saved_steps("run")[-1], first_steps("run")) == ("paused", 3, [0])


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


@pytest.mark.parametrize("launcher", ["ours", pytest.param("torchrun", marks=pytest.mark.long)])
def test_ranks_die_with_their_launcher(launcher):
    order(1, 3, LINGER)
    words = [*TRAIN, "run_dir=run"]
    child = start_command(*words, "--procs", 2) if launcher == "ours" else start_torchrun("-m", "samerun", *words)
    wait_until(lambda: Path("lingering").exists() and Path("lingering").read_text())
    ranks = [toys.record("run")["starts"][0]["pid"], int(Path("lingering").read_text())]
    os.kill(child.pid, signal.SIGKILL)
    assert child.wait().code == KILLED
    wait_until(lambda: all(map(is_gone, ranks)))


@pytest.mark.long
def test_torchrun_restarts_a_killed_rank_to_the_same_bits():
    succeed(*TRAIN, "run_dir=whole", "--procs", 2)
    order(1, 5, KILL)
    outcome = start_torchrun("--max-restarts=1", "-m", "samerun", *TRAIN, "run_dir=cut", "--fresh").wait()
    assert outcome.code == 0, outcome.err
    assert first_steps("cut") == [0, 4]
    toys.assert_same_run("cut", "whole")


@pytest.mark.long
def test_the_example_script_gives_the_same_run_under_torchrun():
    script = EXAMPLES / "many_processes.py"
    alone = forked(runpy.run_path, str(script))
    Path("runs").rename("alone")
    together = start_torchrun(script).wait()
    assert (together.code, together.out) == (0, alone.out), together.err
    assert float(alone.out.split()[-1]) > 0.9
    tagging.assert_close(toys.weights("runs/many-processes"), toys.weights("alone/many-processes"))


def test_slurms_variables_are_enough_to_find_the_other_ranks():
    port = free_port()

    def variables(rank):
        step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": port}
        return {"SLURM_PROCID": rank, "SLURM_LOCALID": 0, **step}

    def work():
        tagging.trainer(runtime("ddp2"), "run").fit(tagging.in_order(tagging.sentences(22)))
        return sr.rank()

    assert on_ranks(2, work, variables) == [0, 1]
    tagging.assert_close(toys.weights("run"), dict(tagging.by_hand(tagging.sentences(22))[0]))


def test_the_one_process_of_a_batch_script_trains_alone(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert toys.trainer().fit(toys.points(8)).status == "finished"


SHOW_SIZE = f"{sys.executable} -c 'from samerun.parallel.place import Place; print(Place.of_this_process().size)'"
# What SLURM 22.05 sets for the first task of `srun -n 4 --pty bash`, and also for that of `srun -n 4` typed into it.
PTY_STEP = {"JOB_NAME": "bash", "NTASKS": "4", "STEP_NUM_TASKS": "4", "PROCID": "0", "PTY_PORT": "39407"}


@pytest.mark.parametrize(
    ("words", "is_pty", "changes", "size"),
    [
        pytest.param([], True, {}, 1, id="typed into srun --pty bash"),
        pytest.param([], True, {"JOB_NAME": "debug"}, 1, id="typed into srun -J debug --pty bash"),
        pytest.param([], True, {"JOB_NAME": "interactive", "STEP_NUM_TASKS": "1"}, 1, id="typed into salloc"),
        pytest.param(["script.sh"], True, {}, 4, id="srun --pty bash script.sh"),
        pytest.param(["script.sh"], False, {}, 4, id="srun typed into srun --pty bash"),
        pytest.param(["-m", "script.sh"], False, {"JOB_NAME": "interactive"}, 4, id="job control, from salloc"),
        pytest.param(["script.sh"], False, {"PTY_PORT": None}, 4, id="srun bash script.sh"),
    ],
)
def test_only_a_command_typed_into_slurms_interactive_shell_runs_alone(words, is_pty, changes, size):
    variables = {f"SLURM_{name}": value for name, value in (PTY_STEP | changes).items() if value}
    Path("script.sh").write_text(f"export SLURM_TASK_PID=$$; {SHOW_SIZE} > size; exit\n")
    keyboard, terminal = os.openpty()
    os.write(keyboard, Path("script.sh").read_bytes())
    subprocess.run(
        ["bash", "--norc", "--noediting", *words],
        env=os.environ | variables | {"HISTFILE": "", "PYTHONPATH": str(Path(sr.__file__).parents[1])},
        preexec_fn=lambda: os.login_tty(terminal) if is_pty else os.setpgid(0, 0),
        timeout=60,
        check=True,
    )
    os.close(keyboard), os.close(terminal)
    assert int(Path("size").read_text()) == size


@pytest.mark.parametrize(("job", "rank", "size"), [("bash", 0, 1), ("bash", 1, 4), ("interactive", 0, 4)])
def test_where_slurms_task_cannot_be_seen_the_name_of_the_job_decides(job, rank, size, monkeypatch):
    for name, value in (PTY_STEP | {"JOB_NAME": job, "PROCID": rank, "TASK_PID": 2**30}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert Place.of_this_process().size == size


@pytest.mark.parametrize(("job", "size"), [("bash", 1), ("interactive", 1), ("samerun", 4)])
def test_where_only_some_of_slurms_variables_are_passed_on_lightnings_rule_decides(job, size, monkeypatch):
    for name, value in {"JOB_NAME": job, "PROCID": 0, "NTASKS": 4, "STEP_NUM_TASKS": 4}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert Place.of_this_process().size == size


def test_a_process_group_of_the_users_own_is_used(tmp_path):
    def work():
        store = torch.distributed.FileStore(str(tmp_path / "store"), 2)
        torch.distributed.init_process_group("gloo", store=store, rank=int(os.environ["MINE"]), world_size=2)
        return sr.rank(), tagging.trainer(runtime("fsdp2")).fit(tagging.sentences(8)).metrics["train/loss"]

    first, second = on_ranks(2, work, lambda rank: {"MINE": rank})
    assert (first[0], second) == (0, (1, first[1]))


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"WORLD_SIZE": "2"}, "RANK is not set"), ({"WORLD_SIZE": "2", "RANK": "0"}, "no MASTER_ADDR or MASTER_PORT")],
)
def test_half_a_launch_is_refused(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refuse(*TRAIN)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu1", "gpu1"), ("a,b", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("rack[1,3]-n[08-10].ib", "rack1-n08.ib")],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_each_process_gets_a_gpu_of_its_own():
    assert [gpu_for(Place(5, 8, 1, 4), 4), gpu_for(Place(5, 8, 1), 4), gpu_for(Place(5, 8, 1), 1)] == [1, 1, 0]
    with pytest.raises(sr.ConfigError, match="2 processes and 1 GPU,"):
        gpu_for(Place(0, 2, 0, 2), 1)


@pytest.mark.parametrize(
    ("action", "is_requeued"), [("os.kill(os.getpid(), signal.SIGUSR1)", True), ("1 / 0", False), ("pass", False)]
)
@pytest.mark.long
def test_the_slurm_example_requeues_only_a_paused_run(action, is_requeued):
    order(0, 3, action)
    for name, body in {"srun": 'exec "$@"', "scontrol": 'echo "$@" > asked'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    script = ["bash", EXAMPLES / "slurm.sbatch", *TRAIN[1:], "run_dir=run"]
    done = subprocess.run(script, env=os.environ | {"PATH": path, "SLURM_JOB_ID": "7"}, capture_output=True)
    assert done.returncode == (action == "1 / 0"), done.stderr
    assert [file.read_text() for file in Path().glob("asked")] == ["requeue 7\n"] * is_requeued
    assert (json.loads(Path("run/run.json").read_text())["status"] == "paused") == is_requeued
