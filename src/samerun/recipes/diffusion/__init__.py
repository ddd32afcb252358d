"""Teaching a model to draw, by taking noise away."""
