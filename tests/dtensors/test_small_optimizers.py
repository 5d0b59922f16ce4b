"""8-bit Adam, Adafactor and Muon on sharded tensors, given the gradients of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from autoparallel.integrations.optimizers.packed import tensors_of_state
from autoparallel.integrations.optimizers.steps import watch_optimizers
from compat.dtensor import collectives
from tests.dtensors.placing import LAYOUTS, assert_holds, place
from tests.dtensors.test_optimizers import reloaded
from tests.optimizers import OPTIMIZERS, assert_same_optimizers, make, parameters_of, require, uncompiled

# Blocks of 256 lie within the shards of the first two. They cross those of the others, or the last block is short.
SHAPES = [(12, 1536), (5, 1024), (96, 56), (67, 71), (1, 4352), (4352,), (3, 8, 512), (5, 3), ()]


def _pairs(mesh, shapes, offset=0, dtype=torch.float32, layouts=None):
    watch_optimizers()
    layouts = layouts or [codes for codes in LAYOUTS[mesh.ndim] if "P" not in codes]
    torch.manual_seed(0)
    plain = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    codes = [layouts[(at + offset) % len(layouts)] for at in range(len(plain))]
    return plain, [nn.Parameter(place(p, mesh, each)) for p, each in zip(plain, codes, strict=True)], codes


def _give_gradients(mesh, plain, ours, codes, skipped=None):
    for at, (p, q, each) in enumerate(zip(plain, ours, codes, strict=True)):
        p.grad = None if at == skipped else torch.randn_like(p) * torch.randn_like(p).exp()
        q.grad = None if at == skipped else place(p.grad, mesh, each)


@uncompiled
def _optimize(mesh, name, offsets, dtype=torch.float32):
    for offset in offsets:
        plain, ours, codes = _pairs(mesh, SHAPES, offset, dtype)
        optimizers = make(name, ours), make(name, plain)
        for step in range(3):
            _give_gradients(mesh, plain, ours, codes, skipped=step)
            for optimizer in optimizers:
                assert optimizer.step(lambda: 7) == 7
                if step == 1:
                    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
        assert_same_optimizers(name, *optimizers)


_IN_CI = "bnb", "torchao", "muon", "adafactor", "adafactor hf"


@pytest.mark.parametrize("name", _IN_CI)
@pytest.mark.parametrize(("shape", "offsets"), [pytest.param((2,), [0, 1], marks=pytest.mark.quick), ((2, 2), [0])])
def test_parameters_and_state_are_those_of_one_process(ranks, name, shape, offsets):
    require(name)
    ranks.run(_optimize, shape, name, offsets, timeout=90)


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("shape", "layouts"), [((1,), 1), ((3,), 3), ((2, 2), 5)])
def test_they_are_so_in_every_layout(ranks, name, shape, layouts):
    require(name)
    ranks.run(_optimize, shape, name, range(layouts), timeout=90)


@pytest.mark.parametrize("name", ["bnb", "torchao", "muon"])
def test_they_are_so_in_bfloat16(ranks, name):
    require(name)
    ranks.run(_optimize, (3,), name, [0], torch.bfloat16, timeout=90)


@uncompiled
def _stays_sharded(mesh, name):
    plain, ours, codes = _pairs(mesh, [(64, 512), (67, 256), (128, 96)] * 2)
    plain, ours, codes = (
        [x for x, code in zip(each, codes, strict=True) if code != ("R",)] for each in (plain, ours, codes)
    )
    optimizer, gathered, gather = make(name, ours), [], collectives.all_gather
    _give_gradients(mesh, plain, ours, codes)
    with mock.patch.object(collectives, "all_gather", lambda x, group: (gathered.extend(x), gather(x, group))[1]):
        optimizer.step()
    assert max((each.numel() for each in gathered), default=0) <= 512  # a row at most
    for parameter in parameters_of(optimizer):
        for state in tensors_of_state(dict(optimizer.state[parameter])):
            assert state.numel() <= 512 or state.placements == parameter.placements


@pytest.mark.parametrize("name", _IN_CI)
def test_no_rank_gathers_a_matrix_or_holds_its_state(ranks, name):
    require(name)
    ranks.run(_stays_sharded, (2,), name, timeout=90)


def _muon_flops(mesh, has_stages):
    stages = [(f"S0@{stage}", "S0")[: mesh.ndim] for stage in (0, 0, 1, 1)]
    layouts = stages if has_stages else [codes for codes in LAYOUTS[mesh.ndim] if set(codes) <= {"S0", "S1", "R"}]
    plain, ours, codes = _pairs(mesh, [(24, 16), (8, 8)] * 4, layouts=layouts)
    _give_gradients(mesh, plain, ours, codes)
    counts = []
    for parameters in (plain, ours):
        with FlopCounterMode(display=False) as counter:
            make("muon", parameters).step()
        counts.append(counter.get_total_flops())
    assert counts[0] == mesh.size() * counts[1] > 0


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_the_ranks_share_muons_products_equally(ranks, shape):
    require("muon")
    for has_stages in (False, True):
        ranks.run(_muon_flops, shape, has_stages, timeout=90)


@uncompiled
def _hooks(mesh, name):
    plain, ours, codes = _pairs(mesh, SHAPES[2:4])
    optimizers = make(name, ours), make(name, plain)
    _give_gradients(mesh, plain, ours, codes)
    for optimizer in optimizers:
        first, seen = parameters_of(optimizer)[0], []
        gradient, first.grad = first.grad, None
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(lambda each, *_: (parameters_of(each)[1].grad.neg_(), None)[1])
        optimizer.register_step_post_hook(lambda *_, seen=seen, first=first: seen.append(first.grad is not None))
        for _ in range(2):
            optimizer.step(closure=lambda first=first, gradient=gradient: setattr(first, "grad", gradient))
            schedule.step()
        assert seen == [True, True]
    assert_same_optimizers(name, *optimizers)


@pytest.mark.parametrize("name", ["bnb", "torchao", "muon"])
def test_the_update_follows_hooks_the_closure_and_a_schedule(ranks, name):
    require(name)
    ranks.run(_hooks, (2,), name, timeout=90)


@uncompiled
def _rounds_at_random(mesh):
    plain, ours, codes = _pairs(mesh, SHAPES[2:3], offset=2, dtype=torch.bfloat16)
    _give_gradients(mesh, plain, ours, codes)
    torch.manual_seed(dist.get_rank())
    make("torchao", ours, bf16_stochastic_round=True).step()
    replicas = collectives.stacked(ours[0].to_local().detach(), mesh, 0)
    assert torch.equal(*replicas) and not torch.equal(replicas[0], plain[0])


def test_replicas_stay_equal_under_stochastic_rounding(ranks):
    require("torchao")
    ranks.run(_rounds_at_random, (2,), timeout=90)


@uncompiled
def _saves_by_torch(mesh, folder):
    plain, ours, codes = _pairs(mesh, SHAPES[:1])
    _give_gradients(mesh, plain, ours, codes)
    (optimizer := make("torchao", ours)).step()
    with pytest.raises(dcp.CheckpointException, match="Save it with autoparallel"):
        dcp.save(optimizer.state_dict(), checkpoint_id=folder, process_group=mesh.get_group())


def test_torchs_checkpoint_refuses_state_of_which_it_would_keep_one_ranks(ranks, tmp_path):
    require("torchao")
    ranks.run(_saves_by_torch, (2,), tmp_path, timeout=90)


def _compiled(mesh):
    plain, ours, codes = _pairs(mesh, SHAPES[2:3])
    optimizers = make("torchao", ours), make("torchao", plain)
    _give_gradients(mesh, plain, ours, codes)
    for optimizer in optimizers:
        optimizer.step()
    assert_holds(ours[0], plain[0])


@pytest.mark.sweep
def test_torchaos_kernel_compiles_for_a_ranks_blocks(ranks):
    require("torchao")
    ranks.run(_compiled, (2,), timeout=95)


def _refuses(mesh):
    import bitsandbytes.optim as bnb
    import torchao.optim as torchao

    class Own(bnb.AdamW8bit):
        def step(self):
            return super().step()

    plain, ours, codes = _pairs(mesh, SHAPES[:1])
    _give_gradients(mesh, plain, ours, codes)
    for cls in (bnb.LAMB, bnb.AdEMAMix8bit, torchao.AdamW4bit, torchao.AdamWFp8, Own):
        with pytest.raises(NotImplementedError, match=rf"{cls.__name__} .* sharded parameters"):
            cls(ours).step()
    assert_holds(ours[0], plain[0], rtol=0, atol=0)
    bnb.LAMB(copy.deepcopy(plain)).step()  # whole parameters are left to the library


def test_an_optimizer_that_is_not_known_to_be_right_raises_before_it_writes(ranks):
    require("bnb")
    require("torchao")
    ranks.run(_refuses, (2,), timeout=90)
