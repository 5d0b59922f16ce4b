"""The graph that is planned: its nodes, how a capture becomes them, and its blocks."""
