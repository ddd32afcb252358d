"""The trainer: the update, evaluation, schedules, saving and resuming."""
