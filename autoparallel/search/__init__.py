"""From a model and a mesh to a Plan: price every choice, solve, simulate, and keep the fastest that fits."""
