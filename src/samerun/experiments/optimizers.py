"""The optimizer that a config describes, or those that its recipe has made."""

import logging
import re
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ConfigError, listing
from samerun.config.optimizer import BIASES_AND_NORMS, CLASSES, options_of
from samerun.config.parts import Parts
from samerun.config.schema import Config
from samerun.training.optimizers import by_name

logger = logging.getLogger(__name__)

# The names by which the Hugging Face Trainer tells a norm's parameters.
_NAMED_AS_NORM = re.compile(r"layernorm|rmsnorm|(^|[._])norm($|\.)")
_TABLES = nn.Embedding | nn.EmbeddingBag


def of_recipe(config: Config, parts: Parts) -> Any:
    if (own := parts.get("optimizer")) is not None:
        _warn_of_unused_keys(config, own)
        return own
    model, options = parts["model"], checked_options(config)
    members = {config.optimizer.name: list(model.parameters())}
    if "muon" in options:
        members = _split_for_muon(model)
    if "sparseadam" in options:
        _require_sparse(model)
    exempt, made = _without_decay(model, no_decay_of(config)), {}
    for name, parameters in members.items():
        groups: Any = parameters
        if options[name].get("weight_decay") and any(each in exempt for each in parameters):
            groups = [
                {"params": [each for each in parameters if each not in exempt]},
                {"params": [each for each in parameters if each in exempt], "weight_decay": 0.0},
            ]
            groups = [group for group in groups if group["params"]]
        made[name] = CLASSES[name](groups, **options[name])
    return made if len(made) > 1 else made.popitem()[1]


def no_decay_of(config: Config) -> list[str]:
    return BIASES_AND_NORMS if config.optimizer.no_decay is None else config.optimizer["no_decay"]


def checked_options(config: Config) -> dict[str, dict[str, Any]]:
    """By the name of each class that will be made. It needs no model, so that a mistake shows before one is loaded."""
    name, usual = config.optimizer.name, type(config).model_fields["optimizer"].default
    if name == "lbfgs":
        raise ConfigError("optimizer.name=lbfgs runs a step several times, which a Trainer cannot. Use an sr.Engine.")
    options: dict[str, dict[str, Any]] = {name: {}}
    if name == "muon":  # scaled so that the learning rate that suits AdamW suits both
        options = {"muon": {"adjust_lr_fn": "match_rms_adamw"}, "adamw": {}}
    for key, value in config.optimizer:
        if key in ("name", "no_decay") or value is None:
            continue
        takers = [each for each in options if key in options_of(each)]
        if not takers and value != getattr(usual, key, None):
            raise ConfigError(f"optimizer.{key} is not an option of {name}. Leave it out, or change optimizer.name.")
        for each in takers:
            options[each][key] = tuple(value) if isinstance(value, list) else value
    for each, own in options.items():
        own["lr"] = config.train.lr
        _try_a_step(each, own)
    return options


def _try_a_step(name: str, options: dict[str, Any]) -> None:
    weight = torch.ones(2, 2, requires_grad=True)
    weight.grad = torch.ones(2, 2).to_sparse(1) if name == "sparseadam" else torch.ones(2, 2)
    try:
        CLASSES[name]([weight], **options).step()
    except (ValueError, TypeError, RuntimeError, LookupError, AssertionError) as error:
        given = listing(f"optimizer.{key}={value}" for key, value in options.items() if key != "lr")
        raise ConfigError(f"torch's {name} refuses {given}: {str(error).rstrip('.')}. Change one of them.") from None


def _without_decay(model: nn.Module, words: list[str]) -> set[torch.Tensor]:
    """Of the parameters that train. "norm" also finds a normalisation layer by its class."""
    named = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    found: set[torch.Tensor] = set()
    for word in words:
        if word == "norm":
            layers = {name for name, each in model.named_modules() if "Norm" in type(each).__name__}
            own = [name for name in named if name.rpartition(".")[0] in layers or _NAMED_AS_NORM.search(name.lower())]
        else:
            own = [name for name in named if word.lower() in name.lower()]
        if not own and word not in BIASES_AND_NORMS:
            raise ConfigError(
                f"optimizer.no_decay has {word!r}, which is in the name of no parameter that trains. "
                f"They are: {listing(named, most=8)}."
            )
        found |= {named[name] for name in own}
    return found


def _split_for_muon(model: Any) -> dict[str, list[Any]]:
    """Muon is for hidden matrices: not for an embedding, the first or the last layer, a convolution or a vector."""
    layers = [each for each in model.modules() if any(own.ndim > 1 for own in each.parameters(recurse=False))]
    outer = [*layers[:1], *layers[-1:], *(each for each in layers if isinstance(each, _TABLES))]
    heads = (each.get_output_embeddings() for each in model.modules() if hasattr(each, "get_output_embeddings"))
    outer += [head for head in heads if isinstance(head, nn.Module)]
    others = {parameter for layer in outer for parameter in layer.parameters(recurse=False)}
    others |= {each for name, each in model.named_parameters() if "token" in name or "embed" in name}
    members: dict[str, list[Any]] = {"muon": [], "adamw": []}
    for each in model.parameters():
        members["muon" if each.ndim == 2 and each.requires_grad and each not in others else "adamw"].append(each)
    if members["muon"]:
        logger.info("Muon trains %d hidden matrices, and AdamW the other parameters.", len(members["muon"]))
    else:
        logger.warning("optimizer.name is muon, and the model has no hidden matrix for it. AdamW trains all of it.")
    return {name: parameters for name, parameters in members.items() if parameters}


def _require_sparse(model: nn.Module) -> None:
    sparse = {each.weight for each in model.modules() if isinstance(each, _TABLES) and each.sparse}
    if dense := [name for name, each in model.named_parameters() if each.requires_grad and each not in sparse]:
        raise ConfigError(
            f"optimizer.name=sparseadam takes only sparse embeddings, unlike {listing(dense, most=3)}. Use adam."
        )


def _warn_of_unused_keys(config: Config, own: Any) -> None:
    """Of each key that the user has changed, and whose value none of the recipe's optimizers has."""
    groups = [
        {"name": type(optimizer).__name__.lower(), "no_decay": [], **options}
        for optimizer in by_name(own).values()
        for options in (optimizer.defaults, *optimizer.param_groups)
    ]
    for section, key in [("train", "lr"), *(("optimizer", key) for key, _ in config.optimizer)]:
        value, field = config[section][key], type(config[section]).model_fields.get(key)
        if value != (field and field.default) and all(group.get(key) != value for group in groups):
            logger.warning(
                "The recipe makes its own optimizers, and none of them has %s=%s. If it should, read config.%s in "
                "the recipe.",
                *(f"{section}.{key}", value, f"{section}.{key}"),
            )
