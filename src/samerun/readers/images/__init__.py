"""What the recipes for images share: finding, checking, reading and augmenting them."""
