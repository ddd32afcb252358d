"""Answering a file of prompts. Replies are appended in order, so a job that is stopped goes on from its last line."""

import fcntl
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError, listing
from samerun.base.files import write_text, writing
from samerun.experiments.writer import Writer
from samerun.parallel.world import join, rank_zero_first
from samerun.readers import changes, progress
from samerun.recipes.language.generation import generate
from samerun.recipes.language.group_store import Groups
from samerun.recipes.language.groups import Group
from samerun.recipes.language.policy import loader
from samerun.recipes.language.prompts import Prompts
from samerun.training.weight_checks import digest_of

logger = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4  # on each process. They are sorted by length together, and written together.
_NEW = "completion"


def answer(writer: Writer, data: Path, out: Path) -> None:
    config, peers = writer.config, join().peers
    encoders = writer.encoder(is_plain=False), writer.encoder(is_plain=True)
    source = Prompts(config.data, encoders, config.sampling.max_tokens).source(config.runtime.workers)
    with rank_zero_first(), progress.shown("Reading the prompts"), changes.recording() as noted:
        prompts = source.read([data], "train")
    changes.warn(noted)
    job = {"the prompts": prompts.fingerprint, "the model": [digest_of(writer.model), writer.preprocessing]}
    job |= {f"sampling.{key}": value for key, value in config.sampling}
    cut_off = renamed = 0
    with ExitStack() as stack:
        if done := peers.from_first("the output file", lambda: _lines_kept(out, job, stack)):
            logger.info("%s has %d of the %d replies already.", out, done, len(prompts))
        for window in _answered(writer, prompts, done):
            cut_off += sum(each.more["is_cut_off"] for each in window)
            renamed += sum(_NEW in each.more["fields"] for each in window)
            if peers.rank == 0:
                with writing(out), out.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(_line(each, encoders[0].tokenizers.reply) for each in window)
    if cut_off:
        logger.warning("%d of the new replies were cut off, at sampling.max_tokens or the model's limit.", cut_off)
    if renamed:
        logger.warning('%d records had a "%s" of their own, which is kept as "original_%s".', renamed, _NEW, _NEW)


def _answered(writer: Writer, prompts: Groups, done: int) -> Iterator[list[Group]]:
    """From `done` on, a window at a time. Each is made whole, so that stopping does not change the batches."""
    sampling, processes, total = writer.config.sampling, join().peers.size, len(prompts)
    size = _BATCHES_AT_ONCE * writer.batch_size * processes

    def step(model: Any, batch: Sequence[Group]) -> list[Group]:
        keys = [(sampling.seed or 0, "generate", each.index) for each in batch]
        replies = generate(model, [each.prompt for each in batch], sampling, keys)
        activity.done = min(activity.done + len(batch) * processes, total)
        return [each.with_replies([tokens], is_cut_off=cut) for each, (tokens, cut) in zip(batch, replies, strict=True)]

    with progress.shown("Generating"), progress.doing("Generating", "prompts", total) as activity:
        for start in range(done - done % size, total, size) if done < total else ():
            activity.done = start
            window = [prompts[index] for index in range(start, min(start + size, total))]
            found = writer.trainer.predict(loader(sorted(window, key=lambda each: -len(each.prompt))), step)
            yield sorted((each for each in found if each.index >= done), key=lambda each: each.index)


def _line(group: Group, tokenizer: Any) -> str:
    fields, free_name = group.more["fields"], _NEW
    while free_name in fields:
        free_name = f"original_{free_name}"
    record = {free_name if key == _NEW else key: value for key, value in fields.items()}
    record[_NEW] = tokenizer.decode(group.replies[0], skip_special_tokens=True)
    return json.dumps(record, ensure_ascii=False) + "\n"


def _lines_kept(out: Path, job: dict[str, Any], stack: ExitStack) -> int:
    """Locks the file, and cuts off a half-written line. A note beside it says which job it belongs to."""
    note = out.with_name(f".{out.name}.job")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(out.open("a+b"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"Another job is writing {out}. Wait for it, or name another --out.") from None
    if not file.tell():
        write_text(note, json.dumps(job))
        return 0
    earlier = json.loads(note.read_bytes()) if note.is_file() else {}
    if changed := [name for name, value in job.items() if name not in earlier or earlier[name] != value]:
        why = f"is from a job with a change to {listing(changed)}" if earlier else "is in use"
        raise ConfigError(f"--out {out} {why}, and nothing in it is overwritten. Delete it, or name another file.")
    file.seek(0)
    lengths = [len(line) for line in file if line.endswith(b"\n")]
    file.truncate(sum(lengths))
    return len(lengths)
