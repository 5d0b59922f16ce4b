"""The predicted gain of float8 against the published one. It needs no GPU, and torchao only for scales by row.

python benchmarks/float8.py [published] [ours]
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

from harness import print_header, print_row, read, run_parts
from layouts import Job, step_seconds
from llama import BF16, tokens
from published import CLUSTERS, Row
from published import published as run_of
from torch import nn

import autoparallel

_VARIANTS = {"h100-variant-unstated": "h100-96gb-hbm2e-500w"}


@dataclass(frozen=True)
class RowwiseJob(Job):
    """`float8=True` has one scale for a tensor, so a run with scales by row is priced as torchao converts it."""

    def build(self) -> nn.Module:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name("rowwise")
        return convert_to_float8_training(super().build(), config=config, module_filter_fn=lambda _, x: x != "lm_head")


def _gain(row: Row, twin: Row) -> float:
    """Both runs are priced in the twin's layout."""
    job, layout, cluster = run_of(twin | {"gpu": _VARIANTS.get(twin["gpu"], twin["gpu"])})
    narrow = RowwiseJob(**vars(job)) if "rowwise" in row["feature"] else replace(job, float8=True)
    return _step_seconds(job, layout, cluster) / _step_seconds(narrow, layout, cluster)


_step_seconds = functools.cache(step_seconds)


def published() -> None:
    rows = read("float8-runs.csv")
    twins = {row["id"]: row for row in (*read("published-runs.csv"), *rows)}
    print_header("run", "predicted gain", "measured gain", "error")
    for row in rows:
        if named := re.search(r"baseline: ([\w-]+)", row["note"]):
            twin = twins[named[1]]
            gain, measured = _gain(row, twin), float(row["tokens_per_s_per_gpu"]) / float(twin["tokens_per_s_per_gpu"])
            print_row(f"`{row['id']}`", f"{gain:.2f}", f"{measured:.2f}", f"{gain / measured - 1:+.1%}")


def ours() -> None:
    """The searched plans with and without `float8=True`. Both are predicted."""
    print_header("job", "bf16 s", "float8 s", "times as fast")
    for job, gpus in ((Job("llama3-8b", 8192, 16), 8), (Job("llama3-70b", 8192, 128), 64)):
        options = {"mp_policy": BF16, "outputs": ["loss"], "compile": True, "microbatches": "auto"}
        plan = functools.partial(autoparallel.plan, job.build(), tokens(job.batch, job.sequence), gpus, **options)
        wide, narrow = (plan(cluster=CLUSTERS["h100-80gb"], float8=float8).total_time for float8 in (False, True))
        name = f"{job.model}, {gpus} H100s, {job.batch} x {job.sequence:,}"
        print_row(name, f"{wide:.2f}", f"{narrow:.2f}", f"{wide / narrow:.2f}")


if __name__ == "__main__":
    run_parts(__doc__, published, ours)
