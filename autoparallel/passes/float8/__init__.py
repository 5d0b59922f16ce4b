"""Matrix products in float8.

`choose.py` is the pass behind `float8=True`, and `casts.py` turns its products into instructions. `converted.py` is for
models that cast their tensors themselves, as torchao's do. `ops.py` and `cost.py` have what they share.
"""
