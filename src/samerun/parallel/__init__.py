"""Where a run executes: its processes, its devices, and how the model is laid out on them."""
