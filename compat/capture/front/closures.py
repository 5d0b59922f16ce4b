"""Pass a higher-order op the tensors that its functions close over.

These ops expect Dynamo to have turned such tensors into arguments, and a capture runs without Dynamo.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from compat.capture.tracer.annotate import unwrap
from compat.python.profiling import paused

Swap = Callable[[Any], Any]


class _FreeTensors(TorchFunctionMode):
    """A function mode that finds the tensors that a function uses but neither receives nor computes."""

    def __init__(self, arguments: Any, swap: Swap) -> None:
        super().__init__()
        self.free: dict[int, Tensor] = {}
        self._known = {id(argument): argument for argument in arguments}
        self._swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.visit, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._known.update({id(leaf): leaf for leaf in tree_leaves(result)})
        return result

    def visit(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._known:
            return tensor
        self.free[id(tensor)] = tensor
        return self._swap(tensor)


class _Substitute(TorchFunctionMode):
    def __init__(self, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda x: self._replacements.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


def _free_tensors(function: Any, arguments: Any, swap: Swap) -> list[Tensor]:
    with torch.no_grad(), _FreeTensors(arguments, swap) as finder:
        function(*arguments)
    return list(finder.free.values())


def _taking(free: list[Tensor], function: Any) -> Any:
    """Return a version of `function` that takes the closed-over tensors `free` as extra trailing arguments."""

    def lifted(*arguments: Any) -> Any:
        count = len(arguments) - len(free)
        with _Substitute(dict(zip(map(id, free), arguments[count:], strict=True))):
            return function(*arguments[:count])

    return lifted if free else function


def _flex_attention(op: Any, swap: Swap, *args: Any) -> Any:
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    q, k, v, score_mod, (*blocks, mask_mod), scale, options, *lifted = args
    if any(lifted):  # export has already lifted them
        return op(*args)
    score, indices = q.new_zeros(()), [q.new_zeros((), dtype=torch.int32) for _ in range(4)]
    with TransformGetItemToIndex():  # `table[index]` must not read the index's value
        in_score, in_mask = _free_tensors(score_mod, (score, *indices), swap), _free_tensors(mask_mod, indices, swap)
    score_mod, mask_mod = _taking(in_score, score_mod), _taking(in_mask, mask_mod)
    captured = tuple(_marked(tensor) for tensor in swap(in_score))
    with paused():  # the profiler has just seen these functions run
        return op(q, k, v, score_mod, (*blocks, mask_mod), scale, options, captured, swap(tuple(in_mask)))


def _marked(tensor: Tensor) -> Tensor:
    """Return a copy of a closed-over tensor that also requires a gradient below functionalization, if it needs one.

    Older torch releases give a closed-over tensor no gradient otherwise.
    """
    if not tensor.requires_grad:
        return tensor
    copy = tensor.clone()
    unwrap(copy).requires_grad_()
    return copy


def _cond(op: Any, swap: Swap, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    leaves, operand_spec = tree_flatten(operands)
    result_specs = []

    def flat(branch: Any) -> Any:
        def run(*leaves: Any) -> tuple[Any, ...]:
            results, spec = tree_flatten(branch(*tree_unflatten(leaves, operand_spec)))
            result_specs.append(spec)
            return tuple(results)

        return run

    branches = flat(if_true), flat(if_false)
    free = list({id(tensor): tensor for branch in branches for tensor in _free_tensors(branch, leaves, swap)}.values())
    with paused():
        results = op(predicate, *(_taking(free, branch) for branch in branches), (*leaves, *swap(free)))
    return tree_unflatten(results, result_specs[0])


def call_higher_order(op: Any, args: Any, kwargs: dict[str, Any], swap: Swap) -> Any:
    """Call a higher-order op. `swap` returns the traced tensor that stands for a closed-over one."""
    call: Any = {"flex_attention": _flex_attention, "cond": _cond}.get(op.name())
    return call(op, swap, *args, **kwargs) if call else op(*args, **kwargs)
