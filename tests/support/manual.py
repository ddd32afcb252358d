"""Following a page of the manual word for word."""

import os
import re
import subprocess
from pathlib import Path

from processes import Outcome

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each is its language and its text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def in_a_shell(line, programs):
    """With the environment whose programs are in that folder."""
    variables = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", line], env=variables, capture_output=True, text=True, check=False)
    return Outcome(done.returncode, done.stdout, done.stderr)


def follow(page, run_script, run_line):
    """A block that starts with a file name is saved, and other Python is one script. Returns each command's output."""
    script, lines = "", []
    for language, text in blocks(page):
        if name := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(name[1]).write_text(text)
        elif language == "python":
            script += text + "\n"
        elif language == "sh":
            lines += text.replace("\\\n", " ").splitlines()
    if script:
        Path("page.py").write_text(script)
        outcome = run_script("page.py")
        assert outcome.code == 0, outcome.err
    said = []
    for line in lines:
        outcome = run_line(line)
        assert outcome.code in ((-9, 137) if line.endswith("# is killed") else (0,)), f"{line}\n{outcome.err}"
        said.append(outcome.out + outcome.err)
    return said


def assert_keeps_its_word(page, said):
    """The pages that promise one fingerprint from several runs."""
    runs = {"README.md": 3, "tutorial.md": 3, "bitwise.md": 2}.get(page.name, 0)
    fingerprints = re.findall(r"^(?:fingerprint +|The fingerprint of the final weights is )(\w+)", "".join(said), re.M)
    assert not runs or (len(set(fingerprints)) == 1 and len(fingerprints) >= runs), fingerprints
    if page.name == "tutorial.md":
        assert float(said[0].split()[-1]) > 0.88
        assert re.search(r"Steps 101 to \d+ repeated exactly", said[4]), said[4]
        assert not any("Warning" in each for each in said), said
