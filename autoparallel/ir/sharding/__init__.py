"""How a tensor lies on a mesh, and the moves between two such layouts."""
