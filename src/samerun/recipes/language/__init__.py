"""What the text recipes share: loading a language model, chat templates, packing, losses and generation."""
