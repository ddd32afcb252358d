"""Packs what `make test-gpu` and `make bench-gpu` need into gpu-bundle/, for a machine that has torch and no network.

    python benchmarks/bundle.py pack [--python 3.12] [--installed FILE]
    python benchmarks/bundle.py install

FILE is the output of `pip freeze` on that machine. A package is then left out if its version there will do.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import inputs

ROOT = Path(__file__).parents[1]
WHEELS, ENVIRONMENT = inputs.BUNDLE / "wheels", ROOT / ".venv-gpu"
WANTED = ["samerun[text,diffusion]", "hypothesis", "pytest", "pytest-xdist", "trl"]
LIGER = "liger-kernel"  # it needs only torch and Triton, and is not installed here since Triton needs a GPU
COME_WITH_TORCH = {"torch", "triton"}
PLATFORMS = [*(f"manylinux_2_{minor}_x86_64" for minor in range(5, 35)), "manylinux2014_x86_64", "manylinux1_x86_64"]


def needed(installed):
    """The versions in this environment of all that `WANTED` requires, without what `installed` satisfies."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    pins, seen, pending = {}, set(), list(map(Requirement, WANTED))
    installed = {canonicalize_name(name): version for name, version in installed.items()}
    while pending:
        name = canonicalize_name((wanted := pending.pop()).name)
        if name in COME_WITH_TORCH or (name in installed and installed[name] in wanted.specifier):
            continue
        pins[name] = importlib.metadata.version(name)
        for extra in {"", *wanted.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, extra))
            required = map(Requirement, importlib.metadata.requires(name) or ())
            pending += [each for each in required if not each.marker or each.marker.evaluate({"extra": extra})]
    return [f"{name}=={version}" for name, version in sorted(pins.items()) if name != "samerun"]


def pack(python, installed):
    lines = installed.read_text().splitlines() if installed else []
    pins = needed(dict(line.split("==") for line in lines if "==" in line))
    shutil.rmtree(inputs.BUNDLE, ignore_errors=True)
    target = ["--python-version", python, *(f"--platform={each}" for each in PLATFORMS)]
    pip(
        "download",
        "--no-deps",
        "--only-binary=:all:",
        *target,
        "--dest",
        WHEELS,
        *pins,
        "-c",
        ROOT / "constraints.txt",
        LIGER,
    )
    for name in (inputs.GPT2, inputs.SMOLLM2):
        inputs.tokenizer(name).save_pretrained(inputs.BUNDLE / "tokenizers" / name)
    for name in (inputs.CHATS, inputs.PERSONAS, inputs.PLAYS):
        (copy := inputs.BUNDLE / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(inputs.data(name), copy)
    size = sum(path.stat().st_size for path in inputs.BUNDLE.rglob("*"))
    print(f"{inputs.BUNDLE} has {len(pins) + 1} wheels, and is {size / 1e6:.0f} MB.")


def install():
    """An environment with the wheels and this checkout, in front of the packages of the Python that runs this."""
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", ENVIRONMENT], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": ENVIRONMENT}))
    pip("install", "--no-index", "--no-deps", "--no-compile", "--target", packages, *WHEELS.glob("*.whl"))
    inherited = [path for path in sys.path if path.endswith("-packages")]
    (packages / "samerun.pth").write_text("\n".join([str(ROOT / "src"), *inherited]))


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["pack", "install"])
    parser.add_argument("--python", default="3.12")
    parser.add_argument("--installed", type=Path)
    options = parser.parse_args()
    install() if options.action == "install" else pack(options.python, options.installed)
