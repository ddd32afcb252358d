"""Small made-up images, and a check that a recipe's run is the same however it is run."""

import importlib
from pathlib import Path

import numpy as np
import torch
import toys
from PIL import Image
from processes import succeed

from samerun.base import seeds
from samerun.config.loading import load_config
from samerun.readers import changes

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (40, 40, 230)}
# The pixels that a file with each EXIF orientation holds, to be shown as the given ones.
STORED = {
    1: np.asarray,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def square(colour, seed, size=(16, 16)):
    """A square of that colour on grey noise, and where it is."""
    rng = np.random.RandomState(seed)
    pixels = np.repeat(rng.randint(90, 130, (*size, 1), np.uint8), 3, axis=2)
    inside = np.zeros(size, bool)
    top, left = rng.randint(0, np.array(size) // 2)
    inside[top : top + size[0] // 2, left : left + size[1] // 2] = True
    pixels[inside] = COLOURS[colour]
    return pixels, inside


def class_folders(folder="photos", each=8, colours=COLOURS):
    for at, colour in enumerate(colours):
        for number in range(each):
            save(square(colour, 100 * at + number, (16 + number % 3, 16))[0], f"{folder}/{colour}/{colour}{number}.png")
    return f"data.train={folder}"


def first_noise(*shape):
    return torch.tensor(np.random.RandomState(seeds.derive((0, "canvas", 0, 0))).standard_normal((1, *shape))).float()


def assert_same_picture(file, pixels):
    assert np.abs(np.asarray(Image.open(file), float) - 255 * pixels).max() < 0.6


def noted(recipe, *words):
    """What the recipe says that it has changed in the data."""
    with changes.recording() as found:
        importlib.import_module(f"samerun.recipes.{recipe}").build(load_config(recipe, words)[1])
    return [changes.describe(each).replace(f"{Path.cwd()}/", "") for each in found]


def assert_same_however_it_is_run(words, monkeypatch, layouts=("shard=false", "shard=true")):
    """Killed and resumed to the bit, and to rounding on two processes with another micro-batch."""
    words = ["train", *words, "train.batch_size=5", "train.steps=6", "train.evaluate_every=3", "checkpoints.every=2"]
    words += ["optimizer.name=sgd", "train.lr=0.05"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 5, "runtime.workers=1")
    for at, layout in enumerate(layouts):
        succeed(*words, f"run_dir=two{at}", f"runtime.{layout}", "runtime.micro_batch_size=2", "--procs", 2)
        torch.testing.assert_close(toys.weights(f"two{at}"), toys.weights("whole"), rtol=0, atol=2e-6)
        torch.testing.assert_close(
            toys.curve(f"two{at}", "valid/loss"), toys.curve("whole", "valid/loss"), rtol=1e-5, atol=0
        )
