"""Training from a config: typed settings, the built-in recipes and the readers they share."""
