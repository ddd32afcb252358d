"""The checkpoint format, the folder that holds checkpoints, and what is kept."""
