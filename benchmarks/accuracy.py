"""The cost model's predictions against measured kernels and steps, as Markdown. It needs no GPU.

python benchmarks/accuracy.py [kernels] [steps]
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness import chosen_parts, print_table, read, spread
from llama import tokens
from torch import nn

from autoparallel import driver
from autoparallel.cost.cluster import GIB, Cluster, resolve_cluster
from autoparallel.offline import plan_offline
from autoparallel.ops.choices import ShardedOp
from autoparallel.ops.cost import op_cost
from autoparallel.options import REWRITES
from autoparallel.search.settings import Settings

# A step of fewer tokens than this waits for Python, and the measured host was slow.
GPU_BOUND_TOKENS = 1024

# By the name of a measured kernel: the call, and its operands' shapes from the measured shape.
KERNELS: dict[str, tuple[Callable[..., Any], Callable[..., list[tuple[int, ...]]]]] = {
    "mm": (F.linear, lambda m, k, n: [(m, k), (n, k)]),
    "add": (torch.add, lambda n: [(n,), (n,)]),
    "silu": (F.silu, lambda n: [(n,)]),
    "to_float32": (torch.Tensor.float, lambda n: [(n,)]),
    "sum": (torch.sum, lambda n: [(n,)]),
    "log_softmax": (lambda x: x.log_softmax(-1), lambda n, d: [(n, d)]),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), lambda n, d: [(n, d)]),
    "transpose_copy": (lambda x: x.t().contiguous(), lambda n, d: [(n, d)]),
    "sdpa_causal": (functools.partial(F.scaled_dot_product_attention, is_causal=True), lambda *shape: [shape] * 3),
    "sdpa_full": (F.scaled_dot_product_attention, lambda *shape: [shape] * 3),
}


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any], shapes: Iterable[Sequence[int]], dtype: torch.dtype) -> None:
        super().__init__()
        self.function = function
        self.operands = nn.ParameterList(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)

    def forward(self) -> Any:
        return self.function(*self.operands)


def compared(predicted: float, measured: float, digits: int) -> list[str]:
    return [f"{predicted:,.{digits}f}", f"{measured:,.{digits}f}", f"{predicted / measured - 1:+.1%}"]


def kernel_seconds(op: str, shape: Sequence[int], dtype: torch.dtype, cluster: Cluster) -> float:
    function, shapes = KERNELS[op.removesuffix("_fwd").removesuffix("_bwd")]
    workload = driver.capture(Call(function, shapes(*shape), dtype), (), {}, Settings(cluster))
    strategy_sets = workload.analysis.strategy_sets((1,))
    nodes = [node for node in workload.graph.nodes if node.backward == op.endswith("_bwd")]
    return sum(op_cost(ShardedOp(node, strategy_sets[node], 0), cluster).seconds for node in nodes)


def kernels() -> None:
    cluster = resolve_cluster("h200")
    results = defaultdict(list)
    for row in read("h200-kernels.csv"):
        op, measured = row["op"].rpartition("_")[0], float(row["median_us"]) * 1e-6
        shape = [int(size) for size in row["shape"].split("x")]
        error = kernel_seconds(op, shape, getattr(torch, row["dtype"]), cluster) / measured - 1
        for group in ((op, row["dtype"]), ("all", "")):
            results[group].append((error, measured))
    results["all", ""] = results.pop(("all", ""))
    print_table(
        "kernel, dtype, rows, median error, worst error, worst above 50 µs",
        (
            [*group, len(found), *spread([e for e, _ in found]), spread([e for e, s in found if s > 50e-6])[1]]
            for group, found in results.items()
        ),
    )


def language_model(model_type: str, options: dict[str, Any]) -> nn.Module:
    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **options)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    family = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return family.from_config(config, dtype=torch.bfloat16).train()


def steps() -> None:
    rows, time_errors, memory_errors = [], [], []
    settings = Settings(
        resolve_cluster("h200"), optimizer=None, recompute="none", keeps_outputs=False, without=REWRITES
    )  # as measured
    for row in read("h200-steps.csv"):
        batch, length = int(row["batch"]), int(row["seq"])
        model = language_model(row["model_type"], json.loads(row["config"]))
        found = plan_offline(model, (), tokens(batch, length).kwargs, (1,), settings, {}, None)
        times = found.step_time * 1e3, float(row["fwd_bwd_ms"])
        peaks = found.peak_memory / GIB, float(row["peak_gib"])
        name = f"{row['model_type']} {sum(parameter.numel() for parameter in model.parameters()) / 1e9:.2f}B"
        if batch * length < GPU_BOUND_TOKENS:
            name += " (host-bound)"
        else:
            time_errors.append(times[0] / times[1] - 1)
            memory_errors.append(peaks[0] / peaks[1] - 1)
        rows.append([name, f"{batch} x {length}", *compared(*times, 1), *compared(*peaks, 2)])
    print_table("model, batch, predicted ms, measured ms, error, predicted GiB, measured GiB, error", rows)
    summary = [["time", *spread(time_errors)], ["memory", *spread(memory_errors)]]
    print_table("GPU-bound rows, median error, worst error", summary)


def main() -> None:
    parts = chosen_parts(__doc__, kernels, steps)
    transformers.logging.set_verbosity_error()
    print(", ".join(f"{package} {version(package)}" for package in ("torch", "transformers")))
    for part in parts:
        part()


if __name__ == "__main__":
    main()
