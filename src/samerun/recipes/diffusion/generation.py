"""Generating images: a grid at each evaluation, and a folder of them for `samerun predict`."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from samerun import ConfigError, DataError, Engine, Handler, Trainer, log, rank
from samerun.modeling.panels import grid
from samerun.readers import text
from samerun.readers.images.reading import is_image
from samerun.readers.images.scan import ImageScan
from samerun.readers.paths import new_folder

from .config import DiffusionConfig
from .images import ImageSet
from .samples import Conditioner, InitialNoise, Request, Samples

logger = logging.getLogger(__name__)

_MAX_CLASSES, _OTHER_ROWS = 10, 4
_SMALLEST_CELL = 32
_IMAGES_AT_ONCE = 256


@dataclass(frozen=True)
class ImageGenerator:
    config: DiffusionConfig
    conditioner: Conditioner

    def generate(self, trainer: Any, requests: list[Request], first: int = 0) -> torch.Tensor:
        """(requests, count, channels, height, width)."""
        sampling = self.config.sampling
        inputs = InitialNoise(requests, self.conditioner, sampling.count, sampling.seed, first)
        images = trainer.predict(inputs, lambda model, batch: model.generate(batch, sampling))
        return torch.as_tensor(images).view(len(requests), sampling.count, *images.shape[1:])

    def grid_requests(self, valid: Samples) -> list[Request]:
        prompts, classes = self.config.sampling.prompts, self.conditioner.fitted["classes"]
        self.conditioner.note_cut(prompts, "prompts", lambda at: "sampling.prompts")
        if prompts := prompts or classes[:_MAX_CLASSES]:
            return self._checked([valid.request(at % len(valid))._replace(prompt=p) for at, p in enumerate(prompts)])
        count = min(_OTHER_ROWS, len(valid))
        return [valid.request(at * len(valid) // count) for at in range(count)]

    def predict(self, trainer: Trainer, data: Path | None, out: Path) -> None:
        """The output is a valid training folder: it has a subfolder for each class, or a file of captions."""
        requests, condition = self._checked(self._requests(data)), self.conditioner.fitted["condition"]
        prompts = [request.prompt for request in requests]
        self.conditioner.note_cut(prompts, "prompts", lambda at: repr(prompts[at]))
        at_once, listed = max(1, _IMAGES_AT_ONCE // self.config.sampling.count), []
        with new_folder(out) as staging:
            for first in range(0, len(requests), at_once):
                images = self.generate(trainer, requests[first : first + at_once], first)
                for number, copies in enumerate(images if rank() == 0 else (), first):
                    prompt = requests[number].prompt
                    for copy, image in enumerate(copies):
                        name = Path(prompt if condition == "class" else "", f"{number:05d}-{copy:03d}.png")
                        (staging / name).parent.mkdir(exist_ok=True)
                        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy(force=True)).save(staging / name)
                        listed.append(json.dumps({"file_name": name.as_posix(), "text": prompt}) + "\n")
            if condition == "caption":
                (staging / "metadata.jsonl").write_text("".join(listed))

    def _requests(self, data: Path | None) -> list[Request]:
        config, fitted = self.config, self.conditioner.fitted
        has_control, has_images = config.trains == "controlnet", data is not None and (data.is_dir() or is_image(data))
        if has_images != bool(has_control or self.conditioner.reference_side):
            raise ConfigError(
                "This model takes no image. Leave out --data, or give it a file with a class or a caption to a line."
                if has_images
                else "This model is conditioned on an image. Name a folder of them with --data."
            )
        if data is not None and has_images:
            image_set = ImageSet.in_folder(data, None, config)
            assert isinstance(image_set.images, ImageScan)
            image_set.note_fitting(3, self.conditioner.size if has_control else (self.conditioner.reference_side,) * 2)
            own = [] if config.sampling.prompts else image_set.prompts(fitted["condition"], config.data.caption)
            return [
                Request(prompt, (image_set, row), Path(path) if has_control else None)
                for row, path in enumerate(image_set.images.paths)
                for prompt in config.sampling.prompts or [own[row]]
            ]
        prompts = config.sampling.prompts if data is None else list(filter(None, map(str.strip, text.lines(data))))
        if data is not None and not prompts:
            raise DataError(f"{data} has nothing in it. Write a class or a caption on each line.")
        if fitted["condition"] == "caption" and not (prompts or config.data.caption):
            logger.warning("No caption is given, so an empty one is used. Add sampling.prompts=TEXT, or --data FILE.")
        return list(map(Request, prompts or fitted["classes"] or [config.data.caption or ""]))

    def _checked(self, requests: list[Request]) -> list[Request]:
        condition = self.conditioner.fitted["condition"]
        for request in requests:
            if condition == "class":
                self.conditioner.label_of(request.prompt)
            elif condition == "none" and request.prompt:
                raise ConfigError("This model has learned neither classes nor captions, so give it no prompts.")
        return requests


class SampleGrid(Handler):
    """A row for each request, after its conditioning image if it has one."""

    def __init__(self, generator: ImageGenerator, requests: list[Request]) -> None:
        self._generator = generator
        self._requests = requests

    def after_evaluation(self, engine: Engine) -> None:
        cells = self._generator.generate(engine, self._requests)
        if self._requests[0].control is not None:
            controls = torch.stack([self._generator.conditioner(each)["control"] for each in self._requests])
            cells = torch.cat([(255 * controls[:, None]).round().byte(), cells.expand(-1, -1, 3, -1, -1)], dim=1)
        zoom = max(1, _SMALLEST_CELL // max(cells.shape[3:]))
        cells = cells.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4)
        prompts = [request.prompt for request in self._requests]
        notes = ["Generated images.", *[f"The rows are for: {'; '.join(prompts)}."] * any(prompts)]
        notes += ["The first in each row is the conditioning image."] * (self._requests[0].control is not None)
        log("samples", grid([list(row) for row in cells], " ".join(notes), rows=prompts))
