"""Train one architecture on two ranks, beside its reference, and say what happened."""

import dis
import resource
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from autoparallel import ForwardInputs, auto_parallel, parallelize
from autoparallel.runtime.module import current_state, runner_of
from autoparallel.runtime.regions.model import in_place_of
from compat import CaptureError
from tests.census import batches, models
from tests.parity import assert_same, whole
from tests.paths import ROOT

# From the best to the worst.
EQUAL, REFUSED, NOT_BUILDABLE, WRONG, CRASHED = OUTCOMES = "equal", "refused", "not buildable", "wrong", "crashed"
UNPADDED, PADDED = "unpadded", "padded"
_MOST_NBYTES = 6 << 30  # for each rank
_LEARNING_RATE = 0.01


class Result(NamedTuple):
    outcome: str
    detail: str = ""
    captures: tuple[int, ...] = ()  # how many the module held after each step
    attention: str = ""  # under `parallelize`, for a model that has any: UNPADDED or PADDED

    @property
    def rounds_lengths(self):
        """Whether the second step, which has another length in the same bucket, needed no capture."""
        return len(self.captures) > 1 and self.captures[0] == self.captures[1]


class EntryPoint(NamedTuple):
    parallelize: Callable  # (model, mesh, sample) gives the module to train
    reference: Callable  # (model, every rank's batch, rank) runs forward and backward, and gives the rank's outputs
    count_captures: Callable  # (module)


def step(model, batch, reads_logits=True):
    output = model(**batch)
    output.loss.backward()
    return {"loss": output.loss} | ({"logits": output.logits.clone()} if reads_logits else {})


def _on_joined_batch(model, by_rank, rank):
    batch, own = batches.joined(model, by_rank), by_rank[rank]["labels"]
    outputs, first_row = step(model, batch), sum(len(each["labels"]) for each in by_rank[:rank])
    logits = outputs["logits"][first_row : first_row + len(own)]
    return outputs | {"logits": logits[:, : own.shape[1]] if logits.shape[1] == batch["labels"].shape[1] else logits}


def _as_under_ddp(model, by_rank, rank):
    """Each rank's batch starts from the same buffers, and the gradients are averaged."""
    before, outputs, buffers = {name: each.clone() for name, each in model.named_buffers()}, [], {}
    for at, batch in enumerate(by_rank):
        _set_buffers(model, before)
        outputs.append(step(model, batch))
        buffers[at] = {name: each.clone() for name, each in model.named_buffers()}
    _set_buffers(model, buffers[0])
    for parameter in (each for each in model.parameters() if each.grad is not None):
        parameter.grad /= len(by_rank)
    return outputs[rank]


def _set_buffers(model, values):
    for name, buffer in model.named_buffers():
        buffer.data = values.get(name, buffer).clone()


def _graphs_of(model):
    return sum(region.graphs.count for region in in_place_of(model).regions.values())


ENTRY_POINTS = {
    "auto_parallel": EntryPoint(
        lambda model, mesh, sample: auto_parallel(model, mesh, ForwardInputs(kwargs=sample), pad=batches.fills(model)),
        _on_joined_batch,
        lambda module: len(runner_of(module).captures),
    ),
    "parallelize": EntryPoint(lambda model, mesh, sample: parallelize(model, mesh), _as_under_ddp, _graphs_of),
}


def _steps_of(name, model):
    task = name.partition("/")[0]
    return [[batches.batch(model, task, lengths) for lengths in by_rank] for by_rank in batches.STEPS]


def _prepare_rank():
    import transformers

    transformers.logging.set_verbosity_error()
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_NBYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def why_not_buildable(mesh, name, entry_point):
    """Return why the reference cannot train this architecture, or "" if it can."""
    _prepare_rank()
    reference = ENTRY_POINTS[entry_point].reference
    try:
        with warnings.catch_warnings(action="ignore"):
            model = models.build(name)
            step(model, batches.batch(model, name.partition("/")[0], batches.SAMPLE))
            steps = _steps_of(name, model)
            losses = [reference(models.build(name), by_rank, 0)["loss"] for by_rank in (*steps, steps[0])]
    except Exception as error:
        return _summary(error)
    if not all(each.grad is None or each.grad.isfinite().all() for each in model.parameters()):
        return "Its gradients are not finite."
    return "" if losses[0] == losses[-1] else "Its loss is random."


def train(mesh, name, entry_point):
    """Return this rank's `Result`."""
    _prepare_rank()
    entry, rank, captures, differences = ENTRY_POINTS[entry_point], mesh.get_local_rank(), [], []
    try:
        with warnings.catch_warnings(action="ignore"):
            model, reference = models.build(name), models.build(name)
            module = entry.parallelize(model, mesh, batches.batch(model, name.partition("/")[0], batches.SAMPLE))
            for number, by_rank in enumerate(_steps_of(name, model), 1):
                # `parallelize` leaves out what no step has read yet, and only then can it skip the padding.
                reads_logits = entry_point != "parallelize" or number == len(batches.STEPS)
                actual = _update(module, step(module, by_rank[rank], reads_logits))
                expected = _update(reference, entry.reference(reference, by_rank, rank))
                expected = {name: x for name, x in expected.items() if reads_logits or name != "logits"}
                captures.append(entry.count_captures(module))
                try:
                    assert_same(actual, expected, note=f"step {number}")
                except AssertionError as difference:  # the other rank may see none, and goes on
                    differences.append(_summary(difference))
    except Exception as error:
        if not differences:
            may_refuse = entry_point != "parallelize"
            return Result(REFUSED if may_refuse and is_refusal(error) else CRASHED, _summary(error), tuple(captures))
    return Result(WRONG if differences else EQUAL, "".join(differences[:1]), tuple(captures), _attention_of(module))


def _attention_of(model):
    """Return whether the blocks of a model with attention ran on fewer tokens than the batch has, or else ""."""
    if not (runtime := in_place_of(model)) or not any("atten" in type(x).__name__.lower() for x in model.modules()):
        return ""
    graphs = [graph for region in runtime.regions.values() for graph in region.graphs.recent if graph.form]
    for workload in (graph.form.workload for graph in graphs if graph.form.unpadding):
        products = [x for x in workload.graph.nodes if x.kind in ("aten::mm", "aten::addmm") and not x.backward]
        if sum(node.elastic_dim is not None for node in products) > len(products) / 2:
            return UNPADDED
    return PADDED


def _update(model, outputs):
    """Take an optimizer step, and return whole copies of all that the step has computed."""
    if in_place_of(model):
        current_state(model)  # every rank takes the first one's buffers, as it would at the next call
    found = outputs | {f"buffer {name}": each for name, each in sorted(model.named_buffers())}
    found |= {f"grad {name}": each.grad for name, each in sorted(model.named_parameters())}
    found = {name: value if value is None else whole(value).detach().clone() for name, value in found.items()}
    optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)
    optimizer.step()
    optimizer.zero_grad()
    return found


def is_refusal(error):
    """Return whether we raised this error on purpose, and for a reason that can be true of these ranks."""
    if isinstance(error, CaptureError) and error.__cause__:
        return is_refusal(error.__cause__) or not _is_ours(_last_frame(error.__cause__).tb_frame)
    last = _last_frame(error)
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    blames_ranks = any(words in str(error) for words in ("ranks hold different", "out of step", "in different ways"))
    return _is_ours(last.tb_frame) and is_raised and not blames_ranks and not isinstance(error, AssertionError)


def _last_frame(error):
    entry = error.__traceback__
    while entry.tb_next:
        entry = entry.tb_next
    return entry


def _is_ours(frame):
    return any(Path(frame.f_code.co_filename).is_relative_to(ROOT / package) for package in ("autoparallel", "compat"))


def _summary(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:600]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {text}"
