import torch

from autoparallel.cost.memory import local_nbytes
from autoparallel.ir.nodes import Node
from autoparallel.ir.sharding.layout import PENDING, Split


def test_a_rank_is_charged_for_the_largest_chunk_and_for_all_of_a_pending_sum():
    value = Node("x", "input").add_result((10, 6), torch.bfloat16)
    assert local_nbytes(value, (Split(0, 1, 10), PENDING), (4, 2)) == 3 * 6 * 2
