"""Nested settings as dotted keys with text values, as a command line has them."""

import json
from collections.abc import Callable, Mapping
from typing import Any


def dotted(values: Mapping[str, Any], is_section: Callable[[dict[Any, Any]], bool] = bool) -> dict[str, Any]:
    """A dict that is no section stays one value. By default that is an empty one."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and is_section(value):
            flat |= {f"{key}.{inner}": each for inner, each in dotted(value, is_section).items()}
        else:
            flat[str(key)] = value
    return flat


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
