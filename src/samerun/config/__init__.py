"""Loading, overriding, validating and hashing a config, and finding the recipe that it names."""
