"""The benchmarks for one GPU charge neither side for the size of their fake group."""

import torch
import torch.distributed as dist

from compat.distributed.fake_collectives import one_copy_per_tensor


def _copies():
    """Ours gathers several tensors in one call, and `fully_shard` one flat tensor in place. There are four ranks."""
    functional, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    own, gathered, scattered = torch.arange(3.0), torch.arange(12.0), torch.empty(3)
    with (
        one_copy_per_tensor("cpu"),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        several = list(map(functional.wait_tensor, functional.all_gather_into_tensor_coalesced([own] * 5, 4, name)))
        summed = list(map(functional.wait_tensor, functional.reduce_scatter_tensor_coalesced(several, "sum", 4, name)))
        dist.all_gather_into_tensor(gathered, gathered[:3], async_op=True).wait()
        dist.reduce_scatter_tensor(scattered, gathered)
    assert all(torch.equal(each, own.repeat(4)) for each in (*several, gathered))
    assert all(torch.equal(each, own) for each in (*summed, scattered))
    return sum(event.name == "aten::copy_" for event in profile.events())


def test_a_fake_collective_launches_one_copy_for_each_tensor(fake_cuda):
    assert fake_cuda(_copies) == 2 * (5 + 1)
