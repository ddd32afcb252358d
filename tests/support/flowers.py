"""A small table to train `classify` on from the command line."""

from pathlib import Path

TABLE = ["classify", "data.train=flowers.csv", "data.target=kind", "train.epochs=2"]


def write_table():
    rows = [f"{i},{(i % 3) + (i * 7 % 10) / 10},{'red' if i % 2 else 'blue'},{'abc'[i % 3]}" for i in range(90)]
    Path("flowers.csv").write_text("\n".join(["id,height,colour,kind", *rows]))


def runs():
    return sorted(path.name for path in Path("runs").iterdir() if path.name != "latest")
