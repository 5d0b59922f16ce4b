"""What users stored with an earlier release opens whole, and still trains."""

import warnings
from pathlib import Path

import pytest
import torch

from autoparallel import AutoParallel, Plan, auto_parallel, load_checkpoint
from autoparallel.cost.cluster import resolve_cluster
from autoparallel.ir.sharding.placements import decode
from tests.parity import as_inputs, assert_same, by_batch, mapped, step
from tests.runtime.tools import parallel, state_of
from tests.stored.models import NOTES, Classifier, LocalMomentum, Noting, Storing, build

HERE = Path(__file__).parent
pytestmark = pytest.mark.quick


def _applies(mesh, name, kind):
    plan, (model, inputs) = Plan.load(HERE / f"{name}.json"), build(kind)
    with AutoParallel(model, lambda: inputs, mesh) as autop, warnings.catch_warnings(action="ignore"):
        module = autop.apply_placement(plan)
    given = mapped(as_inputs(inputs), lambda ids: by_batch(ids, mesh))
    assert_same(step(module, given), step(model, as_inputs(inputs)))
    outputs = zip(plan.outputs, module(*given.args), strict=True)
    planned = plan.parameters | plan.outputs
    assert all(
        tensor.placements == decode(planned[name].placements) for name, tensor in [*module.named_parameters(), *outputs]
    )


@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("classifier", Classifier, 2),
        ("storing", Storing, 2),
        ("classifier-v2", Classifier, 4),
        ("classifier-pipeline", Classifier, 2),
        ("classifier-compiled", Classifier, 2),
        ("classifier-v3", Classifier, 2),
    ],
)
def test_a_plan_applies_with_its_layouts(ranks, name, kind, size):
    ranks.run(_applies, (size,), name, kind)


def _resumes(mesh, name, kind):
    model, (ids,) = build(kind)
    module = auto_parallel(model, mesh, (ids,))
    ours, theirs = (torch.optim.AdamW(each.parameters(), 0.1) for each in (module, model))
    assert load_checkpoint(HERE / name, module, ours) == (1, {"epoch": 3})
    for each, optimizer, given in ((model, theirs, ids), (model, theirs, ids), (module, ours, by_batch(ids, mesh))):
        optimizer.zero_grad()
        each(given)[0].backward()
        optimizer.step()
    assert_same(state_of(module), state_of(model))
    assert kind is not Noting or repr(sorted(module.notes.items())) == repr(sorted(({"version": 1} | NOTES).items()))


@pytest.mark.parametrize(
    ("name", "kind"), [("checkpoints", Classifier), ("checkpoints-notes-v1", Noting), ("checkpoints-notes-v2", Noting)]
)
def test_a_checkpoint_resumes_on_another_mesh(ranks, name, kind):
    ranks.run(_resumes, (3,), name, kind)


def _one_ranks_momentum(mesh):
    model, inputs = build(Classifier)
    module = parallel(model, inputs, mesh)
    with pytest.raises(ValueError, match=r"only the first rank's part of the optimizer's state for embed\.weight"):
        load_checkpoint(HERE / "checkpoints-local-v1", module, LocalMomentum(module.parameters()))
    assert load_checkpoint(HERE / "checkpoints-local-v1", module).step == 1


def test_local_optimizer_state_of_which_version_1_kept_one_ranks_is_refused(ranks):
    ranks.run(_one_ranks_momentum, (2,))


def _each_ranks_momentum(mesh):
    model, (ids,) = build(Classifier)
    with AutoParallel(model, lambda: (ids,), mesh) as autop, warnings.catch_warnings(action="ignore"):
        module = autop.apply_placement(Plan.load(HERE / "classifier-v3.json"))
    optimizer = LocalMomentum(module.parameters())
    load_checkpoint(HERE / "checkpoints-local-v2", module, optimizer)
    model(ids)[0].backward()
    expected = model.head.bias.grad.chunk(2)[mesh.get_rank()]
    torch.testing.assert_close(optimizer.state[module.head.bias]["momentum"], expected)


def test_local_optimizer_state_of_version_2_is_each_ranks_own(ranks):
    ranks.run(_each_ranks_momentum, (2,))


def test_a_cluster_file_keeps_its_figures():
    cluster = resolve_cluster(HERE / "cluster.toml")
    assert (cluster.name, cluster.memory_nbytes, cluster.network_bandwidth) == ("lab", 79 << 30, 50e9)
    assert (cluster.matmul_efficiency, cluster.launch_seconds) == pytest.approx((0.82, 4.5e-6))
