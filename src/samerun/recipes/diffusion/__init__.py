"""Diffusion models for images, from scratch or fine-tuned."""

from .recipe import build

__all__ = ["build"]
