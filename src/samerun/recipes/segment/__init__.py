"""Labelling every pixel of an image, or every vertex of a grid on the globe."""
