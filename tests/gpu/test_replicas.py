"""On a GPU some kernels add in no fixed order. Ranks that repeat one must still hold the same numbers afterwards."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.utils._python_dispatch import TorchDispatchMode

from autoparallel import AutoParallel
from compat import ops
from compat.kernels import packed
from tests.models import Function
from tests.parity import as_inputs, assert_same, by_batch, placed, step
from tests.runtime.tools import parallel

pytestmark = pytest.mark.quick


class Atomics(TorchDispatchMode):
    """Each rank rounds these sums in a way of its own, unless deterministic kernels are asked for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        unordered = ops.operator_name(op) in (
            "aten::index_add",
            "aten::scatter_add",
            "aten::upsample_linear1d_backward",
        )
        has_no_other = "upsample" in ops.operator_name(op)
        if unordered and (has_no_other or not torch.are_deterministic_algorithms_enabled()):
            return result * (1 + 1e-6 * dist.get_rank())
        return result


class Scatters(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, index):
        summed = x.new_zeros(3, 4).index_add(0, index, self.first(x))
        picked = self.second(summed).gather(0, index[:, None].expand(-1, 4))
        return nn.functional.interpolate(picked[None], scale_factor=2, mode="linear"), summed


def _replicas(mesh, seeds):
    torch.manual_seed(0)
    model, inputs = Scatters(), (torch.randn(6, 4), torch.tensor([0, 2, 2, 1, 0, 2]))
    expected, held = step(model, as_inputs(inputs)), []
    with AutoParallel(model, lambda: inputs, mesh, cluster="h100") as autop:
        autop.pin("*.*", (Replicate(),) * 2)
        autop.add_output_constraints([None, (Replicate(),) * 2])
        for seed in seeds:
            module = autop.apply_placement(autop.optimize_placement() if seed is None else autop.random_placement(seed))
            with Atomics():
                actual = step(module, as_inputs(by_batch(x, mesh) for x in inputs))
            assert_same(actual, expected)
            held.append(
                [
                    actual[name].to_local().tolist()
                    for name in actual
                    if name.startswith(("grad f", "grad s", "output[1]"))
                ]
            )
    assert not torch.are_deterministic_algorithms_enabled()
    return held


def test_replicated_outputs_and_gradients_are_equal_to_the_bit(ranks):
    first, *others = ranks.run(_replicas, (2, 2), [None, 0, 1, 2, 3])
    assert others == [first] * 3


def _input_gradient(mesh, options):
    torch.manual_seed(0)
    upsampled = Function(lambda x: nn.functional.interpolate(x, scale_factor=2, mode="linear").square().mean())
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), upsampled), torch.randn(4, 1, 4)
    expected, layout = step(copy.deepcopy(model), as_inputs([x.clone().requires_grad_()])), (Replicate(),)
    with AutoParallel(model, lambda: (x.requires_grad_(),), mesh, cluster="h100", **options) as autop:
        autop.add_input_constraints([layout])
        module = autop.apply_placement()
    with Atomics():
        actual = step(module, as_inputs([placed(x, mesh, layout)]))
    assert_same(actual, expected)
    return actual["grad of input 0"].to_local().tolist()


@pytest.mark.parametrize("options", [{}, {"microbatches": 2, "roles": ("pipeline",)}], ids=["whole", "pipeline"])
def test_the_replicas_of_an_inputs_gradient_are_equal_to_the_bit(ranks, options):
    first, second = ranks.run(_input_gradient, (2,), options)
    assert first == second


class NoOrderedKernel(TorchDispatchMode):
    """As CUDA has none for these ops. A tensor counts as on the GPU until it has been moved to the CPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if ops.operator_name(op) not in ("aten::index_reduce", "aten::segment_reduce") or hasattr(args[0], "moved"):
            return result
        if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(
                f"{op} has no deterministic kernel, but you set 'torch.use_deterministic_algorithms(True)'"
            )
        return result * (1 + 1e-6 * dist.get_rank())


def _moved(tensor):
    clone = tensor.clone()
    clone.moved = True
    return clone


def _reduced(mesh):
    torch.manual_seed(0)
    inputs = torch.randn(6, 4), torch.tensor([0, 2, 2, 1, 0, 2])
    model = Function(
        lambda x, index: (
            x.new_ones(3, 4).index_reduce(0, index, x, "prod"),
            torch.segment_reduce(x, "sum", lengths=torch.full((2,), 3), unsafe=True),
        )
    )
    with AutoParallel(model, lambda: inputs, mesh, cluster="h100") as autop:
        autop.add_output_constraints([(Replicate(),)] * 2)
        module = autop.apply_placement()
    with NoOrderedKernel(), mock.patch.object(torch.Tensor, "cpu", _moved):
        results = module(*(by_batch(x, mesh) for x in inputs))
    return all(torch.equal(ours.to_local(), own) for ours, own in zip(results, model(*inputs), strict=True))


def test_an_op_with_no_rule_or_no_deterministic_kernel_leaves_replicas_equal(ranks):
    assert ranks.run(_reduced, (2,)) == [True] * 2


class Addresses(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.native_dropout.default:
            self.seen.append(args[0].data_ptr() % 16)
        return op(*args, **kwargs or {})


def _dropout_addresses(mesh):
    module, x = parallel(nn.Dropout(), (torch.ones(8, 4),), mesh), torch.ones(17)[1:].view(4, 4)
    assert packed(x) is not x
    with Addresses() as spy:
        module(x)
    return spy.seen


def test_dropout_gets_an_aligned_input_since_cuda_draws_by_its_address(ranks):
    assert ranks.run(_dropout_addresses, (2,)) == [[0], [0]]
