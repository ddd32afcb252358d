"""This process's rank and world size, from the environment that torchrun, srun or our launcher sets."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass

from samerun.base.errors import ConfigError

STORE_FILE = "SAMERUN_STORE_FILE"
RESTART_COUNT = "SAMERUN_RESTART_COUNT"

_FIRST_PORT, _PORTS = 20_000, 12_000  # below the range from which Linux takes ports for outgoing connections
_SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh")


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None  # known only if the launcher leaves all of the host's GPUs visible

    @classmethod
    def of_this_process(cls) -> "Place":
        size, local_rank = _number("WORLD_SIZE"), _number("LOCAL_RANK")
        if size is not None and size > 1:
            if (rank := _number("RANK")) is None:
                raise ConfigError(
                    f"WORLD_SIZE is {size}, but RANK is not set. Start it with torchrun, or unset WORLD_SIZE."
                )
            return cls(rank, size, rank if local_rank is None else local_rank, _number("LOCAL_WORLD_SIZE"))
        # Not SLURM_NTASKS, which the one process of a batch script has too.
        if size is None and (tasks := _number("SLURM_STEP_NUM_TASKS") or 1) > 1 and not _is_typed_into_srun():
            return cls(_number("SLURM_PROCID") or 0, tasks, _number("SLURM_LOCALID") or 0)
        return cls()


def rank() -> int:
    """This process's number among those of the run. It is 0 if there is just one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return Place.of_this_process().rank


def is_restart() -> bool:
    """Whether a launcher or a scheduler, and not the user, has started this command again."""
    return any(map(_number, (RESTART_COUNT, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")))


def set_master_address() -> None:
    """Set MASTER_ADDR and MASTER_PORT from SLURM's variables, unless they are set already."""
    if hosts := os.environ.get("SLURM_STEP_NODELIST"):
        step = (_number("SLURM_JOB_ID") or 0) * 101 + (_number("SLURM_STEP_ID") or 0)
        os.environ.setdefault("MASTER_ADDR", first_host(hosts))
        os.environ.setdefault("MASTER_PORT", str(_FIRST_PORT + step % _PORTS))
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(
            f"This process is one of several, but has no {' or '.join(missing)} to reach rank 0. "
            "Start the processes with torchrun or srun, or name the host of rank 0 and a free port there."
        )


def first_host(hosts: str) -> str:
    """`gpu[07-09,12],cpu3` starts with `gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _is_typed_into_srun() -> bool:
    """Whether this was started at the prompt of `srun -n N --pty bash`, so that no other task runs it.

    Variables cannot tell: a real `srun` from that prompt, or from salloc's, inherits the job's name and SLURM_PTY_PORT.
    """
    task = _number("SLURM_TASK_PID")
    if _number("SLURM_PROCID") or (task and "SLURM_PTY_PORT" not in os.environ):
        return False
    with suppress(OSError):
        if task:
            has_terminal = os.getsid(task) == task  # only a task that was given the terminal leads a session
            # An interactive shell puts each command in a new process group, and a script does not.
            return has_terminal and (os.getpgid(task) != os.getpgrp() or hasattr(sys, "ps1"))
    # The task cannot be seen, as from some containers. srun names a job after its command, which Lightning goes by.
    return os.environ.get("SLURM_JOB_NAME") in (_SHELLS if task else (*_SHELLS, "interactive"))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ConfigError(f"The environment has {name}={text!r}, which must be a whole number.") from None
