"""Label every pixel of an image, or every vertex of a grid on the globe."""

import functools
from typing import Any

from samerun import DataError, Parts
from samerun.config.parts import default_sample_logging
from samerun.readers.splits import require_unchanged

from . import scores, signals
from .config import SegmentConfig
from .domain import Domain, LabelledData, Preprocessing, fit, ignored_value, split
from .overlay import overlays
from .plane import Plane
from .sphere import Sphere

_DOMAINS: dict[str, type[Domain]] = {"unet": Plane, "sphere": Sphere}
_SHOWN = 3


def build(config: SegmentConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Label each pixel of an image, or each point on the globe. With no data given, it finds generated storms."""
    if preprocessing is not None:
        domain = _DOMAINS[preprocessing["kind"]](config, preprocessing)
        parts = _parts(domain)
        parts["valid"] = lambda: _dataset(domain, *_validation(domain, None))
        return parts
    is_globe = config.data.train is None or signals.files_of(config.data.train)
    kind = config.model.name or ("sphere" if is_globe and config.data.masks is None else "unet")
    found = _DOMAINS[kind].find(config, False, None)
    domain = _DOMAINS[kind](config, fit(kind, _DOMAINS[kind], found, config))
    rows, (valid, valid_rows) = split(found, config)[0], _validation(domain, found)
    parts = _parts(domain)
    parts["train"], parts["valid"] = domain.dataset(found, rows, is_training=True), _dataset(domain, valid, valid_rows)
    parts["fingerprint"] = found.fingerprint + valid.fingerprint
    parts["_describe"] = lambda index: domain.name_of(found, rows[index])
    facts = {"classes": domain.fitted["names"], "channels": len(domain.fitted["mean"])}
    source = {"data": "generated storms, and not real weather"} if config.data.train is None else {}
    parts["summary"] = {
        "train": {"skipped": found.skipped, **facts, **source},
        "valid": {"skipped": 0 if valid is found else valid.skipped, **facts},
    }
    parts["handlers"] = default_sample_logging(config, parts, _SHOWN)
    return parts


def _parts(domain: Domain) -> Parts:
    dice_weight = domain.config.model.dice_weight
    return Parts(
        model=domain.model(),
        step_fn=lambda model, batch: scores.compute_loss(*domain.run(model, batch), dice_weight),
        count_fn=functools.partial(scores.count, dice_weight),
        metrics=scores.metrics(domain.fitted["names"], domain.fitted["background"]),
        preprocessing=domain.fitted,
        render_fn=functools.partial(overlays, domain),
        predict_fn=domain.predict,
    )


def _validation(domain: Domain, training: LabelledData | None) -> tuple[LabelledData, list[int]]:
    """`data.valid`, or else exactly the samples that training held out."""
    config, fitted = domain.config, domain.fitted
    if config.data.valid is None:
        found = training or domain.find(config, False, fitted["form"])
        now = [found.fingerprint, config.data.valid_fraction]
        require_unchanged(now, [fitted["training_data"], fitted["valid_fraction"]])
        return found, split(found, config)[1]
    found = domain.find(config, True, fitted["form"])
    known = {*fitted["classes"], ignored_value(config, type(domain), fitted["form"])}
    if unknown := sorted(found.values.keys() - known):
        raise DataError(
            f"{found.values[unknown[0]]} has the value {domain.format_value(unknown[0], fitted['form'])}, which no "
            "training mask has. Correct it, or name it in data.ignore_value."
        )
    return found, list(range(found.samples))


def _dataset(domain: Domain, found: LabelledData, rows: list[int]) -> Any:
    return domain.dataset(found, rows, is_training=False) if rows else None
