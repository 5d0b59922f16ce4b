"""From the meta device to weights that one device would have."""

import pytest
import torch
from torch import nn

from autoparallel import full_state_dict
from autoparallel.runtime.state.paging import Pager, release
from tests import models
from tests.parity import as_inputs, assert_same, by_batch, mapped, step, whole
from tests.runtime.tools import parallel, state_of

TABLE = torch.arange(35.0).view(5, 7)


class EveryWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(7))
        self.head, self.tied = nn.Linear(7, 5), nn.Linear(7, 5)
        self.tied.weight = self.head.weight
        self.register_buffer("noise", torch.empty(7))
        self.register_buffer("order", torch.empty(7, dtype=torch.long), persistent=False)

    def init_weights(self, std=1.0):
        a, b, c, d, e, f, g = self.layers
        rows = a.weight.data[2:4]
        nn.init.trunc_normal_(a.weight, std=std)
        b.weight.data.uniform_()
        c.weight = nn.Parameter(torch.randn(7, 7))
        d.weight.data = torch.randn(7, 7).t()
        late = torch.empty(7, 7)
        e.weight = nn.Parameter(late)
        nn.init.orthogonal_(f.weight)
        with torch.no_grad():
            g.weight.copy_(b.weight @ c.weight / f.weight.abs().max().item())
            c.weight[:, 3] = 0
        for layer in (*self.layers, self.head, self.tied):
            layer.bias = nn.Parameter(torch.randn(len(layer.bias)))
        rows.zero_()
        late.normal_()
        self.head.weight.data = TABLE
        self.noise, self.order = torch.randn(7), torch.arange(7).flip(0)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x + self.noise) + self.tied(x * self.order)


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def _every_way(mesh, seed):
    torch.manual_seed(0)
    x, model = torch.randn(4, 7), EveryWay()
    module = parallel(on_meta(EveryWay), (x,), mesh, seed)
    planned = {name: (parameter, parameter.placements) for name, parameter in module.named_parameters()}
    torch.manual_seed(1)
    model.init_weights(0.1)
    after = torch.rand(())
    torch.manual_seed(1 if mesh.get_rank() < 2 else mesh.get_rank())
    module.to_empty(device="cpu").init_weights(0.1)
    assert (torch.rand(()) == after) == (mesh.get_rank() < 2)
    assert_same(state_of(module), state_of(model), tolerance=1e-6)
    assert all(p is planned[name][0] and p.placements == planned[name][1] for name, p in module.named_parameters())
    assert module.tied.weight is module.head.weight
    assert torch.equal(TABLE, torch.arange(35.0).view(5, 7))
    assert_same({"out": module(by_batch(x, mesh))}, {"out": model(x)})


@pytest.mark.parametrize("seed", [pytest.param(None, marks=pytest.mark.quick), 0])
def test_init_weights_gives_what_one_device_gives_under_the_first_ranks_seed(ranks, seed):
    ranks.run(_every_way, (2, 2), seed)


def _hugging_face(mesh, build):
    torch.manual_seed(0)
    reference, inputs = build()
    module = parallel(on_meta(build)[0], inputs, mesh)
    torch.manual_seed(mesh.get_rank())
    module.to_empty(device="cpu").init_weights()
    for (name, ours), theirs in zip(module.named_parameters(), reference.parameters(), strict=True):
        assert whole(ours).std().item() == pytest.approx(theirs.std().item(), rel=0.2), name
    reference.load_state_dict(full_state_dict(module, every_rank=True))
    assert_same(step(module, mapped(inputs, lambda tensor: by_batch(tensor, mesh))), step(reference, inputs))


@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_hugging_face_models_initialise_themselves(ranks, build):
    ranks.run(_hugging_face, (2,), build)


class Halves(nn.Sequential):
    def init_weights(self):
        self[0].weight.data.mul_(0.5)
        nn.init.ones_(self[0].bias)


def _defaults(mesh, container, scale):
    x = torch.randn(4, 64)
    module = parallel(on_meta(lambda: container(nn.Linear(64, 64), nn.BatchNorm1d(64))), (x,), mesh)
    nn.ModuleList([module]).to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="no values"):
        module(by_batch(x, mesh))
    module.init_weights()
    found = full_state_dict(module, every_rank=True)
    assert found["0.weight"].abs().max().item() == pytest.approx(scale / 8, rel=0.02)
    assert bool((found["0.bias"] == 1).all()) == (container is Halves)
    assert found["1.running_var"].eq(1).all() and found["1.weight"].eq(1).all() and not found["1.num_batches_tracked"]
    assert whole(module(by_batch(x, mesh))).isfinite().all()


@pytest.mark.parametrize(("container", "scale"), [(nn.Sequential, 1), (Halves, 0.5)])
def test_reset_parameters_supplies_what_init_weights_does_not(ranks, container, scale):
    ranks.run(_defaults, (2,), container, scale)


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("table", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.table


def _no_values(mesh):
    x = by_batch(torch.ones(4, 4), mesh)
    module = parallel(on_meta(Rotary), (x,), mesh)
    with pytest.raises(RuntimeError, match="weight is on the meta device"):
        module(x)
    with pytest.raises(ValueError, match="mesh is on cpu"):
        module.to_empty(device="cuda")
    with pytest.raises(TypeError, match="has no init_weights"):
        module.init_weights(1)
    with pytest.raises(RuntimeError, match="weight has no values"):
        full_state_dict(module.to_empty(device="cpu"))
    module.init_weights()
    with pytest.raises(RuntimeError, match="buffer table has no values"):
        module(x)
    module.table.to_local().fill_(2)
    assert whole(module(x)).isfinite().all()


def test_a_tensor_without_values_is_an_error(ranks):
    ranks.run(_no_values, (2,))


class Misbehaves(nn.Sequential):
    def init_weights(self, fault):
        fault(self)


def _faults(mesh):
    module = parallel(on_meta(lambda: Misbehaves(nn.Linear(4, 4), nn.Linear(4, 4))), (torch.ones(4, 4),), mesh)
    with pytest.raises(ValueError, match=r"replaces 0\.bias, of shape \(4,\), by a tensor of shape \(1,\)"):
        module.init_weights(lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(1))))
    with pytest.raises(ValueError, match=r"ties 1\.weight to 0\.weight"):
        module.init_weights(lambda model: setattr(model[1], "weight", model[0].weight))
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        module.init_weights(lambda model: 1 / 0)
    module.init_weights(lambda model: model.__setitem__(1, nn.Linear(4, 4).apply(lambda m: m.bias.data.fill_(7))))
    assert whole(module.get_parameter("1.bias")).eq(7).all()


def test_a_faulty_init_weights_raises_on_every_rank(ranks):
    ranks.run(_faults, (2,))


REFUSED = [
    (lambda model: model[1].bfloat16(), r"makes 1\.weight a torch\.bfloat16 tensor"),
    (lambda model: setattr(model[0].bias, "data", torch.ones(4).double()), r"makes 0\.bias a torch\.float64"),
    (lambda model: setattr(model[2], "running_var", torch.ones(4).half()), r"makes 2\.running_var a torch\.float16"),
    (lambda model: model[0].register_parameter("gain", nn.Parameter(torch.ones(1))), r"adds the parameter 0\.gain"),
    (lambda model: model[0].register_buffer("mask", torch.ones(1)), r"adds the buffer 0\.mask"),
    (lambda model: model.__setitem__(3, nn.ReLU()), "replaces the LeakyReLU 3 by a ReLU"),
    (lambda model: nn.utils.parametrizations.weight_norm(model[0]), "replaces the Linear 0 by a ParametrizedLinear"),
    (lambda model: model[0].register_forward_hook(lambda *_: None), "changes _forward_hooks of 0"),
    (lambda model: model[0].bias.register_hook(torch.neg), r"changes gradient hooks of 0\.bias"),
    (lambda model: setattr(model[0], "row", model[0].weight.data[0]), "changes row of 0"),
]


def more_than_values(model):
    model.double()
    for layer in list(model)[:3]:
        layer.reset_parameters()
    model.float()
    model[0].bias.requires_grad_(False)
    model[1].weight.no_decay = True
    model[2].eval()
    model[3].negative_slope = torch.rand(()).item()
    model.options["start"], model.alias = model[1].bias.detach().clone(), [model[1].weight]


def _more_than_values(mesh):
    def build():
        model = Misbehaves(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU())
        model.options = {}
        return model

    torch.manual_seed(0)
    x, model = torch.randn(4, 4), build()
    module = parallel(on_meta(build), (x,), mesh)
    for fault, message in REFUSED:
        with pytest.raises(ValueError, match=message):
            module.init_weights(fault)
    for each, seed in ((model, 0), (module, mesh.get_rank())):
        torch.manual_seed(seed)
        each.init_weights(more_than_values)
    assert_same(step(module, mapped(as_inputs((x,)), lambda x: by_batch(x, mesh))), step(model, as_inputs((x,))))
    assert torch.equal(module.options["start"], model.options["start"])
    assert module.alias[0] is module.get_parameter("1.weight") and module.alias[0].no_decay


@pytest.mark.quick
def test_what_else_init_weights_changes_is_repeated_on_every_rank_or_refused(ranks):
    ranks.run(_more_than_values, (2,))


@pytest.mark.parametrize("assigns", [False, True])
def test_only_a_few_parameters_have_memory_at_a_time(assigns):
    table = {str(at): release(nn.Parameter(torch.empty(64, 64))) for at in range(20)}
    stored, most = {}, 0
    pager = Pager(
        {name: [(table, name)] for name in table},
        lambda name, whole: whole.copy_(stored.get(name, 0)),
        lambda name, whole: stored.update({name: whole.clone()}),
    )
    for name in table:
        with pager, torch.no_grad():
            table[name] = nn.Parameter(torch.full((64, 64), float(name))) if assigns else table[name].fill_(int(name))
        most = max(most, sum(tensor.untyped_storage().nbytes() > 0 for tensor in table.values()))
    pager.finish()
    assert most <= 4
    assert all(stored[name].eq(int(name)).all() for name in table)
