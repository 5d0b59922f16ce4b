"""Offloading: keeping saved activations, frozen weights and the optimizer's state in the host's memory.

`Placed.offloaded` says which tensors, and `search/offloading.py` chooses them. `runtime/offload/` keeps weights and
state there between steps.
"""
