"""The scripts in examples/, and the code in the docs, run as they are written."""

import re
import runpy
import shlex
from pathlib import Path

import pictures
import pytest
import toys
from processes import command, forked

import samerun as sr

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("script", "is_good"),
    [
        ("ignite_style", lambda accuracy: accuracy > 0.95),
        ("model_with_steps", lambda accuracy: accuracy > 0.95),
        ("gan", lambda distance: distance < 0.25),
        ("muon", lambda accuracy: accuracy > 0.95),
        ("contrastive", lambda matched: matched > 0.95),
        ("distillation", lambda agreement: agreement > 0.9),
    ],
)
def test_an_example_learns_and_has_nothing_left_to_do_the_second_time(script, is_good):
    path = str(ROOT / "examples" / f"{script}.py")
    first, second = (forked(runpy.run_path, path, run_name="__main__") for _ in range(2))
    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert is_good(float(first.out.split()[-1]))
    assert "step 1/" in first.err
    assert "step 1/" not in second.err


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_in_a_page_runs_from_top_to_bottom(page):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    outcome = forked(runpy.run_path, "page.py")
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_in_a_page_succeed(page):
    Path("examples").symlink_to(ROOT / "examples")
    rows = [f"{i % 3 * 5 + i % 4},{3000 + i % 7 * 100},{['Adelie', 'Gentoo', 'Chinstrap'][i % 3]}" for i in range(60)]
    for name in ("penguins.csv", "new.csv"):
        Path(name).write_text("\n".join(["bill,mass,species", *rows]))
    pictures.class_folders(each=2)
    for number in range(3):
        for folder, pixels in zip(("images", "masks"), pictures.square("red", number), strict=True):
            pictures.save(pixels, f"{folder}/{number}.png")
    for text in blocks(page, "yaml"):
        Path(text.splitlines()[0].lstrip("# ")).write_text(text)
    fingerprints = []
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        outcome = command(*words)
        assert (program, outcome.code) == ("samerun", 0), line + outcome.err
        if "runtime.bitwise=true" in words:
            fingerprints += re.findall(r"^fingerprint +(\w+)$", outcome.out, re.MULTILINE)
    if page.name == "README.md":  # which promises one fingerprint from three runs
        assert fingerprints == fingerprints[:1] * 3 != []
        assert [toys.record(f"runs/on-{n}")["starts"][0]["layout"]["processes"] for n in (1, 2, 3)] == [1, 2, 3]


def test_every_public_name_is_in_the_docs_as_code():
    """In prose, a word such as `log` or `rank` turns up whether or not the function is described."""
    text = "".join(page.read_text() for page in PAGES)
    names = (*sr.__all__, *sr.metrics.__all__, *sr.handlers.__all__)
    assert [name for name in names if not re.search(rf"(`|\b(sr|metrics|handlers)\.){name}(?![\w/-])", text)] == []


def test_the_architecture_page_names_only_code_that_exists():
    source = ROOT / "src" / "samerun"
    quoted = re.findall(r"`([^`]+)`", (ROOT / "docs" / "architecture.md").read_text())
    files = [name for name in quoted if name.endswith(".py")]
    members = [name.split(".") for name in quoted if re.fullmatch(r"[A-Z]\w+\.\w+", name)]
    classes = "\n".join(path.read_text() for path in source.rglob("*.py"))
    assert min(len(files), len(members)) > 10
    assert [name for name in files if not (source / name).exists()] == []
    defines = r"(?m)^class {}\b.*\n(( .*)?\n)*?    (def )?{}\b"
    assert [each for each in members if not re.search(defines.format(*each), classes)] == []


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*[./][^)#]+|(?=#))#?([^)]*)\)", prose(page))
    ]
    assert any(anchor for _, anchor in links)
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links if anchor and anchor not in anchors(file)] == []
