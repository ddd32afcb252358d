"""Segmentation of images, or of signals on the globe."""

from .recipe import build

__all__ = ["build"]
