"""The version of samerun."""

__version__ = "0.2.0"
