"""Learning from preferences between replies."""

from .recipe import build

__all__ = ["build"]
