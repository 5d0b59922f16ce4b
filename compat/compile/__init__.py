"""Control what `torch.compile` sees of a step."""
