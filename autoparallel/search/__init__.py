"""Search for a model's plan on a mesh: price every choice, solve, simulate, and keep the fastest that fits."""
