"""The step of torchao's 8-bit Adam and AdamW on sharded parameters, by its own kernel on each rank's blocks."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from autoparallel.integrations.optimizers.packed import is_packed, map_state, with_parts
from compat.dtensor import (
    ExactDTensor,
    equalise_replicas,
    laid_out,
    layout_of,
    plain,
    scales_layout,
    update_in_blocks,
)
from compat.eager.moved import successor_of

_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def step(optimizer: Any) -> None:
    _require_8_bits(optimizer)
    for group in optimizer.param_groups:
        for key in (each for each in group["params"] if each.grad is not None):
            parameter, state = successor_of(key), optimizer.state[key]
            if isinstance(parameter, ExactDTensor):
                _step_sharded(optimizer, group, parameter, state)
            else:
                state.update(map_state(lambda _, tensor: plain(tensor), state))
                _stock_step(optimizer, group, parameter, state)


def _require_8_bits(optimizer: Any) -> None:
    if optimizer.block_size == float("inf"):  # it quantises nothing
        return
    if not is_packed(_one_block(optimizer, torch.empty(0, device="cpu"), True)):
        raise NotImplementedError(
            f"torchao's {type(optimizer).__name__} is not supported on sharded parameters. Use its AdamW8bit."
        )


def _one_block(optimizer: Any, like: Tensor, is_signed: bool) -> Any:
    block = torch.empty(optimizer.block_size, dtype=like.dtype, device=like.device)
    return optimizer._subclass_zeros(block, is_signed, optimizer.block_size)


def _stock_step(optimizer: Any, group: dict[str, Any], parameter: Tensor, state: dict[str, Any]) -> None:
    """Run the optimizer's own step, without its hooks, for one plain tensor."""
    alone = object.__new__(type(optimizer))
    vars(alone).update(vars(optimizer), param_groups=[group | {"params": [parameter]}], state={parameter: state})
    inspect.unwrap(type(optimizer).step)(alone)


def _zeros(optimizer: Any, parameter: ExactDTensor, is_signed: bool) -> Tensor:
    """Return a new state, which is quantised if the whole parameter's would be."""
    whole = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    if not is_packed(optimizer._new_buffer(whole, is_signed)):
        return torch.zeros_like(parameter)
    scale = torch.zeros(parameter.numel() // optimizer.block_size, dtype=torch.float32, device=parameter.device)
    codes = torch.zeros_like(parameter, dtype=torch.uint8)
    return with_parts(_one_block(optimizer, parameter, is_signed), {"codes": codes, "scale": scale})


def _step_sharded(optimizer: Any, group: dict[str, Any], parameter: ExactDTensor, state: dict[str, Any]) -> None:
    names, layout = list(_IS_SIGNED)[: 2 + group["amsgrad"]], layout_of(parameter)
    if not state:
        state["step"] = torch.zeros((), device="cpu")
        state.update({name: _zeros(optimizer, parameter, _IS_SIGNED[name]) for name in names})
    is_quantised = is_packed(state["exp_avg"])
    block = state["exp_avg"].block_size if is_quantised else 1
    layouts = {"scale": scales_layout(layout, block), **dict.fromkeys([*names, "codes"], layout)}
    state.update(map_state(lambda name, x: laid_out(x, layouts[name]) if name in layouts else plain(x), state))

    def kernel(own: Tensor, moments: list[Tensor], scales: list[Tensor]) -> None:
        if is_quantised:
            triples = zip(names, moments, scales, strict=True)
            moments = [with_parts(state[name], {"codes": codes, "scale": scale}) for name, codes, scale in triples]
        _stock_step(optimizer, group, own, {"step": state["step"].clone(), **dict(zip(names, moments, strict=True))})

    moments = [state[name].codes if is_quantised else state[name] for name in names]
    update_in_blocks(parameter, moments, [state[name].scale for name in names if is_quantised], block, kernel)
    state["step"] += 1
    if optimizer.bf16_stochastic_round and parameter.dtype == torch.bfloat16:
        equalise_replicas(parameter)
