"""Finding, checking and reading images and masks."""
