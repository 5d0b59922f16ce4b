import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compat import capture_joint
from compat.capture import capture_portable
from tests.compat.cases import Net, rows
from tests.compat.checks import TOLERANCE, assert_normal_form, calls_of, error_against_eager, relative_error

pytestmark = pytest.mark.quick
LENGTH = 128


class Flex(nn.Module):
    """Attention within documents, with a learned slope for each head."""

    def __init__(self):
        super().__init__()
        self.project, self.slopes = nn.Linear(16, 16), nn.Parameter(torch.rand(2) / 16)
        self.register_buffer("gain", torch.tensor(0.5))
        self.attend = torch.compile(flex_attention)

    def forward(self, x, documents):
        mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, LENGTH, LENGTH, x.device)
        q = self.project(x)
        return self.attend(q, q * 2, x, lambda score, b, h, i, j: score + self.slopes[h] * self.gain * (j - i), mask)

    def dense(self, x, documents):
        q, positions = self.project(x), torch.arange(LENGTH)
        scores = q @ (q * 2).mT / 4 + self.slopes[:, None, None] * self.gain * (positions - positions[:, None])
        return scores.masked_fill(documents[:, None] != documents, -torch.inf).softmax(-1) @ x


def test_flex_attention_stays_one_op_and_its_closures_get_gradients():
    torch.manual_seed(0)
    model, args = Flex(), (torch.randn(2, 2, LENGTH, 16), torch.arange(LENGTH) // 50)
    joint = capture_portable(model, (args[0], torch.zeros_like(args[1])))
    assert_normal_form(joint)
    assert len(calls_of(joint, "flex_attention")) == len(calls_of(joint, "flex_attention_backward")) == 1
    tangent, expected = torch.randn_like(args[0]), model.dense(*args)
    expected.backward(tangent)
    output, grads = joint.run(args, tangents=[tangent])
    assert relative_error(output, expected) < TOLERANCE
    for name, parameter in model.named_parameters():
        assert relative_error(grads[name], parameter.grad) < TOLERANCE, name


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_is_right_on_both_branches(sign):
    model = Net(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x).sin(), lambda x: m.a(x).cos(), (x,)))
    joint = capture_joint(model, *rows(4))
    plain = Net(lambda m, x: m.a(x).sin() if sign > 0 else m.a(x).cos())
    plain.load_state_dict(model.state_dict())
    assert error_against_eager(joint, plain, (sign * torch.rand(4, 6),)) < TOLERANCE
