"""Optional libraries, and loading what they keep on the Hugging Face hub or in a folder."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError

from samerun.base.errors import ConfigError
from samerun.base.modules import quiet_transformers

SAFELY = {"use_safetensors": True, "trust_remote_code": False}

_EXTRAS = {"transformers": "text", "peft": "text", "diffusers": "diffusion"}


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(f'This needs {name}. Install samerun with its extra "{_EXTRAS[name]}".') from None


@contextmanager
def loading(key: str, name: str) -> Iterator[None]:
    library("transformers")
    try:
        with quiet_transformers():
            yield
    except ConfigError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot load {key}={name}: {str(error).splitlines()[0].rstrip('.')}. Name a model on the Hugging "
            "Face hub, or a folder that save_pretrained wrote, with safetensors weights."
        ) from None
