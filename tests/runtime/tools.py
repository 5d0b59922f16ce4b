"""What the runtime's tests share."""

import torch

from autoparallel import AutoParallel
from tests.parity import as_inputs, by_batch, mapped, step, whole


def parallel(model, inputs, mesh, seed=None, **options):
    """Under a random plan, or else under the best one with every parameter as sharded as it can be.

    Local losses are added, so that a sum over a rank's rows stands for the sum over all rows.
    """
    with AutoParallel(model, lambda: inputs, mesh, **{"local_loss": "sum", **options}) as autop:
        if seed is not None:
            return autop.apply_placement(autop.random_placement(seed))
        autop.add_parameter_memory_constraint()
        return autop.apply_placement(autop.optimize_placement())


def seeded_step(module, inputs, mesh, run=None):
    module.zero_grad()
    torch.manual_seed(1)
    found = step(module if run is None else run, mapped(as_inputs(inputs), lambda tensor: by_batch(tensor, mesh)))
    return {name.replace("_orig_mod.", ""): whole(value) for name, value in found.items()}


def state_of(model):
    found = dict(model.named_parameters()) | dict(model.named_buffers())
    return found | {f"grad {name}": parameter.grad for name, parameter in model.named_parameters()}
