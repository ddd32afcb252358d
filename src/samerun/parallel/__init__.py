"""Where a run executes: its device, and its place among the processes."""
