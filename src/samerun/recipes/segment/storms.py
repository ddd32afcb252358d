"""The demo data of `segment`. It is synthetic, and not real weather."""

import numpy as np

from . import icosahedron
from .signals import Signals

NAMES = {"0": "calm", "1": "cyclone", "2": "river"}

_SAMPLES, _LEVEL = 80, 4


def generated() -> Signals:
    """Moisture, pressure and wind. Cyclones are small round lows, and atmospheric rivers long moist bands."""
    rng, points = np.random.RandomState(0), icosahedron.grid(_LEVEL).vertices

    def somewhere() -> np.ndarray:
        direction = rng.normal(size=3)
        return direction / np.linalg.norm(direction)

    inputs, labels = [], []
    for _ in range(_SAMPLES):
        weather = 0.3 * np.sin(points @ rng.normal(size=(3, 3)) * 3) + rng.normal(0, 0.25, (len(points), 3))
        classes = np.zeros(len(points), np.int32)
        for _ in range(2):
            middle = somewhere()
            across = np.cross(middle, somewhere())
            strength = np.exp(-((points @ across / np.linalg.norm(across) / 0.09) ** 2) - 4 * (1 - points @ middle))
            weather += strength[:, None] * [1.2, 0, 0.5]
            classes[strength > 0.45] = 2
        for _ in range(3):
            strength = np.exp(-90 * (1 - points @ somewhere()))
            weather += strength[:, None] * [0.8, -1.0, 0.8]
            classes[strength > 0.45] = 1
        inputs.append(weather.astype(np.float32))
        labels.append(classes)
    return Signals(np.stack(inputs), np.stack(labels), _LEVEL, False, None)
