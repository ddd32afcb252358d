"""`samples/`: the texts and pictures of each step as files. The history names a picture by its path."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from samerun.base.files import writing
from samerun.base.pictures import Picture
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import Line

_NOT_MEDIA = frozenset({int, float, type(None)})


def stored(folder: RunFolder, line: Line) -> Line:
    """Write the line's texts and pictures, and return it as `metrics.jsonl` has it."""
    if _NOT_MEDIA.issuperset(map(type, line.values())):
        return line
    media = {name: value for name, value in line.items() if isinstance(value, str | Picture)}
    if not media:
        return line
    home, line, taken = folder.samples / f"step-{line['step']:08d}", dict(line), set[str]()
    with writing(home):
        home.mkdir(parents=True, exist_ok=True)
        for name, value in media.items():
            stem = re.sub(r"[^\w-]+", "-", name)[:100]
            while stem in taken:
                stem += "_"
            taken.add(stem)
            if isinstance(value, str):
                (home / f"{stem}.txt").write_text(value, encoding="utf-8", errors="replace")
            else:
                (home / f"{stem}.png").write_bytes(value.png)
                line[name] = {"image": (home / f"{stem}.png").relative_to(folder.path).as_posix()}
    return line


def restored(folder: RunFolder, line: Line) -> Line:
    """A line of `metrics.jsonl` with its pictures read in again, and without those that are gone."""
    whole = {name: value for name, value in line.items() if not isinstance(value, dict)}
    for name in line.keys() - whole.keys():
        path = Path(line[name].get("image", ""))
        with suppress(OSError):
            whole[name] = Picture((folder.samples / path.parent.name / path.name).read_bytes())
    return whole


def cut_back(folder: RunFolder, step: int) -> None:
    for path in folder.samples.glob("step-*"):
        if path.name[5:].isdecimal() and int(path.name[5:]) > step:
            with writing(path):
                shutil.rmtree(path)
