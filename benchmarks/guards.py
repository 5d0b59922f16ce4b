"""What the guards cost in each call, on the module tree of Llama-3-8B as rank 0 of a fake (8, 8) mesh."""

from __future__ import annotations

import timeit

from harness import print_table
from llama import BF16, llama, tokens
from torch.distributed.device_mesh import init_device_mesh

from autoparallel import auto_parallel
from autoparallel.runtime.module import runner_of
from compat.distributed.groups import init_fake_group


def main() -> None:
    init_fake_group(64)
    mesh, sample = init_device_mesh("cpu", (8, 8)), tokens(64)
    module = auto_parallel(llama("8B"), mesh, sample, mp_policy=BF16, cluster="h100")
    captures = runner_of(module).captures
    assert captures.find(captures.first.mode, (), sample.kwargs)
    timed = {
        "the guards and the arguments": lambda: captures.find(captures.first.mode, (), sample.kwargs),
        "`list(module.parameters())`": lambda: list(module.parameters()),
    }
    seconds = {name: min(timeit.repeat(function, number=20, repeat=20)) / 20 for name, function in timed.items()}
    baseline = list(seconds.values())[-1]
    rows = [(name, f"{each * 1e3:.2f}", f"{each / baseline:.2f}") for name, each in seconds.items()]
    print_table(f"{len(list(module.modules()))} modules, ms a call, ratio", rows)


if __name__ == "__main__":
    main()
