"""A projection to a vocabulary and its loss, arranged so that the logits need never exist whole."""
