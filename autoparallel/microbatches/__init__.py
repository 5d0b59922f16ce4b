"""Split a step over time: what runs once before the microbatches, for each of them, and once after."""
