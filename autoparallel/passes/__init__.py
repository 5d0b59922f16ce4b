"""The passes over a graph and over its schedule. `order.py` lists them."""
