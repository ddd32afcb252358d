"""Real child processes, forked so that they need not import torch again."""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass

from samerun.cli.main import main

KILLED = -signal.SIGKILL


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


class Child:
    """Runs a function in a process group of its own."""

    def __init__(self, function, *args, **kwargs):
        self._files = [tempfile.TemporaryFile("w+", encoding="utf-8") for _ in range(2)]  # noqa: SIM115
        self.pid = os.fork()
        if self.pid == 0:
            self._be_the_child(lambda: function(*args, **kwargs))

    def _be_the_child(self, work):
        code = 1
        try:
            gc.freeze()  # or a collection would copy most of the parent's pages
            os.setsid()
            for descriptor, file in enumerate(self._files, 1):
                os.dup2(file.fileno(), descriptor)
            sys.stdout, sys.stderr = (open(n, "w", buffering=1, encoding="utf-8", closefd=False) for n in (1, 2))  # noqa: SIM115
            logging.getLogger().handlers.clear()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work()
            code = 0
        except SystemExit as leaving:
            code = leaving.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def wait(self, seconds=120):
        ended = []

        def has_ended():
            ended[:] = os.waitpid(self.pid, os.WNOHANG)
            return ended[0] != 0

        try:
            wait_until(has_ended, seconds)
            if os.WIFSIGNALED(ended[1]):
                wait_until(lambda: not survivors(self.pid), 20)  # loader workers must not outlive a kill
        except TimeoutError:
            os.killpg(self.pid, signal.SIGKILL)
            raise
        texts = []
        for file in self._files:
            with file:
                file.seek(0)
                texts.append(file.read())
        return Outcome(os.waitstatus_to_exitcode(ended[1]), *texts)


def forked(function, *args, **kwargs):
    return Child(function, *args, **kwargs).wait()


def start_command(*words):
    def run():
        sys.argv = ["samerun", *map(str, words)]
        main()

    return Child(run)


def command(*words):
    return start_command(*words).wait()


def succeed(*words):
    outcome = command(*words)
    assert outcome.code == 0, outcome.err
    return outcome


def refuse(*words):
    """The message of a command that must fail as a user's mistake does."""
    outcome = command(*words)
    assert outcome.code == 2, outcome.out + outcome.err
    assert "Traceback" not in outcome.err
    return outcome.err


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)


def survivors(group):
    """The processes of a group that still run. An orphan that nobody has reaped yet counts as gone."""
    listing = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return [stat for pgid, stat in map(str.split, listing.splitlines()) if int(pgid) == group and stat[0] != "Z"]
