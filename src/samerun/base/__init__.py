"""Small things that every other package needs."""
