"""Train a model that is parallelized in place beside the same model under torch's own DDP."""

import copy

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import autoparallel
from autoparallel.runtime.regions.model import in_place_of
from compat.trees import flatten, map_tensors
from tests.parity import TOLERANCE, assert_same, whole


def under_ddp(model, mesh):
    group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)


def pair(mesh, build, **options):
    """Return the parallelized model and its reference. The ranks start from different weights."""
    torch.manual_seed(dist.get_rank())
    model = build().to(mesh.device_type)
    reference = under_ddp(copy.deepcopy(model), mesh)
    assert autoparallel.parallelize(model, mesh, **options) is model
    return model, reference


def loss_of(output):
    if getattr(output, "loss", None) is not None:
        return output.loss
    return sum(
        leaf.float().square().mean() for leaf in flatten(output)[0] if torch.is_tensor(leaf) and leaf.requires_grad
    )


def call(model, batch):
    batch = copy.deepcopy(batch)
    return model(**batch) if isinstance(batch, dict) else model(*batch)


def snapshot(model):
    """Return whole copies of the weights, the gradients and the buffers."""
    model = getattr(model, "module", model)
    found = {f"buffer {name}": each for name, each in sorted(model.named_buffers())}
    for name, parameter in sorted(model.named_parameters()):
        found |= {f"weight {name}": parameter, f"grad {name}": parameter.grad}
    return {name: value if value is None else whole(value).detach().clone() for name, value in found.items()}


def outputs_of(output):
    leaves, tree = flatten(output)
    return {
        f"output{path}": leaf.detach() for path, leaf in zip(tree.paths, leaves, strict=True) if torch.is_tensor(leaf)
    }


def assert_alike(actual, expected, tolerance=TOLERANCE, note=""):
    """A weight that starts at zero, and whose gradient is zero but for rounding, has only an absolute error."""
    weights = ({name: x for name, x in each.items() if name.startswith("weight")} for each in (actual, expected))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance / 100, msg=lambda text: f"{note}: {text}")
    others = ({name: x for name, x in each.items() if not name.startswith("weight")} for each in (actual, expected))
    assert_same(*others, tolerance, note)


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05, momentum=0.9)


def train_both(model, reference, batch, steps=3, loss=loss_of, tolerance=TOLERANCE, run=call):
    """`batch()` draws this rank's arguments, as a dict or a tuple. Compares everything after each step."""
    optimizers = sgd(model), sgd(reference)
    for step in range(steps):
        torch.manual_seed(1000 * step + dist.get_rank())
        arguments, found = map_tensors(lambda x: x.to(next(reference.parameters()).device), batch()), []
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            torch.manual_seed(step + 7 * dist.get_rank())
            np.random.seed(step)
            output = run(each, arguments)
            loss(output).backward()
            optimizer.step()
            found.append(outputs_of(output) | snapshot(each))
            optimizer.zero_grad()
        assert_alike(*found, tolerance, f"step {step}")


def check_as_ddp(mesh, build, batch, steps=3, loss=loss_of, **options):
    """Returns the model."""
    model, reference = pair(mesh, build, **options)
    train_both(model, reference, batch, steps, loss)
    return model


def planned_calls(model):
    """Return how many calls each region has run as a graph, by its path."""
    return {region.path: region.calls for region in in_place_of(model).regions.values() if region.calls}
