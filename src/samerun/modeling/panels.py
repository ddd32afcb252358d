"""Pictures in a labelled grid, for a recipe's samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]

_GAP, _LINE, _SWATCH, _LONGEST_LABEL = 4, 18, 12, 28


def grid(
    cells: Sequence[Sequence[torch.Tensor]],
    description: str,
    *,
    columns: Sequence[str] = (),
    rows: Sequence[str] = (),
    key: Mapping[str, Colour] | None = None,
) -> Image.Image:
    """`cells` are rows of uint8 images of one size, as (C, H, W). The report shows `description` as the caption."""
    font: Any = ImageFont.load_default(13)
    rows = [_shortened(name) for name in rows]
    height, width = (side + _GAP for side in cells[0][0].shape[1:])
    left, top = max((round(font.getlength(name)) + 2 * _GAP for name in rows if name), default=0), _LINE * bool(columns)
    right, bottom = left + width * len(cells[0]) - _GAP, top + height * len(cells)

    entries, x, y = [], 0.0, bottom
    for name, colour in (key or {}).items():
        span = _SWATCH + font.getlength(name := _shortened(name)) + 4 * _GAP
        x, y = (0, y + _LINE) if x and x + span > right else (x, y)
        entries.append((x, y, name, colour))
        x, right = x + span, max(right, round(span))

    picture = Image.new("RGB", (right, y + _LINE if entries else bottom - _GAP), "white")
    draw = ImageDraw.Draw(picture)
    for row, images in enumerate(cells):
        for column, image in enumerate(images):
            pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy(force=True)
            picture.paste(Image.fromarray(pixels), (left + column * width, top + row * height))
    for column, name in enumerate(columns):
        draw.text((left + column * width, _LINE / 2), name, "black", font, "lm")
    for row, name in enumerate(rows):
        draw.text((0, top + (row + 0.5) * height), name, "black", font, "lm")
    for x, y, name, colour in entries:
        draw.rectangle([x, y + 3, x + _SWATCH, y + 3 + _SWATCH], colour, "black")
        draw.text((x + _SWATCH + _GAP, y + _LINE / 2), name, "black", font, "lm")
    picture.info["Description"] = description
    return picture


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 3]}..."
