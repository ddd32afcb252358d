"""Messages during a run: to the terminal, and with the user's own logging and warnings to `train.log`."""

import fcntl
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.base.files import writing

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with terminal control characters escaped."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def to_terminal(level: str, rank: int = 0) -> Iterator[None]:
    """Show samerun's messages from `level` up, unless the user's own logging is there to show them.

    A rank other than 0 shows only errors, and logs only warnings and errors, since the rest repeats rank 0's.
    """
    level = "error" if rank else level
    ours, root = logging.getLogger("samerun"), logging.getLogger()
    with ExitStack() as undo:
        undo.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.WARNING if rank else min(logging.getLevelNamesMapping()[level.upper()], logging.INFO))
        if outer := next((handler for handler in root.handlers if isinstance(handler, _Terminal)), None):
            undo.callback(outer.setLevel, outer.level)
            outer.setLevel(level.upper())
        elif not any(map(_writes_to_terminal, root.handlers)):
            undo.callback(root.setLevel, root.level)
            root.setLevel(min(root.level, logging.INFO))  # lets the user's own lines reach train.log
            undo.enter_context(_installed(_Terminal(level.upper())))
        yield


@contextmanager
def to_file(path: Path, rank: int, first_line: str) -> Iterator[None]:
    with writing(path):
        handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter(f"%(asctime)s [rank {rank}] %(levelname)s %(name)s: %(message)s"))
    handler.handle(logging.LogRecord("samerun", logging.INFO, "", 0, first_line, None, None))
    show = warnings.showwarning

    def log_and_show(message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
        text = f"{category.__name__}: {message}"
        handler.handle(logging.LogRecord("py.warnings", logging.WARNING, "", 0, text, None, None))
        if rank == 0:
            show(message, category, *rest, **options)

    warnings.showwarning = log_and_show
    try:
        with _installed(handler):
            yield
    except Exception as error:
        details = (type(error), error, error.__traceback__)
        handler.handle(logging.LogRecord("samerun", logging.ERROR, "", 0, "The run stopped.", None, details))
        raise
    finally:
        warnings.showwarning = show
        with suppress(OSError):
            handler.close()


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if is_warning or record.name.partition(".")[0] == "samerun":
            prefix = f"{record.levelname.capitalize()}: " if is_warning else ""
            with suppress(OSError):  # a closed terminal is no reason to stop training
                # sys.stderr is looked up each time, since the progress bar replaces it.
                sys.stderr.write(printable(prefix + self.format(record)) + "\n")


class _File(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(super().format(record))
        return text.replace("\n", "\n" + text[: text.index("]") + 1] + "   ")  # every line carries its rank

    def emit(self, record: logging.LogRecord) -> None:
        """Under a lock, since hosts that append to one file over NFS would overwrite each other's lines."""
        stream = self.stream
        if stream is not None:
            with suppress(OSError):
                fcntl.lockf(stream, fcntl.LOCK_EX)
            super().emit(record)
            with suppress(OSError):
                fcntl.lockf(stream, fcntl.LOCK_UN)

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk is reported once, by the trainer
            super().handleError(record)


@contextmanager
def _installed(handler: logging.Handler) -> Iterator[None]:
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def _writes_to_terminal(handler: logging.Handler) -> bool:
    is_rich = hasattr(handler, "console")
    return is_rich or getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
