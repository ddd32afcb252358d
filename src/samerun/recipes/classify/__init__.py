"""The `classify` recipe."""
