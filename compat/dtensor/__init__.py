"""A DTensor on which every op gives what it gives on the whole tensor, or raises.

Torch's own sharding rules are never used: they change with every release, and some read a shard as the whole or write
to a copy. An op runs on shards only where a rule here says that it may, and otherwise on whole tensors.
"""

from compat.dtensor.layouts import Layout, layout_for, splits_of, with_own_losses
from compat.dtensor.mirrors import write_watcher
from compat.dtensor.tensor import FromWhole, ToWhole, after_write, read_only, wrap

__all__ = [
    "FromWhole",
    "Layout",
    "ToWhole",
    "after_write",
    "layout_for",
    "read_only",
    "splits_of",
    "with_own_losses",
    "wrap",
    "write_watcher",
]
