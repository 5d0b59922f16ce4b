"""Make a random op a pure function of the call's seed, its node and its shard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_MASK = (1 << 64) - 1


def mix(*numbers: int) -> int:
    """Hash several numbers into one seed with SplitMix64, since the CPU's generator reads only the low 32 bits."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state >> 1


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device.type).default_generators[device.index]


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Return the CPU's default generator, followed by the device's if that is another."""
    return [default_generator(each) for each in dict.fromkeys([torch.device("cpu"), device])]


def seeded(function: Callable[..., Any], position: int, shard: int, device: torch.device) -> Callable[..., Any]:
    """Return a function that takes a seed and then `function`'s arguments, and runs it with that seed.

    Fused kernels take no generator, so the default one is seeded for the call and put back.
    """
    generator = default_generator(device)

    def with_seed(seed: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        state = generator.get_state()
        generator.manual_seed(mix(int(seed) + position, shard))
        try:
            return function(*args, **kwargs)
        finally:
            generator.set_state(state)

    return with_seed
