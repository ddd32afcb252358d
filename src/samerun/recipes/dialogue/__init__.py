"""Teaching a language model to reply."""
