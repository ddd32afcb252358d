"""The keys of `classify`."""

from typing import Literal

from pydantic import Field

from samerun.recipes.config import Config, Train
from samerun.recipes.section import Count, InputPath, Names, Section


class Data(Section):
    train: InputPath | None = None
    """A table: CSV or other delimited text, xlsx or Parquet; null is scikit-learn's digits."""
    target: str | None = None
    """The column to predict."""
    valid: InputPath | None = None
    """A table to evaluate on; null holds out part of the training table."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The share of each class to hold out; 0 for no evaluation."""
    ignore: Names = Field(default=[])
    """Columns to leave out."""
    numeric: Names = Field(default=[])
    """Columns to take as numbers, whatever they look like."""
    categorical: Names = Field(default=[])
    """Columns to take as categories, whatever they look like."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark; null works it out."""
    encoding: str | None = None
    """Of a text file; null reads UTF-8, UTF-16, UTF-32 and Windows-1252."""


class Model(Section):
    name: Literal["mlp"] = "mlp"
    """The kind of model."""
    hidden: list[Count] = Field(default=[128, 128])
    """The width of each hidden layer; [] is logistic regression."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """After each hidden layer."""


class ClassifyConfig(Config):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train(epochs=30, lr=3e-3)
