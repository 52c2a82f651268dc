"""Pure PyTorch, for any device."""
