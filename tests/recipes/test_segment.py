"""The segment recipe on images."""

from pathlib import Path

import numpy as np
import pictures
import pytest
import talkers
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from processes import refuse, succeed
from sklearn import metrics

from samerun.recipes.segment.scores import BinnedAveragePrecision

DATA = ["data.train=images", "data.masks=masks", "model.depth=2", "model.width=8"]
PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 255], [224, 224, 192]], np.uint8)


def in_a_palette(classes):
    image = Image.fromarray(classes.astype(np.uint8))
    image.putpalette(PALETTE.flatten().tolist())
    return image


# How the classes 0, 1 and 2 are saved, and what 3, which is to be ignored, is then called.
FORMS = {
    "grey": (lambda classes: Image.fromarray(np.array([0, 7, 255, 100], np.uint8)[classes]), "100"),
    "16 bits": (lambda classes: Image.fromarray(np.array([0, 300, 40000, 1], np.uint16)[classes]), "1"),
    "palette": (in_a_palette, "3"),
    "colour": (lambda classes: Image.fromarray(PALETTE[classes]), "[224,224,192]"),
}


def write_pairs(form="grey", count=10):
    """A red or a blue square in each, of any size. Returns their classes."""
    truth = {}
    for number in range(count):
        pixels, inside = pictures.square(("red", "blue")[number % 2], number, (14 + number, 19))
        classes = truth[f"{number}.png"] = inside * (1 + number % 2)
        classes[: number % 3] = 3
        pictures.save(pixels, f"images/{number}.{('png', 'bmp')[number % 2]}")
        pictures.save(FORMS[form][0](classes), f"masks/{number}{'_mask' * (number == 4)}.png")
    return truth


@pytest.mark.parametrize("form", FORMS)
def test_it_learns_any_kind_of_mask_and_predicts_in_the_same_kind_with_scikit_learns_scores(form):
    truth, (save, ignored) = write_pairs(form), FORMS[form]
    words = [*DATA, f"data.ignore_value={ignored}", "data.valid=images", "data.valid_masks=masks", "data.crop=16"]
    succeed("train", "segment", *words, "train.lr=0.02", "train.epochs=40", "train.evaluate_every=100%", "run_dir=run")
    succeed("predict", "run", "--data", "images", "--out", "out")
    assert {file.name for file in Path("out").iterdir()} == truth.keys()
    guesses, known = [], np.atleast_3d(save(np.arange(3)[None]))[0]
    for name, classes in truth.items():
        written = Image.open(f"out/{name}")
        assert (written.mode, written.size) == (save(classes).mode, save(classes).size)
        assert form != "palette" or written.getpalette()[:9] == PALETTE[:3].flatten().tolist()
        matches = (np.atleast_3d(written)[:, :, None] == known).all(3)
        assert matches.any(2).all()
        guesses.append(matches.argmax(2)[classes != 3])
    pair = np.concatenate([classes[classes != 3] for classes in truth.values()]), np.concatenate(guesses)
    scores = succeed("evaluate", "run", "--json").json()
    assert scores["mean_iou"] == pytest.approx(metrics.jaccard_score(*pair, average="macro"))
    assert scores["mean_dice"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert scores["mean_iou"] > 0.9
    _, *others = (value for name, value in scores.items() if name.startswith("ap/"))
    assert scores["mean_ap"] == pytest.approx(np.mean(others))
    sample = Image.open(Path("run", toys.curve("run", "samples/0")[0]["image"]))
    assert (sample.width, "image, truth, prediction" in sample.info["Description"]) == (3 * 7 * 19 + 8, True)
    assert "is in use" in refuse("predict", "run", "--data", "images", "--out", "masks")


def test_no_value_is_ignored_unasked_and_a_large_image_is_predicted_at_its_own_size():
    write_pairs()
    assert talkers.experiment(*DATA, recipe="segment").parts["summary"]["train"]["classes"] == ["0", "7", "100", "255"]
    succeed("train", "segment", *DATA, "data.max_side=12", "train.steps=1", "run_dir=run")
    succeed("predict", "run", "--data", "images", "--out", "out", "--procs", 2)
    assert [Image.open(f"out/{number}.png").size for number in range(10)] == [(19, 14 + n) for n in range(10)]


def test_rotated_files_give_the_run_and_the_masks_that_upright_copies_do():
    for orientation, stored in pictures.STORED.items():
        pixels, inside = pictures.square("red", orientation, (12, 20))
        for name, values in {
            f"images/{orientation}.tif": pixels[..., 0],
            f"masks/{orientation}.tif": inside * np.uint8(9),
        }.items():
            pictures.save(values, f"upright/{name}")
            pictures.save(stored(values), f"rotated/{name}", exif=pictures.exif(orientation))
    for folder in ("upright", "rotated"):
        words = [*DATA[2:], f"data.train={folder}/images", f"data.masks={folder}/masks", "train.steps=4"]
        succeed("train", "segment", *words, f"run_dir={folder}/run")
        succeed("predict", f"{folder}/run", "--data", f"{folder}/images", "--out", f"{folder}/out")
    toys.assert_identical(toys.weights("rotated/run"), toys.weights("upright/run"))
    predicted = [[file.read_bytes() for file in sorted(Path(each, "out").iterdir())] for each in ("upright", "rotated")]
    assert predicted[0] == predicted[1] != []


def test_what_is_left_out_or_altered_is_noted():
    for name, classes in write_pairs().items():
        pictures.save(classes + np.float32(0.1 * (name == "1.png")), f"images/masks/{name[0]}.tif")
    pictures.save(np.zeros((16, 19, 4), np.uint8), "images/masks/2.tif")
    pictures.save(np.zeros((3, 3), np.uint8), "images/masks/spare.png")
    Path("images/masks/legend.txt").touch()
    assert pictures.noted("segment", *DATA, "data.masks=images/masks", "data.max_side=21", "data.valid_fraction=0") == [
        "Files left out, since they are not images: 1 (images/masks/legend.txt)",
        "Masks left out, since they have no readable image: 1 (images/masks/spare.png)",
        "Masks whose fractions are rounded: 1 (images/masks/1.tif)",
        "Masks whose transparent parts count as black: 1 (images/masks/2.tif)",
        "Images shrunk to data.max_side=21: 2 (first: images/8.png)",
    ]


def test_it_is_the_same_run_however_it_is_run(monkeypatch):
    write_pairs()
    pictures.save(np.full((14, 19), 100, np.uint8), "masks/0.png")  # with nothing to learn
    words = ["segment", *DATA, "data.ignore_value=100", "data.crop=16", "data.valid_fraction=0.3"]
    pictures.assert_same_however_it_is_run(words, monkeypatch)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([0.3, 1, 8]))
def test_average_precision_from_a_histogram_is_scikit_learns_in_constant_memory(seed, confidence):
    generator, metric, sizes = torch.Generator().manual_seed(seed), BinnedAveragePrecision(), set()
    y = torch.multinomial(torch.tensor([0.8, 0.15, 0.03, 0.02]), 20_000, True, generator=generator)
    logits = confidence * (torch.randn(len(y), 3, generator=generator) + 2 * (y[:, None] == torch.arange(3)))
    for part in zip(logits.split(7000), y.where(y < 3, -100).split(7000), strict=True):
        metric.update(part)
        sizes.add(metric.state_dict()["_counts"].shape)
    odds = [logits[:, c] - logits[:, [k for k in range(3) if k != c]].logsumexp(1) for c in range(3)]
    expected = [metrics.average_precision_score(y[y < 3] == c, odds[c][y < 3]) for c in range(3)]
    assert metric.compute().tolist() == pytest.approx(expected, abs=5e-3)
    assert len(sizes) == 1


SPOILED = {
    "1 of the 10 images have no mask in": lambda: Path("masks/3.png").unlink(),
    "3.bmp (it is not an image)": lambda: Path("images/3.bmp").write_text("?"),
    "A mask cannot be read": lambda: Path("masks/3.png").write_text("?"),
    "is 19 by 17 pixels, and its mask": lambda: pictures.save(np.zeros((19, 17), np.uint8), "masks/3.png"),
    "data.threshold=128": lambda: pictures.save(np.arange(17 * 19).astype(np.uint8).reshape(17, 19), "masks/3.png"),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_bad_file_is_named_before_training(message):
    write_pairs()
    SPOILED[message]()
    assert message in refuse("train", "segment", *DATA)
    assert not Path("runs").exists()


def test_masks_that_look_alike_are_read_alike_and_jpeg_ones_with_a_threshold():
    truth = write_pairs("colour")

    def labels(*words):
        words = [*DATA, "data.valid=images", "data.valid_masks=masks", *words]
        return [each["labels"].tolist() for each in talkers.experiment(*words, recipe="segment").valid.dataset]

    clean = labels()
    Image.open("masks/1.png").quantize().save("masks/1.png")
    Image.open("masks/2.png").convert("RGBA").save("masks/2.png")
    assert labels() == clean
    for file in Path("masks").iterdir():
        file.unlink()
    for name, classes in truth.items():
        pictures.save((classes > 0).astype(np.uint8) * 255, f"masks/{name[0]}.jpg", quality=90)
    assert labels("data.threshold=128") == [(classes > 0).astype(int).tolist() for classes in truth.values()]


def test_masks_may_lie_beside_their_images_and_those_with_another_palette_go_by_what_is_seen():
    truth = write_pairs("palette")
    for name, classes in truth.items():
        pictures.save(in_a_palette(classes), f"images/{name[0]}_mask.png")
        swapped = Image.fromarray(np.array([0, 2, 1, 3], np.uint8)[classes])
        swapped.putpalette(PALETTE[[0, 2, 1, 3]].flatten().tolist())
        pictures.save(swapped, f"swapped/{name}")
        pictures.save(next(map(Image.open, Path("images").glob(f"{name[0]}.*"))), f"valid/{name}")
    words = ["data.train=images", "data.masks=images", "data.valid=valid", "data.valid_masks=swapped"]
    built = talkers.experiment(*words, "data.ignore_value=[224,224,192]", recipe="segment")
    assert len(built.train.dataset) == 10
    expected = [np.where(classes == 3, -100, classes).tolist() for classes in truth.values()]
    assert [each["labels"].tolist() for each in built.valid.dataset] == expected
