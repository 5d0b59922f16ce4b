"""Autocast, inside the model or around the call, has the policy of the device that is planned for."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from autoparallel import AutoParallel, auto_parallel, plan
from autoparallel.schedule.collectives import Start
from compat.capture import ROUTES, capture_portable
from compat.errors import CaptureError
from tests import models
from tests.compat.cases import Net, rows
from tests.models import BF16
from tests.parity import as_inputs, assert_same, by_batch, mapped, step, whole
from tests.search.planning import planner_for

pytestmark = pytest.mark.quick
BFLOAT, HALF, FLOAT = torch.bfloat16, torch.float16, torch.float32


def dtypes(forward, **options):
    joint = capture_portable(Net(forward), *rows(4), **{"for_gpu": True} | options)
    return [leaf.dtype for leaf in joint.output_leaves]


def ops(m, x):
    h = m.a(x)
    return h, h.softmax(-1), h.sum(), h.exp(), h**2, F.layer_norm(h, h.shape[-1:]), h.norm(), h.relu(), h.prod(0)


def under(*args, **kwargs):
    def forward(m, x):
        with torch.autocast(*(x.device.type if arg is None else arg for arg in args), **kwargs):
            return ops(m, x)

    return forward


ON_CUDA = [BFLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, BFLOAT, FLOAT]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (under(None, BFLOAT), {}),
        (under("cuda", dtype=BFLOAT), {}),
        (ops, {"autocast": BFLOAT}),
        (ops, {"autocast": BFLOAT, "dynamic": True}),
    ],
)
def test_a_gpu_widens_softmax_sums_powers_and_norms(forward, options):
    assert dtypes(forward, **options) == ON_CUDA


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_has_the_same_policy(route):
    try:
        assert dtypes(ops, autocast=BFLOAT, route=route) == ON_CUDA
    except CaptureError as error:
        assert isinstance(error.__cause__, ImportError)
        pytest.skip("this torch lacks the route")


def test_the_cpu_keeps_its_own_policy():
    model, ((x,),) = Net(under(None, BFLOAT)), rows(4)[:1]
    assert dtypes(under(None, BFLOAT), for_gpu=False) == [result.dtype for result in model(x)] != ON_CUDA


def test_a_gpu_defaults_to_float16_and_a_capture_changes_nothing():
    before = torch.autocast.__init__, torch.get_autocast_dtype("cpu")
    assert dtypes(under(None))[0] == HALF
    assert (torch.autocast.__init__, torch.get_autocast_dtype("cpu")) == before
    with torch.autocast("cpu"):
        assert ops(Net(ops), *rows(4)[0])[1].dtype == BFLOAT


def test_the_device_and_cuda_are_one_for_nested_regions():
    def forward(m, x):
        with torch.autocast("cuda", BFLOAT), torch.autocast(x.device.type, enabled=False):
            wide = m.a(x)
            with torch.autocast("cuda"):
                narrow = m.a(x)
            with torch.autocast("cuda", FLOAT):
                widened = m.b(narrow)
        return wide, narrow, widened, m.a(x)

    assert dtypes(forward) == [FLOAT, BFLOAT, FLOAT, FLOAT]


def test_ops_inside_composite_ones_are_cast_and_those_that_only_the_cpu_casts_are_not():
    def forward(m, x):
        h = m.a(x)
        attended = F.scaled_dot_product_attention(x[None], x[None], x[None])
        return F.cross_entropy(h, x.new_zeros(4, dtype=torch.long)), h[:, :4].trace(), attended, torch.cat([h, h])

    assert dtypes(forward, autocast=BFLOAT) == [FLOAT, BFLOAT, BFLOAT, BFLOAT]


def test_what_cuda_forbids_is_refused():
    with pytest.raises(CaptureError, match="unsafe to autocast"):
        dtypes(lambda m, x: (F.binary_cross_entropy(m.a(x).sigmoid(), m.a(x).detach()),), autocast=BFLOAT)


class Widened(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=FLOAT)
    def forward(ctx, x):
        return x @ x.T @ x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        return grad


def test_a_function_gets_the_inputs_that_it_asks_for():
    assert dtypes(lambda m, x: (Widened.apply(m.a(x)),), autocast=BFLOAT) == [FLOAT]


def test_higher_order_ops_run_under_it():
    def forward(m, x):
        heads = m.a(x).repeat(1, 16)[None, None, :, :16]
        return flex_attention(heads, heads, heads), torch.cond(x.sum() > 0, torch.exp, torch.log, (m.a(x),))

    assert dtypes(forward, autocast=BFLOAT) == [BFLOAT, FLOAT]


class Diffusion(nn.Module):
    """As in DiT, the table of timesteps is fp32 whatever the weights are."""

    def __init__(self, inside=False):
        super().__init__()
        self.time, self.mix, self.norm, self.inside = nn.Linear(8, 16), nn.Linear(16, 16), nn.LayerNorm(16), inside

    def forward(self, x, timestep):
        with torch.autocast(x.device.type, BFLOAT) if self.inside else contextlib.nullcontext():
            angles = timestep[:, None].float() * torch.exp(-torch.arange(4.0, device=x.device))
            h = self.mix(x) + self.time(torch.cat([angles.sin(), angles.cos()], -1))
            return self.widen(self.norm(self.widen(h))).softmax(-1)

    def widen(self, x):
        return x


class ByHand(Diffusion):
    """What CUDA's policy amounts to, for a CPU to run."""

    def widen(self, x):
        return x.float()


def _equals_one_process(mesh, inside, cluster, sample_under):
    torch.manual_seed(0)
    model, inputs = Diffusion(inside), as_inputs([torch.randn(6, 16), torch.randint(50, (6,))])
    reference = copy.deepcopy(model)
    reference.__class__ = ByHand if cluster == "h100" else Diffusion
    with torch.autocast("cpu", BFLOAT, enabled=sample_under):
        module = auto_parallel(model, mesh, inputs, cluster=cluster)
    for around in (True, False):
        module.zero_grad(), reference.zero_grad()
        with torch.autocast("cpu", BFLOAT, enabled=around):
            expected, actual = step(reference, inputs), step(module, mapped(inputs, lambda x: by_batch(x, mesh)))
        assert_same(actual, expected, *[2e-2] * (around or inside))


@pytest.mark.parametrize(
    ("inside", "cluster", "sample_under"),
    [(False, "cpu", False), (False, "cpu", True), (True, "cpu", False), (False, "h100", False), (True, "h100", False)],
)
def test_a_step_equals_one_process_with_and_without_it(ranks, inside, cluster, sample_under):
    ranks.run(_equals_one_process, (2, 2), inside, cluster, sample_under)


def _with_bf16_weights(mesh):
    torch.manual_seed(0)
    model, inputs = Diffusion(), (torch.randn(6, 16), torch.randint(50, (6,)))
    with torch.autocast("cpu", BFLOAT):
        with AutoParallel(model, lambda: inputs, mesh, BF16, cluster="h100") as autop:
            module = autop.apply_placement(autop.random_placement(0))
        actual = step(module, as_inputs(by_batch(x, mesh) for x in inputs))
    assert_same(actual, step(model, as_inputs(inputs)), 5e-2)


def test_an_fp32_table_meets_bf16_weights(ranks):
    ranks.run(_with_bf16_weights, (2,))


def _scaled(mesh):
    """The first scale overflows, so every rank must skip that step."""
    torch.manual_seed(0)
    model, (x,) = models.mlp()
    trained = []
    for net, batch in (
        (auto_parallel(model, mesh, x, parameter_memory_budget=(None, None)), by_batch(x, mesh)),
        (model, x),
    ):
        optimizer, scaler = (
            torch.optim.SGD(net.parameters(), 0.1),
            torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2**-14),
        )
        for _ in range(3):
            with torch.autocast("cpu", HALF):
                loss = whole(net(batch)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        trained.append({"scale": scaler.get_scale(), **dict(net.named_parameters())})
    assert trained[1]["scale"] == 2**10
    assert_same(*trained, 2e-3)


def test_float16_with_a_gradient_scaler_equals_one_process(ranks):
    ranks.run(_scaled, (2,))


def test_a_plan_under_autocast_is_priced_in_half_precision_and_reduces_gradients_in_full():
    with torch.device("meta"):
        model, inputs = models.mlp(1 << 16, 1024, 4096)
    with torch.autocast("cpu", BFLOAT):
        cast = plan(model, inputs, (8,))
    assert cast.step_time < plan(model, inputs, (8,)).step_time / 3
    best = planner_for(model, inputs, (8,), settings={"autocast": BFLOAT}).best()
    moves = [move for step in best.simulation.instructions if isinstance(step, Start) for move in step.transfer.moves]
    assert {move.outputs[0].dtype for move in moves if move.node.backward and "reduce" in move.move.kind} == {FLOAT}
