"""Corners of eager mode that a graph by itself would lose: the module keeps them, or refuses the model."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoparallel import CaptureError, auto_parallel
from compat import capture_joint
from tests.module.telling import ROWS, WIDTH, Net, OnMesh, Stories, X, gradients, tell

story = Stories()


def normalised(reentrant):
    def body(self, x):
        return checkpoint(lambda h: self.head(self.norm(h).relu_()), self.first(x), use_reentrant=reentrant) + 0

    model = Net(body, norm=nn.BatchNorm1d(WIDTH))
    model.first.bias = None  # its gradient would be rounding errors alone
    return model


@story.quick
def batch_norm_in_a_checkpoint_advances_again_in_backward(t):
    for reentrant in (False, True):
        m = t.module(normalised(reentrant))
        yield t.step(m) | dict(m.named_buffers())
        first, second = m(t.given(X * 2)), m(t.given(X + 1))
        yield dict(m.named_buffers())
        for y in (second, first):
            y.square().sum().backward()
        with torch.no_grad():
            m(t.given(X))
        yield dict(m.named_buffers())


@story
def a_frozen_batch_norm_at_the_start_of_a_checkpoint(t):
    def body(self, x):
        return checkpoint(lambda x: self.head(self.norm(x)), x, use_reentrant=False), self.first(x)

    m = t.module(Net(body, norm=nn.BatchNorm1d(WIDTH).requires_grad_(False)))
    for used in (0, 1):
        m(t.given(X))[used].sum().backward()
        yield dict(m.named_buffers())


class _Injecting(torch.autograd.Function):
    """Adds an auxiliary loss to whatever is computed from `x`."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


@story.quick
def a_backward_that_ignores_its_gradient_runs_only_if_one_arrives(t):
    def body(self, x):
        hooked = self.third(x)
        hooked.register_hook(lambda gradient: torch.ones(ROWS, WIDTH))
        return _Injecting.apply(x.sin(), self.first(x).square().mean()), self.head(x), hooked

    m = t.module(Net(body, third=nn.Linear(WIDTH, WIDTH)))
    for used in range(3):
        m.zero_grad()
        m(t.given(X))[used].sum().backward()
        yield gradients(m)


@pytest.mark.parametrize("story", story)
def test_follows_one_process(ranks, story):
    ranks.run(tell, (2,), story)


@pytest.mark.sweep
def test_batch_norm_in_a_checkpoint_with_dtensors(ranks):
    ranks.run(tell, (2, 2), batch_norm_in_a_checkpoint_advances_again_in_backward, local=False)


def counting(self, x):
    self.calls += 1
    return self.first(x) * self.calls


def averaging(self, x):
    self.average[0].mul_(0.9).add_(x.mean())
    return self.first(x)


TWICE = {
    "advances calls": counting,
    "advances average": averaging,
    "advances Python's random": lambda self, x: self.first(x) * random.random(),
    "called twice": lambda self, x: self.norm(self.norm(self.first(x))),
}


def _repeats_in_backward(mesh):
    for message, region in TWICE.items():
        model = Net(lambda self, x: checkpoint(self.region, self, x, use_reentrant=False), region=region, calls=0)
        model.norm, model.average = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.zeros(2))
        with pytest.raises(CaptureError, match=f"{message}.* checkpointed region"):
            auto_parallel(model, mesh, (X,))


@pytest.mark.quick
def test_other_state_that_a_checkpoint_would_advance_twice_is_refused(ranks):
    ranks.run(_repeats_in_backward, (1,))


def inverting(function):
    return Net(lambda self, x: function(torch.diag_embed(x.abs()) * self.first.bias.exp()))


def _is_singular(mesh):
    t, singular = OnMesh(mesh, True, 0), X.index_put((torch.tensor(3), torch.tensor(0)), torch.zeros(()))
    for function in (torch.linalg.inv, torch.linalg.cholesky, lambda a: torch.linalg.solve(a, a.sum(-1))):
        torch.manual_seed(0)
        model = inverting(function)
        m = t.module(model)
        torch.testing.assert_close(t.rows(m(t.given(X))), model(X))
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 3"):
            m(t.given(singular))


@pytest.mark.quick
def test_a_singular_matrix_raises_on_every_rank(ranks):
    ranks.run(_is_singular, (2,))


def _inverts_in_microbatches(mesh):
    torch.manual_seed(0)
    model = inverting(lambda matrices: torch.linalg.inv(matrices).sum())
    m, rows = auto_parallel(model, mesh, (X,), microbatches=2), X.chunk(2)[mesh.get_local_rank()]
    torch.testing.assert_close(m(rows), model(X))
    with pytest.raises(torch.linalg.LinAlgError):
        m(rows * mesh.get_local_rank())


def test_a_singular_matrix_raises_in_microbatches(ranks):
    ranks.run(_inverts_in_microbatches, (2,))


def _is_sparse(mesh):
    ids = torch.arange(12).view(4, 3) % WIDTH
    gathering = Net(lambda self, x: self.first(x).gather(1, ids, sparse_grad=True))
    with_buffer = Net(lambda self, x: self.first(x) @ self.table, table=nn.Buffer(torch.eye(WIDTH).to_sparse()))
    for model, x, message in [
        (nn.Sequential(nn.EmbeddingBag(WIDTH, 4, sparse=True)), ids, "the EmbeddingBag in 0 .*has a sparse gradient"),
        (nn.Embedding(WIDTH, 4, sparse=True), ids, "the Embedding in the model .*has a sparse gradient"),
        (gathering, X, "the Gather in the model .*has a sparse gradient"),
        (with_buffer, X, "table has the layout torch.sparse_coo"),
        (Net(lambda self, x: self.first(x).to_sparse().to_dense() + self.head(x)), X, "forward makes has the layout"),
        (
            Net(lambda self, x: self.first(x) @ self.edges, edges=torch.eye(WIDTH).to_sparse()),
            X,
            "edges has the layout",
        ),
        (Net(), X.to_sparse(), "an input has the layout torch.sparse_coo"),
    ]:
        with pytest.raises(CaptureError, match=message):
            auto_parallel(model, mesh, (x,))
    frozen = nn.Sequential(nn.Embedding(WIDTH, 4, sparse=True).requires_grad_(False), nn.Linear(4, 2))
    torch.testing.assert_close(auto_parallel(frozen, mesh, (ids,))(ids), frozen(ids))


@pytest.mark.quick
def test_sparse_gradients_and_tensors_are_refused_by_name(ranks):
    ranks.run(_is_sparse, (1,))


def test_a_joint_graph_keeps_the_same_corners():
    model = normalised(False)
    reference = copy.deepcopy(model)
    capture_joint(model, (X,)).run((X,))
    reference(X).sum().backward()
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        capture_joint(inverting(torch.linalg.inv), (X,)).run((X * 0,))


def test_a_joint_graph_refuses_to_run_once_it_is_stale():
    model = Net(lambda self, x: self.first(x) * self.gain, gain=1.0)
    joint, model.gain = capture_joint(model, (X,)), 2.0
    with pytest.raises(RuntimeError, match="reads gain, which has changed"):
        joint.run((X,))
    with pytest.warns(UserWarning, match="only once"):
        joint = capture_joint(Net(counting, calls=0), (X,))
    joint.run((X,))
    with pytest.raises(RuntimeError, match="sets the attribute calls, so its graph holds for one call only"):
        joint.run((X,))
