"""Reinforcement learning on groups of sampled replies."""

from .recipe import build

__all__ = ["build"]
