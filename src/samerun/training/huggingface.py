"""What the heads of transformers models divide their loss by."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samerun.base.denominators import IGNORED_LABEL, count_labels
from samerun.base.modules import is_pretrained

_NEXT_LABEL_HEADS = ("ForCausalLM", "LMHeadModel", "DoubleHeadsModel", "ForConditionalGeneration")
_ALIGNED_HEADS = ("XLNetLMHeadModel", "WithLMHeadModel", "CpmAntForCausalLM")


class Head:
    def __init__(self, model: Any) -> None:
        names = [cls.__name__ for cls in type(model).__mro__]
        is_split_off_decoder = any(type(part).__name__.endswith("DecoderWrapper") for part in model.children())
        is_aligned = model.config.is_encoder_decoder or is_split_off_decoder or names[0].endswith(_ALIGNED_HEADS)
        self._shifts = not is_aligned and any(name.endswith(_NEXT_LABEL_HEADS) for name in names)
        self._is_ctc = any(name.endswith("ForCTC") for name in names)
        self._ignored = getattr(model.config, "semantic_loss_ignore_index", IGNORED_LABEL)
        self.is_sum = self._is_ctc and model.config.ctc_loss_reduction == "sum"

    @classmethod
    def of(cls, model: nn.Module) -> "Head | None":
        inner = model.get_base_model() if hasattr(model, "peft_config") and not is_pretrained(model) else model  # type: ignore[operator]
        return cls(inner) if is_pretrained(inner) else None

    def count(self, batch: Any) -> float | torch.Tensor | None:
        """`None` where the loss is a mean over samples."""
        labels = self._labels(batch)
        if labels is None or self._is_ctc:
            return None
        return labels.numel() if labels.is_floating_point() else count_labels(labels, self._ignored)

    def predictions_and_targets(self, logits: torch.Tensor, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Lined up, and with the classes in dimension 1, as torch's losses and our metrics take them."""
        labels = self._labels(batch)
        if labels is None:
            return {"y_pred": logits}
        if self._shifts and "shift_labels" not in batch:
            logits = logits[..., :-1, :]
        has_classes_last = labels.ndim > 1 and logits.shape[:-1] == labels.shape
        return {"y_pred": logits.movedim(-1, 1) if has_classes_last else logits, "y": labels}

    def _labels(self, batch: Any) -> torch.Tensor | None:
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        if not isinstance(labels, torch.Tensor):
            return None
        return labels[..., 1:] if self._shifts and "shift_labels" not in batch else labels
