"""The graph that is planned: its nodes, its repeated blocks, and the layouts of its values."""
