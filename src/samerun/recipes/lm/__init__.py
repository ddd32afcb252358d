"""Training a causal language model on plain text."""

from .recipe import build

__all__ = ["build"]
