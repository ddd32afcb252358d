"""A pretrained text or image model with a classification head, and LoRA for it."""

import logging
from typing import Any

from torch import nn

from samerun import ConfigError, Parts, listing
from samerun.modeling import hub, lora
from samerun.modeling.adapter_format import AdapterFormat, base_weights

from .config import ClassifyConfig

logger = logging.getLogger(__name__)


class Pretrained:
    def __init__(self, name: str, run: ClassifyConfig, task: str, outputs: list[str]) -> None:
        """`task` is "Image" or "Sequence". A head for another number of classes is replaced."""
        options, problem = run.model, "regression" if run.is_regression else "single_label_classification"
        self._name, self._options, self._task = name, options, task
        auto_class = f"AutoModelFor{task}Classification"
        with hub.loading("model.name", name, options.revision):
            config = hub.config_of(name, options.revision)
            if type(config) not in getattr(hub.import_optional("transformers"), auto_class)._model_mapping:
                what = "images" if task == "Image" else "text, and no images were found in the data"
                raise ConfigError(f"model.name is {name}, a {config.model_type}, which cannot classify {what}.")
            config.id2label, config.problem_type = dict(enumerate(outputs)), problem
            config.label2id = {label: at for at, label in enumerate(outputs)}
            self.model, new = hub.load_with_new_weights(auto_class, name, revision=options.revision, config=config)
        hub.warn_of_router_losses(self.model, name)
        self._head = _head_of(self.model, name, new)

    def with_lora(self, parts: Parts, *, is_training: bool) -> Parts:
        """If LoRA is on, only adapters, the head and any other new weights train."""
        model, options = self.model, self._options.lora
        if options.rank is None:
            return parts
        targets, base = self._targets(), {} if is_training else base_weights(model)
        task = "SEQ_CLS" if self._task == "Sequence" else None
        config = lora.add_lora(model, options.model_copy(update={"targets": targets}), None, task_type=task)
        for name in self._head:
            model.get_submodule(name).requires_grad_()
        config.base_model_name_or_path, config.revision = self._name, self._options.revision
        config.modules_to_save = self._head
        if task is None:  # peft has no task type for images
            config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
        parts["handlers"] = [*parts["handlers"], lora.Reference(model, self._name, parts["preprocessing"])]
        parts["weight_format"] = AdapterFormat(model, config, base)
        return parts

    def _targets(self) -> list[str]:
        """By default the backbone's linear layers or, if it has none, its convolutions."""
        linear = nn.Linear | hub.import_optional("transformers").pytorch_utils.Conv1D
        layers: dict[str, Any] = dict(self.model.named_modules())
        in_head = [name for name in layers if f"{name}.".startswith(tuple(f"{part}." for part in self._head))]
        grouped = [name for name, each in layers.items() if getattr(each, "groups", 1) != 1]  # peft cannot merge those
        free = [name for name in layers if name not in in_head and name not in grouped]
        targets = self._options.lora.targets
        if targets in ([], [lora.ALL_LINEAR]):
            found = [name for name in free if isinstance(layers[name], linear)]
            if targets and not found:
                raise ConfigError(f"{self._name} has no linear layer but its head. Leave model.lora.targets out.")
            return found or [name for name in free if isinstance(layers[name], nn.Conv2d)]
        chosen = []
        for target in targets:
            named = [name for name in layers if f".{name}".endswith(f".{target}")]
            if named and set(named).isdisjoint(free):
                why = "a part of the head, all of which trains" if named[0] in in_head else "a grouped convolution"
                raise ConfigError(f"model.lora.targets names {target}, which is {why}. Leave it out.")
            # A name that is also in the head, such as dense, stands only for its layers in the backbone.
            chosen += [target] if set(named) <= set(free) else [name for name in named if name in free]
        return chosen


def _head_of(model: Any, name: str, new: list[str]) -> list[str]:
    """The modules beside the backbone, and those in it that have `new` weights. It refuses a backbone with gaps."""
    sizes = {child: sum(each.numel() for each in part.parameters()) for child, part in model.named_children()}
    backbone = model.base_model_prefix if model.base_model_prefix in sizes else max(sizes, key=sizes.__getitem__)
    inside = {key: model.get_parameter(key) for key in new if key.startswith(f"{backbone}.")}
    # Models for masked tokens or patches have no pooler, and some backbones hold the output layer themselves.
    lacking = [key for key, each in inside.items() if "pooler" not in key and len(each) != model.config.num_labels]
    hub.refuse_new_weights(model, name, [key for key in lacking if inside[key].ndim > 1])
    if lacking:  # such as a last norm, which starts as the identity
        logger.warning("%s has no weights for %s, which start anew.", name, listing(lacking, most=4))
    beside = [child for child, size in sizes.items() if size and child != backbone]
    return [*beside, *dict.fromkeys(key.rpartition(".")[0] for key in inside)]
