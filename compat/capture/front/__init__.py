"""The model's forward as a flat function of tensors. Every route starts from it."""
