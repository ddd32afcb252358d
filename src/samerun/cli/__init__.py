"""The `samerun` command."""
