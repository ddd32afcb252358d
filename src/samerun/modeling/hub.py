"""Importing optional libraries, and loading from the Hugging Face hub or a local folder."""

import functools
import importlib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from samerun.base.errors import ConfigError, install_hint, listing
from samerun.base.modules import quiet_transformers as quiet_transformers  # recipes import it from here

logger = logging.getLogger(__name__)

_EXTRAS = {"transformers": "text", "peft": "text", "diffusers": "diffusion", "bitsandbytes": "quantize"}


def import_optional(name: str) -> Any:
    if name in ("peft", "bitsandbytes"):  # on some processors, importing the second downloads a kernel
        import_optional("transformers")
    try:
        found = importlib.import_module(name)
        if name == "transformers":
            _keep_hub_kernels_out()
        return found
    except ImportError:
        raise ConfigError(f"This needs {name}. {install_hint(_EXTRAS[name])}") from None


@functools.cache
def _keep_hub_kernels_out() -> None:
    """On a GPU, transformers downloads the newest version of some kernels and runs it, unless it is told not to."""
    from transformers.integrations import hub_kernels
    from transformers.utils import is_env_variable_true

    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    download: Any = getattr(hub_kernels, "get_kernel_hub", None)

    def download_if_asked(name: str, **options: Any) -> Any:
        if not is_env_variable_true("USE_HUB_KERNELS"):
            raise ConfigError(
                f"The model wants to download the kernel {name} and run it. If you trust that code, set the "
                "environment variable USE_HUB_KERNELS=YES."
            )
        return download(name, **options)

    # Some models, and any config.json that names a kernel, get there without looking at the variable.
    hub_kernels.get_kernel_hub = download_if_asked
    if kernels := sys.modules.get("kernels"):
        vars(kernels)["get_kernel"] = download_if_asked


@contextmanager
def loading(key: str, name: str, revision: str | None = None, *, needs_weights: bool = True) -> Iterator[None]:
    """Explains a failure to load `name`, which the config has under `key`, at `model.revision`."""
    import_optional("transformers")
    if revision is not None and Path(name).exists():  # the libraries would ignore it
        raise ConfigError(f"model.revision is for a model on the hub, and {key} is the local {name}. Leave it out.")
    if needs_weights and Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
        raise ConfigError(
            f"{key} is {name}, which holds only adapters. Merge them with samerun export and name that folder, or "
            "go on from them with --init-from and the same model keys."
        )
    try:
        with quiet_transformers():
            yield
    except ConfigError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        problem = _access_problem(error, name, revision) or (
            f"{str(error).splitlines()[0].rstrip('.')}. Name a model on the Hugging Face hub, or a folder that "
            "save_pretrained wrote, with safetensors weights."
        )
        raise ConfigError(f"Cannot load {key}={name}: {problem}") from None


def _access_problem(error: BaseException | None, name: str, revision: str | None) -> str | None:
    """The cause and the fix, if the hub has denied access. transformers reports some denials as connection errors."""
    from huggingface_hub import constants, errors

    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision}. Take model.revision from {constants.ENDPOINT}/{name}."
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Ask for access at {constants.ENDPOINT}/{name}, and {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):  # the hub hides whether a private one exists
        return (
            "it is no folder here, and the Hugging Face hub has no such repository, or it is private. Check the "
            f"name or, for access to a private one, {log_in}."
        )
    if error.response.status_code in (401, 403):
        reason = (error.server_message or f"HTTP {error.response.status_code}").rstrip(".")
        return (
            f"the Hugging Face hub denies access ({reason}). Check the name and, with a valid token that may read "
            f"this repository, {log_in}."
        )
    return None


def config_of(name: str, revision: str | None = None) -> Any:
    return import_optional("transformers").AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_model(auto_class: str, name: str, dtype: str = "float32", revision: str | None = None, **options: Any) -> Any:
    """`from_pretrained` of that class of transformers. It refuses a checkpoint that lacks weights."""
    model, new = load_with_new_weights(auto_class, name, dtype, revision, **options)
    refuse_new_weights(model, name, new)
    return model


def load_with_new_weights(
    auto_class: str, name: str, dtype: str = "float32", revision: str | None = None, **options: Any
) -> tuple[Any, list[str]]:
    """Also names the parameters that the checkpoint has no fitting values for. It runs no remote code or pickle."""
    load = getattr(import_optional("transformers"), auto_class).from_pretrained
    options |= {"use_safetensors": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
    model, found = load(name, dtype=getattr(torch, dtype), revision=revision, output_loading_info=True, **options)
    new = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    return model, [key for key, _ in model.named_parameters() if key in new]


def refuse_new_weights(model: Any, name: str, new: list[str]) -> None:
    if new:
        raise ConfigError(
            f"{name} has no weights that fit {listing(new, most=4)} of a {type(model).__name__}, so those would be "
            "random. It may have been saved for another task, or without its head. Name a complete checkpoint."
        )


def warn_of_router_losses(model: Any, name: str, applied: Collection[str] = ()) -> None:
    """The recipes compute their loss from the model's outputs, and so lack the terms that its own loss would add."""
    values = model.config.get_text_config(decoder=True).to_dict().items()
    weights = {key: each for key, each in values if re.search(r"(aux|z)_loss", key) and type(each) in (int, float)}
    if asked := [f"{key}={weight}" for key, weight in weights.items() if weight and key not in applied]:
        logger.warning(
            "The config of %s asks for an auxiliary loss (%s), which training does not apply. So nothing keeps the "
            "load on a mixture's experts balanced, which matters most in a long run or with new weights.",
            name,
            listing(asked),
        )


def tokenizer(key: str, name: str, revision: str | None = None) -> Any:
    with loading(key, name, revision, needs_weights=False):
        load = import_optional("transformers").AutoTokenizer.from_pretrained
        found = load(name, revision=revision, trust_remote_code=False)
    if len(found) <= len(found.added_tokens_decoder):  # a folder without one loads as an empty tokenizer
        raise ConfigError(f"{key} is {name}, which has no tokenizer. Save one there with save_pretrained.")
    return found


def vocabulary_of(tokenizer: Any) -> Any:
    """Plain data that tells tokenizers apart, for the key of a cache."""
    return tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())


def max_positions(model: Any) -> int | None:
    """The longest sequence that a text model can take."""
    limits = []
    for half in ("encoder", "decoder"):
        config = getattr(model.config, half, None) or model.config.get_text_config()
        if limit := getattr(config, "max_position_embeddings", None):
            limits.append(limit - 2 * config.model_type.endswith(("roberta", "mpnet", "camembert")))  # 2 are reserved
    return min((limit for limit in limits if limit > 0), default=None)


def max_length_for(model: Any, wanted: int | None, usual: int) -> int:
    limit = max_positions(model)
    if wanted is not None and limit is not None and wanted > limit:
        raise ConfigError(f"data.max_length is {wanted}, and the model has only {limit} positions. Lower it.")
    return wanted or min(usual, limit or usual)
