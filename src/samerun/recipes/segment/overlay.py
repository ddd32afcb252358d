"""A sample, its true classes and its predicted ones, side by side."""

import colorsys
from typing import Any

import torch
import torch.nn.functional as F

from samerun.modeling.panels import grid
from samerun.readers.images.reading import fit_within

from .domain import IGNORE_INDEX, Domain

_SHORTEST_SIDE, _LONGEST_SIDE, _OPACITY = 128, 384, 0.55
_PANELS = ["image", "truth", "prediction"]


def overlays(domain: Domain, model: Any, batch: Any) -> list[Any]:
    """The background is not coloured, and ignored pixels are striped."""
    hues = (at * 0.618 % 1 for at in range(len(domain.fitted["classes"])))
    colours = torch.tensor([colorsys.hsv_to_rgb(hue, 0.9, 1) for hue in hues])
    rendered, names, background = [], domain.fitted["names"], domain.fitted["background"]
    for inputs, logits, labels in zip(batch["inputs"], *domain.run(model, batch), strict=True):
        image, truth, predicted = (domain.as_image(each).cpu() for each in (inputs, labels, logits.argmax(0)))
        size = fit_within((truth.shape[0], truth.shape[1]), _LONGEST_SIDE)
        size = (size[0] * (zoom := -(-_SHORTEST_SIDE // max(size))), size[1] * zoom)
        image = F.interpolate(image[None].nan_to_num(0, 0, 0), size)[0]
        # A signal shows its first channel. Contrast is stretched, since 16-bit images are often nearly black.
        if domain.fitted["kind"] != "unet" or len(image) != 3:
            image = ((image[0] - image[0].min()) / (image[0].max() - image[0].min()).clamp(min=1e-30)).expand(3, -1, -1)
        panels = [image]
        for each in (F.interpolate(each[None, None].float(), size)[0, 0].long() for each in (truth, predicted)):
            is_class = (each != IGNORE_INDEX) & (each != background)
            is_stripe = (each == IGNORE_INDEX) & ((torch.arange(size[0])[:, None] + torch.arange(size[1])) % 6 < 3)
            panels.append(image.lerp(colours[each.clamp(min=0)].permute(2, 0, 1), _OPACITY * is_class) * ~is_stripe)
        found = [at for at in torch.cat([truth, predicted]).unique().tolist() if at not in (IGNORE_INDEX, background)]
        key = {names[at]: tuple((255 * colours[at]).round().int().tolist()) for at in found}
        notes = [f"From the left: {', '.join(_PANELS)}.", *[f"Coloured as in the key: {', '.join(key)}."] * bool(key)]
        notes += [f"Not coloured: {names[background]}."]
        notes += ["Striped: ignored."] * bool((truth == IGNORE_INDEX).any())
        pixels = [(255 * each).round().clamp(0, 255).byte() for each in panels]
        rendered.append(grid([pixels], " ".join(notes), columns=_PANELS, key=key))
    return rendered
