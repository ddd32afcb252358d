"""Image files as people save them, and augmentation."""

from pathlib import Path

import numpy as np
import pictures
import pytest
import torch
from PIL import Image

import samerun as sr
from samerun.modeling.augment import Augment, warp, warp_labels
from samerun.readers.images import reading
from samerun.readers.images.scan import ImageScan

GREY = np.arange(0, 240, 10, np.uint8).reshape(4, 6)


def turned():
    image, exif = Image.fromarray(np.rot90(GREY)), Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return image, {"exif": exif}


def in_a_palette():
    image = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    image.putpalette(np.repeat(GREY.flatten(), 3).tolist())
    return image, {}


SAVED = {
    "grey.png": lambda: (GREY, {}),
    "rgb.bmp": lambda: (np.dstack([GREY] * 3), {}),
    "palette.gif": in_a_palette,
    "ink on glass.png": lambda: (np.dstack([0 * GREY, 255 - GREY]), {}),
    "16 bits.png": lambda: (GREY.astype(np.uint16) * 257, {}),
    "16 bits.TIF": lambda: (GREY.astype(">u2") * np.array(257, ">u2"), {}),
    "floats.tiff": lambda: (GREY / np.float32(255), {}),
    "cmyk.tiff": lambda: (Image.fromarray(GREY).convert("CMYK"), {}),
    "turned.png": turned,
    "png called.jpg": lambda: (GREY, {"format": "PNG"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_image_reads_as_a_viewer_shows_it(name):
    image, options = SAVED[name]()
    pictures.save(image, name, **options)
    for channels in (1, 3):
        expected = torch.tensor(GREY / 255, dtype=torch.float32).expand(channels, 4, 6)
        torch.testing.assert_close(reading.load(Path(name), channels), expected)
    assert reading.load(Path(name), 1, (5, 2), crop=True).shape == (1, 5, 2)
    scan = ImageScan.of([Path(name)], 0)
    assert (scan.channels, scan.median_size) == (1, (4, 6))
    assert scan.channel_stats() == {
        "mean": [pytest.approx(GREY.mean() / 255)],
        "std": [pytest.approx(GREY.std() / 255)],
    }


def test_every_broken_image_is_named_and_one_that_was_mended_is_looked_at_again(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    for name, side in {"good.png": 64, "cut.jpg": 64, "huge.png": 80}.items():
        pictures.save(pictures.square("red", 0, (side, side))[0], f"all/{name}")
    Path("all/cut.jpg").write_bytes(Path("all/cut.jpg").read_bytes()[:900])
    for name in ("page.png", "._good.png", "Thumbs.db"):
        Path("all", name).write_text("<html>")
    Path("all/again").symlink_to(Path("all").absolute())
    files = reading.images_in(Path("all"))
    with pytest.raises(
        sr.DataError, match=r"3 of the 4 .*cut.jpg \(.*truncated.*huge.png \(.*5,000.*page.png \(it is no"
    ):
        ImageScan.of(files, 2).readable_rows("stop")
    Path("all/page.png").write_bytes(Path("all/good.png").read_bytes())
    assert [files[row].name for row in ImageScan.of(files, 0).readable_rows("skip")] == ["good.png", "page.png"]


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_moves_with_its_image_and_a_turn_keeps_a_circle_round(seed):
    rows, columns = torch.meshgrid(torch.arange(40) - 19.5, torch.arange(90) - 44.5, indexing="ij")
    disc, off_centre = (rows**2 + (columns - shift) ** 2 < 100 for shift in (0, 8))
    sr.seed(seed)
    turn = Augment(shift=0, zoom=0, rotate=180, brightness=0).sample_params()[None]
    assert (warp(disc[None, None].float(), turn)[0, 0] - disc.float()).abs().sum() < 0.15 * disc.sum()
    anything = Augment(rotate=180, flip="both", brightness=0).sample_params()[None]
    image, labels = (
        warp(off_centre[None, None].float(), anything)[0, 0],
        warp_labels(off_centre[None].long(), anything, -100)[0],
    )
    assert set(labels.unique().tolist()) == {-100, 0, 1}
    assert ((image > 0.5) != (labels == 1)).sum() < 15 < (off_centre != (labels == 1)).sum()
