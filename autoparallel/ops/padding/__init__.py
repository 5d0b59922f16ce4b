"""How added rows and positions pass through each kind of op. `passes/padding.py` builds its proof from these."""
