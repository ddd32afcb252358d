"""Teaching a language model plain text."""
