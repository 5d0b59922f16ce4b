"""A cluster of round numbers."""

from autoparallel.cost.cluster import Cluster
from autoparallel.cost.moves import NETWORK_EFFICIENCY, NODE_EFFICIENCY

US = 1e-6
MB = 10**6
# A megabyte takes 1 us to read or write, 10 us over a link inside a node, and 100 us over a network card.
PAPER = Cluster(
    "paper",
    memory_nbytes=1 << 40,
    half_flops=1e15,
    float_flops=1e14,
    memory_bandwidth=1e12,
    node_bandwidth=1e11 / NODE_EFFICIENCY,
    network_bandwidth=1e10 / NETWORK_EFFICIENCY,
    devices_per_node=8,
    launch_seconds=1 * US,
    collective_seconds=10 * US,
    node_hop_seconds=2 * US,
    network_hop_seconds=10 * US,
    element_rate=1e11,
    matmul_efficiency=1.0,
    attention_efficiency=1.0,
    memory_efficiency=1.0,
    host_seconds=0.0,
    overlap_slowdown=0.0,
    clock_spread=0.0,
)
