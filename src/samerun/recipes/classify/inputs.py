"""Which kind of input the data is."""

import logging
from typing import Any

from samerun import ConfigError
from samerun.readers.tables.kinds import kind_of

from .config import ClassifyConfig
from .images import Pictures
from .kind import InputKind
from .rows import Rows
from .tabular import Tabular
from .texts import Texts

logger = logging.getLogger(__name__)

KINDS: dict[str, type[InputKind]] = {"table": Tabular, "images": Pictures, "text": Texts}


def kind_for(rows: Rows, targets: list[str], config: ClassifyConfig) -> str:
    data, name = config.data, config.model.name
    if data.text is not None:
        return "text"
    if rows.pixels is not None or rows.table.lists_files or data.image is not None:
        return "images"
    column = None if name == "mlp" else rows.image_column()
    if column and column not in (*targets, *map(rows.table.find, data.ignore)):
        logger.info("Learning from the images in column %r. For the other columns, set model.name=mlp.", column)
        return "images"
    if name == "cnn":
        raise ConfigError(
            "model.name=cnn needs images. Name the column of their files in data.image or, if the columns are "
            "pixels, give their shape, as in data.image_shape=[28,28]."
        )
    return "text" if config.is_pretrained else "table"


def id_columns(rows: Rows, targets: list[str], features: Any) -> list[str]:
    if "left_out" in features:
        return [name for name, reason in features["left_out"].items() if reason == "id-like"]
    others = [name for name in rows.table.cells if name not in targets]
    return [name for name in others if kind_of(rows.table, name) == "id-like" and name not in features.values()]
