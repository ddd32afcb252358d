"""Fine-tuning a language model on conversations."""

from .recipe import build

__all__ = ["build"]
