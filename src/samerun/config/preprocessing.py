"""Where a recipe's fitted preprocessing is saved: in each checkpoint, and beside each export's weights."""

import json
from pathlib import Path
from typing import Any

from samerun.checkpoint import sealed
from samerun.checkpoint.finding import locate_weights
from samerun.checkpoint.format import STATE, Checkpoint

PREPROCESSING = "preprocessing.json"
REGISTERED_AS = "recipe"


def saved_preprocessing(path: Path) -> Any:
    """Of a run, a checkpoint or an export. `None` if it has none, as weights from elsewhere do."""
    if ((path := locate_weights(path)) / STATE).exists():
        return Checkpoint.open(path).section("parts").get(REGISTERED_AS, {}).get("preprocessing")
    has_some = (path / sealed.MANIFEST).exists() and PREPROCESSING in sealed.verify(path)["files"]
    return json.loads((path / PREPROCESSING).read_bytes()) if has_some else None
