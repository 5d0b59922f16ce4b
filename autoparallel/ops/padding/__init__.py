"""How added rows and positions pass through each kind of op. `passes/padding.py` makes a proof of these."""
