"""How a tensor is laid out on a mesh, and the moves between two such layouts."""
