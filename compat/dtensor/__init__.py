"""A DTensor on which every op gives what it gives on the whole tensor, or raises.

Torch's own sharding rules are never used: they change with every release, and some read a shard as the whole or write
to a copy. An op runs on shards only where a rule here says that it may, and otherwise on whole tensors.
"""

from compat.dtensor.blocks import equalise_replicas, scales_layout, update_in_blocks
from compat.dtensor.layouts import Layout, layout_of, layout_under, with_own_losses
from compat.dtensor.mirrors import write_watcher
from compat.dtensor.muon import step_muon
from compat.dtensor.on_stage import OnStage
from compat.dtensor.tensor import ExactDTensor, FromWhole, ToWhole, after_write, laid_out, plain, read_only, wrap

__all__ = [
    "ExactDTensor",
    "FromWhole",
    "Layout",
    "OnStage",
    "ToWhole",
    "after_write",
    "equalise_replicas",
    "laid_out",
    "layout_of",
    "layout_under",
    "plain",
    "read_only",
    "scales_layout",
    "step_muon",
    "update_in_blocks",
    "with_own_losses",
    "wrap",
    "write_watcher",
]
