"""Classification of tables, images or text."""

from .recipe import build

__all__ = ["build"]
