"""What `run.json` says about each start."""

import os
import platform
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from typing import Any

_LIBRARIES = ("samerun", "torch", "numpy", "safetensors", "transformers", "datasets")


def this_start() -> dict[str, Any]:
    versions = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {
        "id": uuid.uuid4().hex[:12],
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "pid": os.getpid(),
        "versions": {"python": platform.python_version(), **versions},
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    """The working directory's commit, with `-dirty` after it if tracked files have changed."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    is_dirty = any(not line.startswith(b"#") for line in lines)
    return lines[0].split()[-1].decode() + ("-dirty" if is_dirty else "")
