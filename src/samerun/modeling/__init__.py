"""PyTorch code that recipes share: Hugging Face loading, LoRA, augmentation, packed attention and a chunked loss."""
