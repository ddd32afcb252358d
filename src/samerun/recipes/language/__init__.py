"""What `dialogue` and `lm` share: loading a language model, adapters, packing and generation."""
