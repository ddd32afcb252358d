"""The run folder, logs, progress and TensorBoard."""
