"""Price a training run in the layout that someone chose for it, through `roles`."""

from __future__ import annotations

import functools
import json
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from unittest import mock

import torch
import transformers
from harness import DATA
from llama import BF16, tokens
from torch import nn

from autoparallel import driver
from autoparallel.cost.cluster import Cluster
from autoparallel.microbatches.configs import MicrobatchConfigs
from autoparallel.microbatches.loop import Order
from autoparallel.microbatches.planner import MicrobatchConfig
from autoparallel.offline import plan_offline
from autoparallel.ops.moe import cost as experts
from autoparallel.options import REWRITES
from autoparallel.search.fastest import View
from autoparallel.search.planner import PricedPlan
from autoparallel.search.request import precision
from autoparallel.search.settings import Constraints, Settings
from autoparallel.search.workload import Workload

_NO_BUDGET = 1 << 50  # the run did fit


@dataclass(frozen=True)
class Job:
    model: str
    sequence: int
    batch: int
    float8: bool = False

    def build(self) -> nn.Module:
        entry = json.loads((DATA / "models.json").read_text())[self.model]
        positions = "n_positions" if "n_positions" in entry["config"] else "max_position_embeddings"
        options = entry["config"] | {"use_cache": False, positions: self.sequence}
        with torch.device("meta"):
            config = transformers.AutoConfig.for_model(entry["model_type"], **options)
            return transformers.AutoModelForCausalLM.from_config(config).train()


@dataclass(frozen=True)
class Layout:
    axes: tuple[tuple[str, int], ...]  # each role with its ranks, the slowest links first
    microbatches: int
    rounds: int = 1
    recompute: str = "none"
    is_fused: bool = True
    without: tuple[str, ...] = REWRITES
    is_balanced: bool = False  # whether every expert is made to get the same number of tokens

    @property
    def devices(self) -> int:
        return math.prod(ranks for _, ranks in self.axes)


def settings_for(cluster: Cluster, **changes: object) -> Settings:
    plain = Settings(cluster, time_limit=600, outputs=("loss",), keeps_outputs=False, **precision(BF16))
    return replace(plain, **{"offload": "none"} | changes)  # none of the published runs offloads


@functools.lru_cache(maxsize=1)
def captured(job: Job, cluster: Cluster) -> Workload:
    inputs = tokens(job.batch, job.sequence).kwargs
    return driver.capture_to_plan(job.build(), (), inputs, settings_for(cluster, without=REWRITES, float8=job.float8))


def planned(job: Job, layout: Layout, cluster: Cluster) -> PricedPlan:
    """The solver's best choices within the layout."""
    roles, mesh = zip(*[(role, ranks) for role, ranks in layout.axes if ranks > 1], strict=True)
    asked = {"recompute": layout.recompute, "compile": layout.is_fused, "without": layout.without}
    settings = settings_for(cluster, roles=roles, microbatches=layout.microbatches, **asked)
    view, constraints = View(captured(job, cluster), mesh), Constraints(budget_nbytes=_NO_BUDGET)
    if layout.microbatches > 1 or "pipeline" in roles:
        stage_axis = roles.index("pipeline") if "pipeline" in roles else None
        loop = MicrobatchConfigs([view], settings, constraints).loop(mesh, stage_axis, layout.microbatches)
        view = MicrobatchConfig(view.workload, mesh, loop=loop, order=Order(layout.rounds))
    planner = view.planner(settings, constraints)
    best = planner.best()
    if isinstance(view, MicrobatchConfig):
        return best
    # The last recomputation level gathers every weight again in backward, as FSDP does.
    return planner.priced(replace(best.solution, level=len(planner.recomputation.levels) - 1), planner.everything)


def _routing(is_balanced: bool) -> AbstractContextManager[object]:
    return mock.patch.object(experts, "IMBALANCE", 1.0 if is_balanced else experts.IMBALANCE)


@functools.cache
def step_seconds(job: Job, layout: Layout, cluster: Cluster) -> float:
    """With the optimizer's update."""
    with _routing(layout.is_balanced):
        return planned(job, layout, cluster).seconds


@functools.cache
def our_seconds(
    job: Job, devices: int, cluster: Cluster, is_fused: bool, without: tuple[str, ...] = (), is_balanced: bool = False
) -> float:
    """With the mesh and the microbatches searched, under the default budget. It may offload, as by default."""
    settings = settings_for(cluster, microbatches="auto", compile=is_fused, without=without, offload="auto")
    with _routing(is_balanced):
        found = plan_offline(job.build(), (), tokens(job.batch, job.sequence).kwargs, devices, settings, {}, None)
    return found.step_time + found.optimizer_time
