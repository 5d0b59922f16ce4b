"""A model that is parallelized in place. The largest parts that can be captured are planned, and the rest is Python."""
