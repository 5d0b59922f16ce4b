"""What `torch.compile` sees of a step."""
