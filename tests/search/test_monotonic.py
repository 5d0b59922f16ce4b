"""More of a resource, or one more freedom, never makes the predicted rate more than 3% worse."""

import functools
import math
import random
from dataclasses import replace

import pytest
import torch

from autoparallel import InfeasibleError, plan
from autoparallel.cost.cluster import PRESETS
from tests import models
from tests.models import BF16

FREEDOMS = {
    "compile": (False, True),
    "microbatches": (1, "auto"),
    "offload": ("none", "auto"),
    "rewrites": (False, True),
}
CHANGES = {
    "memory": lambda job: {"memory": 1.3 * job["memory"]},
    # Without microbatches a larger batch must recompute more.
    "batch": lambda job: {"rows": 2 * job["rows"]} if job["microbatches"] == "auto" else {},
    "network": lambda job: {"network": 2 * job["network"]},
    "node": lambda job: {"node": 2 * job["node"]},
    "mesh": lambda job: {"mesh": job["devices"]},
} | {name: lambda job, name=name: {name: FREEDOMS[name][1]} for name in FREEDOMS}


def draw_job(seed):
    """A Llama on a cluster whose memory is short of what it would take without recomputation."""
    rng = random.Random(seed)
    devices, width, layers = (
        rng.choice([4, 8, 12, 16, 18, 32, 72]),
        rng.choice([1024, 2048, 4096]),
        rng.choice([4, 6, 9]),
    )
    rows, length = round(devices * rng.choice([0.5, 1, 1.5, 2, 4, 8])), rng.choice([512, 2048, 8192])
    states, block = 16 * (15 * layers * width + 64_000) * width / devices, 200 * width**2
    activations = (50 * layers * width + 100_000) * rows * length / devices
    inner = rng.choice([size for size in (1, 2, 4, 8) if devices % size == 0 and size < devices])
    meshes = [devices, (devices // inner, inner) if inner > 1 else (devices,)]
    return {
        "devices": devices,
        "sizes": (width, layers, length),
        "rows": rows,
        "memory": states + block + 300_000 * width + rng.choice([0.2, 0.4, 0.8]) * activations,
        "network": rng.choice([1e9, 6e9, 50e9]),
        "node": rng.choice([32e9, 450e9]),
        "mesh": rng.choice(meshes),
    } | {name: options[rng.random() < 0.6] for name, options in FREEDOMS.items()}


@functools.cache
def tokens_per_second(devices, sizes, rows, memory, network, node, mesh, **options):
    width, layers, length = sizes
    config = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 128}
    config |= {"num_key_value_heads": 8, "num_hidden_layers": layers, "vocab_size": 32_000, "use_cache": False}
    with torch.device("meta"):
        job = models.llama(rows, length, **config)
    cluster = replace(PRESETS["h100"], network_bandwidth=network, node_bandwidth=node)
    try:
        found = plan(*job, mesh, cluster, BF16, math.ceil(memory), outputs=("loss",), time_limit=600, **options)
    except InfeasibleError:
        return 0.0
    return rows * length / (found.step_time + found.optimizer_time)


SAMPLE = {(5, "memory"), (2, "network"), (2, "microbatches")}
CASES = [
    pytest.param(seed, name, marks=[pytest.mark.sweep] * ((seed, name) not in SAMPLE))
    for seed in range(12)
    for name, change in CHANGES.items()
    if (job := draw_job(seed)) | change(job) != job
]


@pytest.mark.parametrize(("seed", "change"), CASES)
def test_more_is_never_slower(seed, change):
    job = draw_job(seed)
    assert tokens_per_second(**job | CHANGES[change](job)) >= 0.97 * tokens_per_second(**job)
