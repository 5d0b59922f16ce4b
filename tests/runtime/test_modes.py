"""The module follows one process through whatever a training loop does with it."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel, auto_parallel
from tests.parity import assert_same, by_batch, check_parity, whole
from tests.runtime.tools import parallel, state_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.frozen = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6).requires_grad_(False)
        self.tied, self.unused, self.side = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 5)
        self.tied.weight = self.first.weight

    def forward(self, x):
        hidden = self.frozen(self.norm(self.first(x).tanh()))
        return self.tied(hidden.sin()) * (2 if self.training else 3), self.side(hidden)


def train(model, x, y):
    out, side = model(x)
    (whole(out).square().sum() + whole(side).sum()).backward()
    return out


def evaluate(model, x, y):
    return train(model.eval(), x, y)


def without_grad(model, x, y):
    with torch.no_grad():
        out = model(x)[0]
    assert not out.requires_grad
    return out


def infer_then_train(model, x, y):
    with torch.inference_mode():
        out = whole(model(x)[0])
    return out + whole(without_grad(model, y, x)) + whole(train(model, x, y))


def one_submodule_in_eval(model, x, y):
    model.norm.eval()
    return train(model, x, y)


def refreeze(model, x, y):
    model.first.requires_grad_(False)
    model.frozen.requires_grad_(True)
    return train(model, x, y)


def accumulate(model, x, y):
    train(model, x, y)
    return train(model, y, x)


def two_forwards(model, x, y):
    out = whole(model(x)[0]) * whole(model(y)[0])
    out.sum().backward()
    return out


def retain(model, x, y):
    out, side = model(x)
    whole(out).square().sum().backward(retain_graph=True)
    whole(side).square().sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        whole(side).sum().backward()
    return out


def one_output_only(model, x, y):
    side = model(x)[1]
    whole(side).square().sum().backward()
    assert model.tied.bias.grad is None
    return side


def strided_tangents(model, x, y):
    out, side = model(x)
    torch.autograd.backward([out, side.sum()], [out.detach().t().contiguous().t(), None])
    return out


def input_gradient(model, x, y):
    x = x.detach().requires_grad_()
    train(model, x, y)
    return x.grad


def change_output_in_place(model, x, y):
    out = model(x)[0].mul_(3)
    whole(out).square().sum().backward()
    return out


def step_before_backward(model, x, y):
    out = model(x)[0]
    with torch.no_grad():
        model.first.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        whole(out).sum().backward()
    model.zero_grad()
    return out


def _follows(mesh, loop, seed):
    torch.manual_seed(0)
    model, x, y = Net(), torch.randn(7, 6), torch.randn(7, 6)
    module = parallel(model, (x,), mesh, seed)
    actual = {"result": loop(module, by_batch(x, mesh), by_batch(y, mesh))} | state_of(module)
    assert_same(actual, {"result": loop(model, x, y)} | state_of(model))
    assert module.tied.weight is module.first.weight
    assert module.unused.weight.grad is None


LOOPS = [evaluate, without_grad, one_submodule_in_eval, refreeze, accumulate, two_forwards, retain, one_output_only]
LOOPS += [strided_tangents, input_gradient, change_output_in_place]


@pytest.mark.parametrize("loop", [*LOOPS, pytest.param(infer_then_train, marks=pytest.mark.quick)])
def test_loop_follows_one_process(ranks, loop):
    ranks.run(_follows, (2, 2), loop, len(loop.__name__))


def _stale(mesh):
    x = torch.randn(7, 6)
    step_before_backward(parallel(Net(), (x,), mesh, recompute="full"), by_batch(x, mesh), None)


def test_backward_notices_weights_that_changed_since_forward(ranks):
    ranks.run(_stale, (1,))


class KeepsNormFrozen(Net):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


def _own_train(mesh):
    module = parallel(KeepsNormFrozen(), (torch.randn(4, 6),), mesh).train()
    assert module.training and not module.norm.training


def test_the_models_own_train_method_runs(ranks):
    ranks.run(_own_train, (2,))


def _independent(mesh):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(8, 6)
    before = copy.deepcopy(model)
    model.first.uncopyable = threading.Lock()
    with AutoParallel(model, lambda: (x,), mesh) as autop:
        used, spare = autop.apply_placement(), autop.apply_placement()
    twin = copy.deepcopy(used)
    train(used, by_batch(x, mesh), None)
    torch.optim.SGD(used.parameters(), 1.0).step()
    evaluate(used.requires_grad_(), by_batch(x, mesh), None)
    used.init_weights()
    for other in (model, spare, twin):
        assert_same(state_of(other), state_of(before), tolerance=0)
        assert other.norm.training and not other.frozen.weight.requires_grad
    assert_same({"out": twin(by_batch(x, mesh))[0]}, {"out": model(x)[0]})


def test_original_and_sibling_modules_stay_untouched(ranks):
    ranks.run(_independent, (2,))


class Mutates(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.register_buffer("total", torch.ones(6))

    def forward(self, x, y):
        out = self.linear(x.mul_(2) + y) * self.total.clone()
        self.total += x.sum(0)
        return out


def _mutates():
    return Mutates(), (torch.randn(5, 6), torch.randn(5, 6))


def test_the_caller_sees_changed_inputs_and_buffers(ranks):
    ranks.run(check_parity, (2, 2), _mutates, seeds=(0,))


def _refusals(mesh):
    model, _ = _mutates()
    module, x, first = (
        parallel(model, (torch.ones(4, 6), torch.ones(4, 6)), mesh),
        torch.ones(2, 6),
        not mesh.get_rank(),
    )
    with pytest.raises(ValueError, match="shares memory"):
        module(x, x if first else x.clone())
    with pytest.raises(RuntimeError, match="requires grad"):
        module(x.clone().requires_grad_() * 1, x)
    with pytest.raises(ValueError, match="has shape"):
        module(x, x[:1] if first else x.clone())
    with pytest.raises(RuntimeError, match="different ways"):
        module.train(first)(x, x.clone())
    assert torch.equal(x, torch.ones(2, 6)) and torch.equal(whole(module.total), torch.ones(6))
    module.train()(x, x.clone())
    module.linear.double()
    with pytest.raises(RuntimeError, match=r"linear\.weight must stay a torch\.float32"):
        module(x, x.clone())


def test_a_bad_call_raises_on_every_rank_and_changes_nothing(ranks):
    ranks.run(_refusals, (2,))


def _summed(mesh):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 3), torch.randn(5, 6)
    module = auto_parallel(model, mesh, (x,), (Shard(0), Replicate()), local_loss="sum")
    module(x.chunk(2)[mesh.get_coordinate()[0]]).square().sum().backward()
    model(x).square().sum().backward()
    assert_same(state_of(module), state_of(model))


def test_on_request_a_loss_on_local_outputs_is_summed_over_the_ranks_that_split_them(ranks):
    ranks.run(_summed, (2, 2))


def _mixed(mesh):
    torch.manual_seed(0)
    model, x = nn.Linear(6, 3), torch.randn(4, 6)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    module = auto_parallel(model, mesh, (x,), mp_policy=policy)
    for mode in (True, False):
        given = by_batch(x, mesh).requires_grad_()
        out = module.train(mode)(given)
        whole(out).sum().backward()
        assert out.dtype == given.grad.dtype == module.weight.grad.dtype == torch.float32
        assert torch.equal(whole(out), copy.deepcopy(model).bfloat16()(x.bfloat16()).float())


def test_mixed_precision_holds_in_every_mode(ranks):
    ranks.run(_mixed, (2,))


def _exported(mesh, from_file):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(8, 6)
    program = torch.export.export(copy.deepcopy(model), (x,), strict=False)
    if from_file:
        torch.export.save(program, file := io.BytesIO())
        file.seek(0)
        module = auto_parallel(torch.export.load(file), mesh, (x,))
    else:
        module = parallel(program, (x,), mesh, seed=0)
    for loop in (train, without_grad):
        actual = {"result": loop(module, by_batch(x, mesh), None)} | state_of(module)
        expected = {"result": loop(model, x, None)} | state_of(model)
        assert_same(dict(sorted(actual.items())), dict(sorted(expected.items())))
    with pytest.raises(ValueError, match="has no eval mode"):
        module.eval()(by_batch(x, mesh))


@pytest.mark.parametrize("from_file", [False, True])
def test_an_exported_program_trains(ranks, from_file):
    ranks.run(_exported, (2,), from_file)
