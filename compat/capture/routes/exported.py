"""The route that runs `torch.export`, and then traces the backward of the exported graph.

Export drops a hand-written backward, so this route refuses a model that has one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compat.capture.front.forward import Forward, Trace
from compat.capture.replay import Replay
from compat.capture.tracer.annotate import Annotator, autograd_nodes
from compat.capture.tracer.one_pass import trace_fully
from compat.errors import UnsupportedError

_ADVICE = 'Use route="auto": the other routes run the model\'s own backward.'
_KEPT_BY_EXPORT = ("torch._library.", "torch._higher_order_ops.")  # autograd that belongs to an op in the graph


class _Flat(torch.nn.Module):
    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._forward(*tensors)


def trace(forward: Forward) -> Trace:
    differentiated = _check_backward(forward)
    with FakeTensorMode(shape_env=ShapeEnv(tracked_fakes=[]), allow_non_fake_inputs=True):
        samples = [_sample(forward, primal) for primal in forward.primals]
    shapes = [{dim: Dim.AUTO for dim, size in enumerate(x.shape) if not isinstance(size, int)} for x in forward.primals]
    dynamic_shapes = (shapes,) if any(shapes) else None
    exported = torch.export.export(_Flat(forward), (samples,), dynamic_shapes=dynamic_shapes, strict=False)
    program = Replay(exported)

    def replay(*tensors: Tensor) -> list[Tensor]:
        forward.annotator = Annotator()
        with forward.annotator.activate(), torch.set_grad_enabled(forward.options.grad):
            return program.run(exported.constants.__getitem__, list(tensors))

    result = trace_fully(forward, replay)
    if result.gradients.keys() != differentiated:
        raise UnsupportedError("export changed which tensors get a gradient", _ADVICE)
    return result


def _check_backward(forward: Forward) -> set[int]:
    """Refuse a backward that export would drop, and return the primals that get a gradient.

    The run also records the guards on sizes that the model's Python code needs.
    """
    shape_env: Any = forward.fake_mode.shape_env
    with forward.fake_mode, enable_python_dispatcher(), shape_env.ignore_fresh_unbacked_symbols():
        outputs = [output.clone() for output in forward(*forward.writable(forward.primals))]
    functions = autograd_nodes(outputs)
    custom = [function._forward_cls for function in functions if hasattr(function, "_forward_cls")]
    names = [
        f"the autograd.Function {cls.__name__}" for cls in custom if not cls.__module__.startswith(_KEPT_BY_EXPORT)
    ]
    for what in filter(None, [*names, forward.custom_backward]):
        raise UnsupportedError(f"the model uses {what}, whose backward export would silently drop", _ADVICE)
    reached = {id(function.variable) for function in functions if hasattr(function, "variable")}
    return {position for position, primal in enumerate(forward.primals) if id(primal) in reached}


def _sample(forward: Forward, primal: Tensor) -> Tensor:
    """Return a fake tensor like `primal` at the sample's sizes. Export makes its own symbols."""
    evaluate: Any = forward.sizes.evaluator(forward.sizes.sample)
    shape = [evaluate(size) for size in primal.shape]
    return torch.empty(shape, dtype=primal.dtype, device=primal.device)
