"""The order of a placed graph's work, and what the simulator predicts for it."""
