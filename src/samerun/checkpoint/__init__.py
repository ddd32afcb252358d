"""Checkpoints: what is saved and in which format, retention and exports, the run folder's lock, and the mirror."""
