"""Compute a projection to a vocabulary and its loss in chunks of tokens, so that the logits never exist whole."""
