"""Which samples make step k, and how they are read."""
