"""The step of bitsandbytes' optimizers on sharded parameters, by its own kernels on each rank's blocks."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor

from autoparallel.integrations.optimizers.packed import map_state
from compat.dtensor import ExactDTensor, laid_out, layout_of, plain, scales_layout, update_in_blocks
from compat.eager.moved import successor_of
from compat.patching import setting

_BLOCK = 256
_ELEMENTWISE = ("Optimizer1State.update_step", "Optimizer2State.update_step")
_MOMENTS, _SCALES = ("state1", "state2"), ("absmax1", "absmax2")


def step(optimizer: Any) -> None:
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.initialized = True
    places = [
        (group, key, group_index, index)
        for group_index, group in enumerate(optimizer.param_groups)
        for index, key in enumerate(group["params"])
        if key.grad is not None
    ]
    for group, _, *indices in places:
        _require_elementwise(optimizer, optimizer.get_config(*indices, group))
    for group, key, *indices in places:
        if not optimizer.state[key]:
            with setting(optimizer, "is_paged", False):  # it would allocate the whole state on every rank
                optimizer.init_state(group, key, *indices)
        _update(optimizer, group, successor_of(key), optimizer.state[key], indices)


def _require_elementwise(optimizer: Any, config: dict[str, Any]) -> None:
    """Raise unless the update of an element depends only on its own block."""
    is_stock = inspect.unwrap(type(optimizer).update_step).__qualname__ in _ELEMENTWISE
    takes_norms = config["max_unorm"] > 0 or config.get("percentile_clipping", 100) < 100
    if not is_stock or takes_norms or not config.get("block_wise", True):
        raise NotImplementedError(
            f"bitsandbytes' {type(optimizer).__name__} is not supported on sharded parameters, since it takes norms "
            "of whole tensors or has an update of its own. Use its AdamW or its Lion, in 8 or 32 bits."
        )


def _update(optimizer: Any, group: dict[str, Any], parameter: Tensor, state: dict[str, Any], indices: Any) -> None:
    def run(own: Tensor, own_state: dict[str, Any]) -> None:
        with setting(optimizer, "state", {own: own_state}):
            optimizer.update_step(group, own, *indices)

    if not isinstance(parameter, ExactDTensor):
        state.update(map_state(lambda _, tensor: plain(tensor).to(parameter.device), state))
        return run(parameter, state)
    layout = layout_of(parameter)
    moments, scales = ([name for name in names if name in state] for names in (_MOMENTS, _SCALES))
    layouts = dict.fromkeys(moments, layout) | dict.fromkeys(scales, scales_layout(layout, _BLOCK))

    def placed(name: str, tensor: Tensor) -> Tensor:
        tensor = laid_out(tensor, layouts[name]) if name in layouts else plain(tensor)
        return tensor.to(parameter.device)

    def kernel(own: Tensor, own_moments: list[Tensor], own_scales: list[Tensor]) -> None:
        run(own, state | dict(zip(moments + scales, own_moments + own_scales, strict=True)))

    state.update(map_state(placed, state))
    update_in_blocks(parameter, [state[name] for name in moments], [state[name] for name in scales], _BLOCK, kernel)
    state["step"] += 1
