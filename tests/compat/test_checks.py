"""A branch that only raises is captured as a check: the graph raises where eager mode does, and else equals it."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from compat import CaptureError, capture_joint
from compat.capture import ROUTES
from tests.compat.cases import Net
from tests.compat.checks import TOLERANCE, assert_normal_form, calls_of, error_against_eager, require

X = torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 5, 2, 2])
CHECKS = {}


def spoiled(tensor, value):
    return tensor.index_put((torch.tensor(3),), torch.tensor(value, dtype=tensor.dtype))


BATCHES = [(X, LABELS), *((X, spoiled(LABELS, n)) for n in (6, -1, 5))]
BATCHES += [(spoiled(X, n), LABELS) for n in (-1, 7, math.inf, math.nan)]
BATCHES += [(spoiled(X, 7).index_fill(1, torch.tensor(0), math.nan), LABELS)]


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def largest_label(m, x, labels):
    if labels is not None and labels.max() >= m.a.out_features:
        raise ValueError(f"Labels must be below {m.a.out_features}.")


@check
def either_bound(m, x, labels):
    if labels.min() < 0 or 5 < labels.amax():  # noqa: SIM300
        raise IndexError("A label is out of range.")


@check
def asserted(m, x, labels):
    assert (x >= 0).all(), "Negative."


@check
def activation(m, x, labels):
    if not torch.isfinite(m.a(x)).all():
        raise FloatingPointError("Not finite.")


@check
def float_extreme(m, x, labels):
    if x.abs().max() > 2 and m.training:
        raise OverflowError("Too large.")
    if not x.min() >= 0:
        raise ValueError("Too small.")


@check
def extreme_equals(m, x, labels):
    if x.max() == 7:
        raise ValueError("Seven.")
    if labels.min() != labels[0]:
        raise ValueError("The first is not the least.")


@check
def items(m, x, labels):
    if labels.sum().item() + 1 != 6 + x.shape[0]:
        raise ValueError("Another sum.")
    if x.max().item() > 2.5:
        raise OverflowError("Too large.")
    if x.isnan().any().item():
        raise FloatingPointError("NaN.")


@check
def size_from_data(m, x, labels):
    if x[labels == 2].numel() != 12:
        raise ValueError("The tokens do not match the features.")


@check
def number_arithmetic(m, x, labels):
    if labels.sum().item() % 3:
        raise ValueError("No multiple.")


@check
def truths(m, x, labels):
    if bool((labels < 0).any()):
        raise ValueError("Negative.")
    if (labels > 5).sum():
        raise ValueError("Large.")
    if not torch.equal(x, x.abs()):
        raise ValueError("Unequal.")
    if not x.allclose(x.clamp(max=2)):
        raise ValueError("Far.")


@check
def torchs_own(m, x, labels):
    torch._check_value(labels.max().item() < 6, lambda: "Large.")
    torch._check_tensor_all(labels >= 0, lambda: "Negative.")
    torch._assert((x < 5).all(), "Far.")
    torch._assert_async((x >= 0).all(), "Below.")


@check
def in_contexts(m, x, labels):
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), contextlib.nullcontext():
            asserted(m, x, labels)
    finally:
        x = None


@check
def inside_torch(m, x, labels):
    torch.distributions.Exponential(x + 0.5, validate_args=True)


def checked(name):
    def forward(m, x, labels):
        CHECKS[name](m, x, labels)
        return m.b(x)

    torch.manual_seed(0)
    return Net(forward)


def raised_by(call):
    try:
        call()
    except Exception as error:
        return error
    return None


def assert_raises_as_eager(joint, model, batches=BATCHES):
    errors = [(raised_by(lambda x=x: model(*x)), raised_by(lambda x=x: joint.run(x))) for x in batches]
    assert [type(ours) for _, ours in errors] == [type(theirs) for theirs, _ in errors]
    assert errors[0] == (None, None)
    assert any(theirs for theirs, _ in errors)
    return [pair for pair in errors if pair[0]]


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_raises_for_the_batches_that_eager_mode_rejects(name, dynamic):
    model = checked(name)
    joint = capture_joint(model, BATCHES[0], route="functorch", dynamic=dynamic)
    assert_normal_form(joint)
    assert error_against_eager(joint, model, BATCHES[0]) <= TOLERANCE
    for theirs, ours in assert_raises_as_eager(joint, model):
        assert str(theirs).partition("\n")[0][:8] in str(ours)
        assert name == "inside_torch" or f" {__file__}:" in str(ours)
    assert name == "number_arithmetic" or not calls_of(joint, "_local_scalar_dense") + calls_of(joint, "index")


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_keeps_a_check_with_its_message_and_line(route):
    require(route)
    joint = capture_joint(checked("largest_label"), BATCHES[0], route=route)
    place = f"{__file__}:{largest_label.__code__.co_firstlineno + 3} "
    with pytest.raises(ValueError, match=r"^Labels must be below 6\.\n") as raised:
        joint.run(BATCHES[1])
    assert place in str(raised.value)
    assert route != "functorch" or joint.tracer == "recorder"


def test_the_setting_that_turns_a_check_off_is_guarded():
    def forward(m, x):
        if x.isnan().any() and m.is_strict:
            raise ValueError("NaN.")
        return m.a(x)

    model = Net(forward, is_strict=False)
    joint = capture_joint(model, (X,))
    joint.run((X * math.nan,))
    model.is_strict = True
    with pytest.raises(RuntimeError, match="reads is_strict, which has changed"):
        joint.run((X,))


def test_a_message_shows_no_stale_value_and_costs_no_capture():
    def forward(m, x):
        if x.isnan().any():
            raise ValueError(f"NaN in step {m.step}.")
        return m.a(x)

    model = Net(forward, step=0)
    joint, model.step = capture_joint(model, (X,)), 1
    with pytest.raises(ValueError, match=r"NaN in step {m\.step}\."):
        joint.run((X * math.nan,))


def written(x, mask):
    x = x.clone()
    x[mask] = torch.ones(2, 6)
    return x


GUARDED = {
    "loss": lambda m, x, labels: F.cross_entropy(m.a(x), labels),
    "embedding": lambda m, x, labels: F.embedding(labels, m.a.weight),
    "gather": lambda m, x, labels: m.a(x).gather(1, labels[:, None]),
    "index": lambda m, x, labels: m.a(x)[torch.arange(4), labels],
    "index_add": lambda m, x, labels: m.a.weight.index_add(0, labels, m.b(x)),
    "masked_scatter": lambda m, x, labels: m.a(x).masked_scatter((labels > 1)[:, None] & (labels[3] > 4), x[0]),
    "masked_write": lambda m, x, labels: written(m.a(x), labels == 2),
    "probabilities": lambda m, x, labels: F.binary_cross_entropy(m.a(x).sigmoid()[:, 0], labels / 5),
}


@pytest.mark.quick
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", GUARDED)
def test_the_op_that_a_check_guards_does_not_fail_first_and_still_rejects_what_the_check_lets_by(name, dynamic):
    def forward(m, x, labels):
        if labels.max() >= 6:
            raise OverflowError("Large.")
        return GUARDED[name](m, x, labels)

    model = Net(forward)
    joint = capture_joint(model, BATCHES[0], dynamic=dynamic)
    assert_normal_form(joint)
    assert error_against_eager(joint, model, BATCHES[0]) <= TOLERANCE
    with pytest.raises(OverflowError):
        joint.run(BATCHES[1])
    missed = X, spoiled(LABELS, 5 if name == "masked_scatter" else -7)
    assert raised_by(lambda: model(*missed))
    with pytest.raises((IndexError, RuntimeError), match=f"aten::.* got .*\n.*{__file__}"):
        joint.run(missed)


def test_wav2vec2_checks_its_labels(monkeypatch):
    """CTC's kernel takes its lengths from the host, so another loss stands in for it."""
    monkeypatch.setattr(F, "ctc_loss", lambda scores, *args, **kwargs: scores.mean())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,), "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=6, **sizes, **convolutions)).eval()
    audio = torch.randn(4, 32)
    joint = capture_joint(model, (audio,), {"labels": LABELS[:, None]})
    joint.run((audio,), {"labels": LABELS[:, None]})
    with pytest.raises(ValueError, match=r"Label values must be <= vocab_size: 6\n.*modeling_wav2vec2\.py"):
        joint.run((audio,), {"labels": LABELS[:, None] + 1})


def counts(m, x, labels):
    if labels.max() >= 6:
        m.failures += 1
        raise ValueError("Large.")


def swallowed(m, x, labels):
    try:
        largest_label(m, x, labels)
    except Exception:
        x.zero_()


def swallowed_item(m, x, labels):
    with contextlib.suppress(Exception):
        items(m, x, labels)


def both(m, x, labels):
    if labels.max() >= 6 and x.max() > 2:
        raise ValueError("Large.")


@pytest.mark.quick
@pytest.mark.parametrize("branch", [counts, swallowed, swallowed_item, both])
def test_any_other_branch_is_refused(branch):
    model = Net(lambda m, x, labels: (branch(m, x.clone(), labels), m.a(x))[1], failures=0)
    with pytest.raises(CaptureError, match="control flow depends on a tensor's value"):
        capture_joint(model, BATCHES[0], route="functorch")


def test_a_check_that_guards_an_op_which_cannot_be_protected_is_refused():
    def forward(m, x, labels):
        asserted(m, x, labels)
        return m.a.weight[torch.multinomial(x, 1)]

    with pytest.raises(CaptureError, match=r"aten::multinomial at .* may fail on the values that the check at"):
        capture_joint(Net(forward), BATCHES[0])
