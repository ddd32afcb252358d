"""Trying many settings of one experiment, each as an ordinary run."""
