"""One plan serves other batch sizes and sequence lengths."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

from autoparallel import AutoParallel, ForwardInputs, auto_parallel, driver
from tests import models
from tests.parity import assert_same, by_batch, mapped, step
from tests.runtime.tools import state_of


def _language_model(mesh, build, seed, sizes):
    torch.manual_seed(0)
    model, inputs = build(4, 8, use_cache=False)
    with AutoParallel(model, lambda: inputs, mesh, dynamic=True) as autop:
        autop.add_output_constraints([(Replicate(),) * mesh.ndim, None])
        module = autop.apply_placement(autop.optimize_placement() if seed is None else autop.random_placement(seed))
    for at, size in enumerate(sizes):
        ids = torch.randint(67, size)
        inputs = ForwardInputs((), {"input_ids": ids, "labels": ids.clone()})
        module.zero_grad(), model.zero_grad()
        with pytest.MonkeyPatch.context() as patch:
            if min(size) > 1:
                patch.delattr(driver, "capture")
            if at % 2:
                loss = module(**mapped(inputs, lambda tensor: by_batch(tensor, mesh).to_local()).kwargs).loss
                loss.backward()
                (expected := model(**inputs.kwargs).loss).backward()
                assert_same({"loss": loss} | state_of(module), {"loss": expected} | state_of(model), note=size)
            else:
                actual = step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh)))
                assert_same(actual, step(model, inputs), note=size)


@pytest.mark.parametrize(("build", "seed"), [(models.llama, 0), (models.gpt2, None)])
def test_other_sizes_need_no_new_capture(ranks, build, seed):
    ranks.run(_language_model, (2,), build, seed, [(3, 7), (5, 10), (3, 7), (6, 5)])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_many_sizes_on_two_axes(ranks, build, seed):
    ranks.run(_language_model, (2, 2), build, seed, [(8, 16), (3, 7), (2, 2), (6, 9), (5, 3), (1, 5)], timeout=900)


def _local_rows(mesh):
    torch.manual_seed(0)
    model, inputs = models.mlp()
    module, rank = auto_parallel(model, mesh, inputs, (Shard(0),), dynamic=True), mesh.get_rank()
    for rows in (9, 4, 1, 8):
        x = torch.randn(rows, 12)
        own = by_batch(x, mesh).to_local()
        assert_same({"out": module(own)}, {"out": model(own)})
    with pytest.raises(ValueError, match=r"must follow torch\.chunk"):
        module(torch.ones(1 + rank, 12))
    with pytest.raises(ValueError, match=r"fails on the shapes .*\(6, 13\)"):
        module(torch.ones(2, 13))
    assert module(torch.ones(2, 12)).shape == (2, 12)


@pytest.mark.quick
def test_local_shards_may_be_uneven_or_empty(ranks):
    ranks.run(_local_rows, (3,))
