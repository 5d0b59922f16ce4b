"""A traced tensor has no memory, so forward may only ask whether its address is aligned."""

import ctypes

import pytest
import torch

from compat import CaptureError, capture_joint


class Model(torch.nn.Linear):
    def __init__(self, use):
        super().__init__(2, 2)
        self.use = use

    def forward(self, x):
        y = super().forward(x)
        return 2 * y if self.use(x, y) else y


@pytest.mark.quick
@pytest.mark.parametrize(
    "use",
    [lambda x, y: x.data_ptr() == y.data_ptr(), lambda x, y: ctypes.memmove(y.data_ptr(), x.data_ptr(), 8)],
    ids=["compared", "followed"],
)
def test_an_address_that_is_used_is_refused(use):
    with pytest.raises(CaptureError):
        capture_joint(Model(use), (torch.ones(1, 2),))


def test_an_address_is_aligned():
    model, x = Model(lambda x, y: y.data_ptr() % 16 == 0), torch.ones(1, 2)
    assert "mul" in capture_joint(model, (x,)).graph_module.code
