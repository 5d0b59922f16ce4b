"""What scripts do to the parameters, gradients and outputs of a parallel module."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from autoparallel import AutoParallel
from tests.dtensors.placing import assert_holds, place, values
from tests.module.telling import Net, X
from tests.parity import by_batch


def _with_loss(self, x):
    return self.head(self.first(x).tanh()).square().mean()


def _models(mesh, body=_with_loss, outputs=None):
    """Return a model, its parallel module with every parameter and layer split by rows, and this rank's rows."""
    torch.manual_seed(0)
    model = Net(body)
    with AutoParallel(model, lambda: (X,), mesh) as autop:
        for name in ["first", "head", *dict(model.named_parameters())]:
            autop.pin(name, ("S0",))
        if outputs:
            autop.add_output_constraints(outputs)
        module = autop.apply_placement(autop.optimize_placement())
    return model, module, X.chunk(2)[mesh.get_local_rank()].clone()


def _assert_alike(module, model):
    for (name, ours), theirs in zip(module.named_parameters(), model.parameters(), strict=True):
        assert_holds(ours, theirs, name)
        assert ours.placements == (Shard(0),)
        if theirs.grad is not None:
            assert_holds(ours.grad, theirs.grad, f"the gradient of {name}")


def reads_numbers_on_one_rank(mesh):
    model, module, rows = _models(mesh)
    found = []
    for m, x in ((model, X), (module, rows)):
        m(x).backward()
        gradient = m.first.weight.grad
        gradient[-1, -1] = 9
        found.append(
            [gradient.norm(), gradient.abs().max(), gradient[-1, -1], (gradient == 9).any(), gradient.sum() + 1]
        )
    if mesh.get_rank() == 0:
        assert [each.item() for each in found[1]] == pytest.approx([each.item() for each in found[0]])


def adds_a_penalty_to_the_loss(mesh):
    model, module, rows = _models(mesh)
    losses = []
    for m, x in ((model, X), (module, rows)):
        loss = m(x) + 0.1 * sum(p.square().sum() for p in m.parameters())
        other = m(x).clone()
        other += m.head.weight.norm() + m.first.bias[:3].sum()
        (loss * other).backward()
        losses.append((loss.item(), other.item()))
    assert losses[1] == pytest.approx(losses[0])
    _assert_alike(module, model)


def updates_by_hand(mesh):
    model, module, rows = _models(mesh)
    for m, x in ((model, X), (module, rows)):
        for _ in range(2):
            m.zero_grad()
            m(x).backward()
            for p in m.parameters():
                p.grad.data = p.grad.data * 2
                p.data = p.data - p.grad
            with torch.no_grad():
                m.first.weight[:5].zero_()
                m.head.weight.data = values((8, 8))
    _assert_alike(module, model)


def clips_and_steps_after_no_sync(mesh):
    model, module, rows = _models(mesh)
    with module.no_sync():
        module(rows).backward()
    assert any(p.grad.placements[0].is_partial() for p in module.parameters())
    model(X).backward()
    for m, x in ((model, X), (module, rows)):
        nn.utils.clip_grad_value_(m.parameters(), 0.01)
        nn.utils.clip_grad_norm_(m.parameters(), 0.02)
        torch.optim.Adam(m.parameters(), 0.1).step()
        m(x).backward()
    _assert_alike(module, model)


def steps_on_a_plain_parameter_too(mesh):
    model, module, rows = _models(mesh)
    for m, x in ((model, X), (module, rows)):
        m.head.bias = nn.Parameter(values((8,)))
        m(x).backward()
        nn.utils.clip_grad_norm_(m.parameters(), 0.02)
        torch.optim.AdamW(m.parameters(), 0.1, foreach=True).step()
    for ours, theirs in zip(module.parameters(), model.parameters(), strict=True):
        assert_holds(ours, theirs)


def finds_a_nan_in_one_shard(mesh):
    _, module, _ = _models(mesh)
    last = place(torch.where(values((8, 8)) == values((8, 8))[-1, -1], math.nan, 1.0), mesh, ("S0",))
    with pytest.raises(RuntimeError, match="returned nan values"), torch.autograd.set_detect_anomaly(True):
        (module.first.weight * last).sum().backward()
    _, module, rows = _models(mesh, lambda self, x: self.head(self.first(x)).sum() + self.head.weight.sqrt().sum())
    module.head.weight.data.copy_(last.nan_to_num(-1))
    with pytest.raises(RuntimeError, match="returned nan values"), torch.autograd.set_detect_anomaly(True):
        module(rows).backward()


def steps_between_forward_and_backward(mesh):
    _, module, rows = _models(mesh)
    module(rows).backward()
    loss = module.head.weight.square().sum()
    torch.optim.SGD(module.parameters(), foreach=True).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def takes_a_whole_weight_into_the_loss(mesh):
    model, module, rows = _models(mesh)
    (X @ model.head.weight).square().mean().backward()
    (X @ module.head.weight.full_tensor()).square().mean().backward()
    (X @ model.head.weight).square().mean().backward()
    (rows @ module.head.weight.full_tensor(grad_placements=[Partial("avg")])).square().mean().backward()
    assert_holds(module.head.weight.grad, model.head.weight.grad)
    assert module.head.weight.grad.norm().item() == pytest.approx(model.head.weight.grad.norm().item())
    with pytest.raises(RuntimeError, match="different gradients"):
        (rows @ module.head.weight.full_tensor()).square().mean().backward()
    with pytest.raises(RuntimeError, match="different gradients"):
        (rows.requires_grad_().sum() * module.head.weight.norm()).backward()


def mixes_in_tensors_that_differ_by_rank(mesh):
    _, module, rows = _models(mesh)
    before = module.first.weight.full_tensor()
    for own in (rows[0], torch.ones(8 - 7 * mesh.get_rank())):
        with pytest.raises(RuntimeError, match="differs between the ranks"), torch.no_grad():
            module.first.weight.add_(own)
    assert_holds(module.first.weight, before)
    with pytest.raises(NotImplementedError, match="full_tensor"):
        dist.all_reduce(module.first.weight.detach().sum(), group=mesh.get_group())


def changes_a_shard_under_a_view(mesh):
    _, module, _ = _models(mesh)
    row = module.first.weight.data[0]
    with pytest.raises(RuntimeError, match="is a copy"):
        row.to_local().zero_()
    module.state_dict()["first.weight"].to_local().zero_()
    with pytest.raises(RuntimeError, match="Take the view again"):
        row.sum()


def computes_a_loss_on_dtensor_outputs(mesh):
    model, module, _ = _models(mesh, lambda self, x: self.head(self.first(x)).view(-1, 2, 4))
    labels = torch.tensor([[0], [3], [-100], [1]])
    logits = module(by_batch(X, mesh))
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = nn.functional.cross_entropy(logits[:, :-1].reshape(-1, 4), place(labels, mesh, ("S0",)).view(-1))
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    sizes = [math.prod(event.input_shapes[0]) for event in profile.events() if event.name.startswith("gloo:")]
    assert max(sizes) == 1 and gradient.placements == (Shard(0),)  # the logits were never gathered
    loss.backward()
    nn.functional.cross_entropy(model(X)[:, 0], labels[:, 0]).backward()
    _assert_alike(module, model)


def _with_a_view(self, x):
    y = self.head(self.first(x))
    return y, y[:, :6], self.head.weight.t()


def writes_to_outputs_that_are_copies(mesh):
    model, module, rows = _models(mesh, _with_a_view, [(Shard(0),), (Replicate(),), (Replicate(),)])
    writes = [lambda y: y.mul_(2), lambda y: y.detach()[0].zero_(), lambda y: y.data.add_(1)]
    for given in (rows, by_batch(X, mesh)):
        outputs = module(given)
        for output, write, mode in (
            (o, w, m) for o in outputs for w in writes for m in (torch.no_grad, torch.inference_mode)
        ):
            with pytest.raises(RuntimeError, match="shares memory"), mode():
                write(output)
        assert_holds(outputs[1], model(X)[1])
    with torch.no_grad():
        module.head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="shares memory"):
        outputs[2].sum()


def leaves_other_dtensors_alone(mesh):
    model, module, _ = _models(mesh)
    own = distribute_tensor(values((8, 8)), mesh, [Shard(1)])
    assert type(own.sum()) is DTensor and own.sum().placements[0].is_partial()
    assert_holds(own.norm() * module.first.weight + own, values((8, 8)).norm() * model.first.weight + values((8, 8)))
    own.copy_(module.first.weight.detach())
    assert_holds(own, model.first.weight)
    assert_holds(copy.deepcopy(module).first.weight[1:].sum(), model.first.weight[1:].sum())


def compiles_functions_of_parameters(mesh):
    def update(p, g):
        p.sub_(g / (g.norm() + 1) + g.mean(0))
        return p.abs().max()

    def edit(p, row):
        row.add_(1)
        p[:3].mul_(2)
        return p[2:]

    model, module, _ = _models(mesh)
    g, found = values((8, 8)), []
    for m, given, compiled in ((model, g, lambda f, **_: f), (module, place(g, mesh, ("S0",)), torch.compile)):
        p = m.first.weight.detach()
        row, largest = p[0], compiled(update, backend="aot_eager", fullgraph=True)(p, given)
        found.append([largest.item(), row.sum().item()])
        compiled(edit, backend="aot_eager")(p, row).neg_()
    assert found[1] == pytest.approx(found[0])
    _assert_alike(module, model)


@pytest.mark.parametrize(
    "script",
    [
        reads_numbers_on_one_rank,
        adds_a_penalty_to_the_loss,
        pytest.param(updates_by_hand, marks=pytest.mark.quick),
        clips_and_steps_after_no_sync,
        steps_on_a_plain_parameter_too,
        finds_a_nan_in_one_shard,
        steps_between_forward_and_backward,
        takes_a_whole_weight_into_the_loss,
        mixes_in_tensors_that_differ_by_rank,
        changes_a_shard_under_a_view,
        computes_a_loss_on_dtensor_outputs,
        pytest.param(writes_to_outputs_that_are_copies, marks=pytest.mark.quick),
        leaves_other_dtensors_alone,
        pytest.param(compiles_functions_of_parameters, marks=pytest.mark.quick),
    ],
)
def test_a_script_gets_the_numbers_of_one_process_or_an_error(ranks, script):
    ranks.run(script, (2,), timeout=120)
