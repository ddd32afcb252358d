"""Every example in the manual runs as it is written, and its names and links are right."""

import importlib.util
import io
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import datasets
import pictures
import post_training
import pytest
import talkers
import tiny_recipes
from manual import PAGES, ROOT, assert_keeps_its_word, blocks, follow, in_a_shell
from processes import forked

import samerun as sr
from samerun.cli.main import main
from samerun.config.keys import keys_of
from samerun.config.recipe import BUILT_IN, Recipe

SLOW = ("gpu.md", "scale.md")


def write_penguins():
    rows = [
        f"{i % 3 * 5 + i % 4},{3000 + i % 7 * 100},{2007 + i % 2},{['Adelie', 'Gentoo', 'Chinstrap'][i % 3]}"
        for i in range(60)
    ]
    for name in ("penguins.csv", "new.csv"):
        Path(name).write_text("\n".join(["bill_length_mm,body_mass_g,year,species", *rows]))


def write_masks():
    for number in range(3):
        for folder, pixels in zip(("images", "masks"), pictures.square("red", number), strict=True):
            pictures.save(pixels, f"{folder}/{number}.png")


def write_personas():
    turns = [
        {"history": [f"say {colour}"], "candidates": [*talkers.THINGS, "no", colour]} for colour in talkers.COLOURS
    ]
    Path("personachat.json").write_text(
        json.dumps([{"personality": ["i echo"], "utterances": [each]} for each in turns])
    )


def write_stories():
    split = datasets.Dataset.from_dict({"text": talkers.COLOURS * 9})
    datasets.DatasetDict(train=split, validation=split).save_to_disk("roneneldan/TinyStories")


def write_sdxl():
    tiny_recipes.saved_family("SDXL")
    os.renames("base", "stabilityai/stable-diffusion-xl-base-1.0")


# What a page names, and how to make a tiny one. A folder takes the place of a repository of its name on the Hub.
STAND_INS = {
    "penguins.csv": write_penguins,
    "photos": lambda: pictures.class_folders(each=3),
    "data.masks": write_masks,
    "reviews.csv": tiny_recipes.reviews,
    "chats.jsonl": talkers.echoes,
    "personachat.json": write_personas,
    "pairs.jsonl": lambda: post_training.write(post_training.pairs(40), "pairs.jsonl"),
    "corpus.txt": lambda: Path("corpus.txt").write_text("say red cat again please\n" * 400),
    "web.jsonl": lambda: Path("web.jsonl").write_text('{"text": "say blue hat"}\n' * 200),
    "TinyStories": write_stories,
    "SmolLM2": lambda: talkers.saved("Llama", "HuggingFaceTB/SmolLM2-135M-Instruct", talkers.TEMPLATE),
    "/gpt2": lambda: talkers.saved("GPT2", "openai-community/gpt2"),
    "samerun train (lm|dialogue)": lambda: talkers.saved("GPT2", "distilbert/distilgpt2"),
    "roberta-base": lambda: talkers.saved_bert("FacebookAI/roberta-base"),
    "stable-diffusion-xl": write_sdxl,
}


def run_line(line):
    """A command of ours is forked, which saves it the imports. Any other line goes to the shell."""
    piped, _, last = line.rpartition(" | ")
    if not last.startswith("samerun "):
        return in_a_shell(line, Path(sys.executable).parent)

    def run():
        sys.stdin = io.TextIOWrapper(io.BytesIO(subprocess.check_output(["bash", "-c", piped])))
        sys.argv = shlex.split(last, comments=True)
        main()

    return forked(run)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.long] * (page.name in SLOW))
        for page in PAGES
        if {"python", "sh"} & {language for language, _ in blocks(page)}
    ],
)
def test_the_examples_of_a_page_run(page):
    Path("examples").symlink_to(ROOT / "examples")
    for pattern, write in STAND_INS.items():
        if re.search(pattern, page.read_text()):
            write()
    said = follow(page, lambda script: forked(runpy.run_path, script, run_name="__main__"), run_line)
    assert_keeps_its_word(page, said)


def test_no_example_hides_in_a_block_that_is_not_run():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for page in PAGES:
        assert {language for language, _ in blocks(page)} <= {"python", "sh", "yaml", "json", "text", "console"}
        lines = [line for language, text in blocks(page) if language == "console" for line in text.splitlines()]
        assert all(line.startswith("make ") for line in lines), page
        assert set(re.findall(r"(?m)(?:^|`)make ([\w-]+)(?:`|$|  )", page.read_text())) <= set(targets), page


def test_every_key_that_a_page_names_exists():
    known = {key for name in BUILT_IN for key in keys_of(Recipe.load(name).schema)}
    for page in PAGES:
        named = re.findall(
            r"`((?:data|model|train|runtime|method|sampling|handlers|trackers)\.[a-z_.]+)[=`]", page.read_text()
        )
        others = r"train\.log|data\.content|model\.(safetensors|generate|_no_split_modules)"
        wrong = [
            key for key in named if not any(f"{a}.".startswith(f"{b}.") for k in known for a, b in ((k, key), (key, k)))
        ]
        assert [key for key in wrong if not re.fullmatch(others, key)] == [], page


def test_the_reference_describes_every_public_name_and_key():
    spec = importlib.util.spec_from_file_location("build", ROOT / "docs" / "reference" / "build.py")
    spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
    text = "\n".join(part for generate in build.PAGES.values() for part in generate())
    pinned = (ROOT / "tests" / "project" / "public_names.txt").read_text().splitlines()
    names = [re.split(r"[ .]", line.partition("(")[0])[-1] for line in pinned if line not in ("data", "model")]
    assert len(names) > 400
    assert [name for name in names if not re.search(rf"[`. ]{name}[`( \n]", text)] == []
    things = [getattr(module, name) for module in (sr, sr.metrics, sr.handlers) for name in module.__all__]
    assert [thing for thing in things if not thing.__doc__] == []
    assert "| None |" not in text


def test_the_architecture_page_names_only_code_that_exists():
    source = ROOT / "src" / "samerun"
    quoted = re.findall(r"`([^`]+)`", (ROOT / "docs" / "architecture.md").read_text())
    files = [name for name in quoted if name.endswith(".py")]
    members = [name.split(".") for name in quoted if re.fullmatch(r"[A-Z]\w+\.\w+", name)]
    classes = "\n".join(path.read_text() for path in source.rglob("*.py"))
    assert min(len(files), len(members)) > 10
    assert [name for name in files if not (source / name).exists()] == []
    assert [each.name for each in source.glob("*/__init__.py") if each.parent.name not in quoted] == []
    defines = r"(?m)^class {}\b.*\n(( .*)?\n)*?    (def )?{}\b"
    assert [each for each in members if not re.search(defines.format(*each), classes)] == []
