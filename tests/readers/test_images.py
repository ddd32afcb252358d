"""Image files as people save them, and augmentation."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pictures
import png
import pytest
import tifffile
import torch
from PIL import Image

import samerun as sr
from samerun.checkpoint.sealed import sha256
from samerun.modeling.augment import Augment, warp, warp_labels
from samerun.readers import changes
from samerun.readers.images import masks, reading
from samerun.readers.images.scan import ImageScan

GREY = np.arange(0, 240, 10, np.uint8).reshape(4, 6)


def turned():
    return np.rot90(GREY), {"exif": pictures.exif(6)}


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


def write_png(name, values, orientation=None, **options):
    """The EXIF data follows the pixels, where ImageMagick puts it."""
    height, width, channels = values.shape
    writer = png.Writer(width, height, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16, **options)
    with Path(name).open("wb") as file:
        writer.write(file, values.reshape(height, -1).tolist())
    if orientation:
        whole, chunk = Path(name).read_bytes(), b"eXIf" + pictures.exif(orientation).tobytes()[6:]
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        Path(name).write_bytes(whole[:-12] + chunk + whole[-12:])


def write_tiff(name, values, orientation=1, planarconfig="contig", extrasamples=("unassalpha",), **options):
    channels = values.shape[2]
    tifffile.imwrite(
        name,
        values.transpose(2, 0, 1) if planarconfig == "separate" else values,
        photometric="rgb" if channels > 2 else "minisblack",
        planarconfig=planarconfig,
        extrasamples=extrasamples if channels % 2 == 0 else None,
        extratags=[(0x0112, "H", 1, orientation)],
        **options,
    )


DEEP = {
    "plain.png": write_png,
    "interlaced.png": lambda *given: write_png(*given, interlace=True),
    "png called.jpg": write_png,
    "plain.tif": write_tiff,
    "planar.tif": lambda *given: write_tiff(*given, planarconfig="separate"),
    "compressed.tif": lambda *given: write_tiff(*given, compression="zlib", predictor=True, byteorder=">"),
    "floats.tif": lambda name, values, turn: write_tiff(name, values / np.float32(65535), turn),
}


def deep_values(channels, size=(4, 6)):
    return np.random.default_rng(0).integers(1 << 16, size=(*size, channels), dtype=np.uint16)


def loaded(name, channels=3):
    return reading.load(Path(name), channels).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("name", DEEP)
def test_colours_and_alpha_keep_all_16_bits_in_any_orientation(name, channels):
    values = deep_values(channels)
    alpha = 1 if channels == 3 else values[..., -1:] / 65535
    expected = np.broadcast_to(values[..., : 3 if channels > 2 else 1] * alpha + 65535 * (1 - alpha), (4, 6, 3))
    for orientation, stored in pictures.STORED.items():
        DEEP[name](name, stored(values), orientation)
        np.testing.assert_allclose(65535 * loaded(name), expected, rtol=0, atol=0.05 if channels == 3 else 1.05)
    grey = expected @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(65535 * loaded(name, 1)[..., 0], grey, rtol=0, atol=1.05)
    scan = ImageScan.of([Path(name)], 0)
    assert (scan.channels, scan.median_size) == (3 if channels > 2 else 1, (4, 6))
    assert scan.channel_stats()["mean"] == pytest.approx(expected.mean((0, 1))[: scan.channels] / 65535, abs=2e-5)


@pytest.mark.parametrize("name", ["deep.ppm", pytest.param(os.fsdecode(b"caf\xe9.ppm"), id="not UTF-8")])
def test_a_ppm_file_keeps_all_16_bits_under_any_name(name):
    try:
        Path(name).write_bytes(b"P6 6 4 65535\n" + deep_values(3).astype(">u2").tobytes())
    except OSError:
        pytest.skip("This file system takes only UTF-8 names.")
    np.testing.assert_array_equal(np.rint(65535 * loaded(name)), deep_values(3))


def test_deep_colours_are_resized_like_deep_grey_and_read_by_forked_workers():
    values = deep_values(3, (600, 400))
    write_tiff("colour.tif", values, compression="zlib", rowsperstrip=8)
    pictures.save(values[..., 1], "green.png")
    colour, green = (reading.load(Path(name), 3, (5, 7), crop=True) for name in ("colour.tif", "green.png"))
    torch.testing.assert_close(colour[1], green[1], rtol=0, atol=1e-6)
    assert ImageScan.of([Path("colour.tif")], 1).median_size == (600, 400)


def test_a_deep_image_that_is_cut_short_or_huge_is_named(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    write_png("cut.png", deep_values(3)), write_tiff("huge.tif", deep_values(2, (30, 30)))
    Path("cut.png").write_bytes(Path("cut.png").read_bytes()[:120])
    with pytest.raises(sr.DataError, match=r"cut.png \(.*end of file.*huge.tif \(it has more than 500 pixels"):
        ImageScan.of([Path("cut.png"), Path("huge.tif")], 0).readable_rows("stop")


def test_a_mask_is_refused_if_8_bits_of_its_colours_would_merge_classes():
    classes = np.arange(24).reshape(4, 6, 1).repeat(3, 2) % 3
    write_png("apart.png", classes * 257), write_png("merged.png", classes)
    with changes.recording() as noted:
        assert masks.survey([Path("apart.png")], None, 0)[0]["colours"] == [0, 0x010101, 0x020202]
    assert [each["what"] for each in noted] == ["masks whose 16-bit colours are read with 8 bits"]
    with pytest.raises(sr.DataError, match=r"merged.png has classes that differ only in the low 8 bits"):
        masks.survey([Path("merged.png")], None, 0)


EVERY_MODE = ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"]
ORIENTED = [
    *(("png", mode, {}) for mode in EVERY_MODE),
    *(("tif", mode, {}) for mode in [*EVERY_MODE, "I;16B", "CMYK", "I", "F"]),
    *(("tif", mode, {"compression": "tiff_lzw"}) for mode in [*EVERY_MODE, "CMYK", "I", "F"]),
    *(("jpg", mode, {"quality": 100, "subsampling": 0}) for mode in ("L", "RGB", "CMYK")),
    *(("webp", mode, {"lossless": True}) for mode in ("RGB", "RGBA")),
    *(("avif", mode, {"quality": 100, "subsampling": "4:4:4", "speed": 10}) for mode in ("L", "RGB", "RGBA")),
]


@pytest.mark.parametrize(("suffix", "mode", "options"), ORIENTED, ids=str)
def test_an_image_or_mask_in_any_orientation_is_the_same_as_an_upright_copy(suffix, mode, options):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 4), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    files = [Path(f"{orientation}.{suffix}") for orientation in pictures.STORED]
    for file, (orientation, stored) in zip(files, pictures.STORED.items(), strict=True):
        image = Image.fromarray(stored(pixels if "A" in mode else pixels[..., :3]))
        image = (image.convert("I") if ";" in mode else image).convert(mode, dither=Image.Dither.NONE)
        pictures.save(image, file, exif=pictures.exif(orientation), **options)
    threshold = int(np.median(np.asarray(image.convert("RGB")).max(2))) + 1 if suffix == "jpg" else None
    surveyed, scan = masks.survey(files, threshold, 0), ImageScan.of(files, 0)
    assert scan.stats["size"].tolist() == [each["size"] for each in surveyed] == [[16, 24]] * 8
    form = masks.format_of(surveyed, threshold)
    assert len(np.unique(masks.read(files[0], form))) > 1
    for file in files[1:]:
        np.testing.assert_array_equal(loaded(file), loaded(files[0]))
        np.testing.assert_array_equal(masks.read(file, form), masks.read(files[0], form))


def test_only_files_that_earlier_versions_misread_get_a_new_digest():
    write_png("deep.png", deep_values(3)), write_png("deep grey.png", deep_values(1))
    for name, orientation in {"sideways.tif": 6, "upside down.tif": 3, "sideways.png": 6}.items():
        pictures.save(GREY, name, exif=pictures.exif(orientation))
    pictures.save(np.dstack([GREY] * 3), "sideways rgb.tif", exif=pictures.exif(6))
    files = reading.images_in(Path())
    digests = zip(files, ImageScan.of(files, 0).stats["digest"], strict=True)
    assert [file.name for file, own in digests if own.decode() != sha256(file)[:16]] == ["deep.png", "sideways.tif"]


def test_all_that_reading_leaves_out_is_noted_once_at_every_start():
    still, opaque = Image.fromarray(GREY), np.dstack([GREY, GREY | 255])
    pictures.save(still, "all/film.gif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    pictures.save(still, "all/camera.jpg", format="MPO", save_all=True, append_images=[still])
    pictures.save(np.dstack([GREY, GREY]), "all/glass.png"), pictures.save(opaque, "all/opaque.png")
    pictures.save(np.full((4, 6), np.nan, np.float32), "all/holes.tif")
    write_png("all/glass 16.png", deep_values(4))
    write_tiff("all/infrared.tif", deep_values(4), extrasamples=["unspecified"])
    tifffile.imwrite("all/pages.tif", np.stack([deep_values(3)] * 2), photometric="rgb")
    Path("all/notes.doc").touch(), Path("all/page.png").write_text("<html>")
    for _ in range(2):
        with changes.recording() as noted:
            scan = ImageScan.of(reading.images_in(Path("all")), 1)
            for row in scan.readable_rows("skip"):
                loaded(scan.paths[row])
        assert list(map(changes.describe, noted)) == [
            "Files left out, since they are not images: 1 (all/notes.doc)",
            "Files of which only the first frame or page is read: 2 (first: all/film.gif)",
            "Images whose transparent parts are put on white: 2 (first: all/glass 16.png)",
            "Images whose NaN or infinite pixels are read as 0: 1 (all/holes.tif)",
            "Images of which only grey or RGB is read: 1 (all/infrared.tif)",
            "Images skipped, since they cannot be read: 1 (all/page.png (it is not an image))",
        ]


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
