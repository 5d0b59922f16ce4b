"""Copies of a block are tied, forward and backward. Blocks that only look alike are not."""

import torch

from tests import models
from tests.ir.graphs import workload_of
from tests.models import NearCopies


def parts_of(workload, block):
    segments = workload.segments
    nodes = [node for node in workload.graph.nodes if segments.names[segments.index[node]] == block]
    return [(node.backward, segments.twins[node]) for node in nodes if workload.analysis.rules[node].flops]


def test_the_layers_of_llama_are_twins():
    workload = workload_of(*models.llama(num_hidden_layers=3))
    first, second, third = (parts_of(workload, f"model.layers.{layer}") for layer in range(3))
    assert first == second == third
    assert len(set(first)) == len(first) == (7 + 1) + (14 + 1)


def test_a_frozen_weight_or_another_argument_makes_another_block():
    workload = workload_of(NearCopies(), (torch.randn(4, 4, requires_grad=True),))
    plain, frozen, scaled, last = (set(parts_of(workload, f"blocks.{block}")) for block in range(4))
    assert plain == last
    assert frozen and scaled and not plain & (frozen | scaled)
