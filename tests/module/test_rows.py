"""An output with no constraint is split as the batch is, so a rank gets back its own rows."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from autoparallel import AutoParallel, Plan, plan
from autoparallel.search import rows
from tests import models
from tests.module.telling import WIDTH, Net, OnMesh, X, gradients, tell
from tests.parity import by_batch
from tests.runtime.tools import parallel

SQUARE = torch.ones(WIDTH, WIDTH)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda y: y, "S0"),
        (lambda y: y.t(), "S1"),
        (lambda y: y.flatten(), "S0"),
        (lambda y: y.t().flatten(), "R"),
        (lambda y: y.view(WIDTH, 2, 4).flatten(0, 1).relu().view(WIDTH, 2, 4).transpose(0, 2), "S2"),
        (lambda y: torch.stack([y, y]), "S1"),
        (lambda y: y.cumsum(0).roll(1, 0), "S0"),
        (lambda y: y.argmax(1), "S0"),
        (lambda y: y.sum(0), "R"),
        (lambda y: y.t() @ y, "R"),
        (lambda y: y[:2], "R"),
    ],
)
def test_the_batch_is_followed_to_the_output_though_other_dimensions_have_its_size(after, expected):
    model = Net(lambda self, x: (after(self.first(x)), self.head.weight * 2))
    outputs = plan(model, SQUARE, (2, 2)).outputs
    assert [output.placements for output in outputs.values()] == [(expected, "R"), ("R", "R")]


def causal_lm(t):
    model, inputs = models.llama(num_hidden_layers=1)
    m = parallel(model, inputs, t.mesh, t.seed) if t.is_parallel else model
    output = m(**{name: t.given(ids) for name, ids in inputs.kwargs.items()})
    (output.loss + output.logits.square().sum()).backward()
    keys = output.past_key_values.layers[0].keys
    yield {"logits": t.rows(output.logits), "keys": t.rows(keys)} | gradients(m)


@pytest.mark.quick
def test_two_local_rows_give_two_rows_of_logits(ranks):
    ranks.run(tell, (2, 2), causal_lm)


def _large(mesh, folder):
    torch.manual_seed(0)
    model, t = Net(lambda self, x: ((y := self.first(x)).square().mean(), y)), OnMesh(mesh, True, 0)
    with (
        mock.patch.object(rows, "_DEFERRED_NBYTES", 0),
        AutoParallel(model, lambda: X, mesh, local_loss="sum") as autop,
    ):
        plans = (autop.random_placement(seed) for seed in range(9))
        chosen = next(each for each in plans if "S1" in each.outputs["output[1]"].placements)
        chosen.save(path := folder / f"{dist.get_rank()}.json")
        m = autop.apply_placement(Plan.load(path))
    with mock.patch.object(DTensor, "redistribute", None):
        loss, y = m(t.given(X))
        loss.backward()
    assert y.shape == (2, WIDTH)
    m.zero_grad()
    for each, x in ((m, t.given(X)), (model, X)):
        loss, y = each(x)
        (loss + y[:, 1:].square().sum()).backward()
    torch.testing.assert_close(m.first.weight.grad.full_tensor(), model.first.weight.grad)
    torch.testing.assert_close(torch.tensor(m(t.given(X))[1].tolist()), t.given(y))
    assert m(by_batch(X, mesh))[1].shape == X.shape
    y = m(x := t.given(X))[1]
    with pytest.raises(RuntimeError, match="one uses a large output while another calls the module"):
        m(x) if dist.get_rank() else y.sum()


@pytest.mark.quick
def test_a_large_output_beside_a_loss_is_moved_only_when_it_is_used(ranks, tmp_path):
    ranks.run(_large, (2, 2), tmp_path)
