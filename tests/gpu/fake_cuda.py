"""Lower a plan for a GPU, and run its forward and backward on fake CUDA tensors. It proves devices, shapes and dtypes.

This takes a process of its own: it joins a fake process group, and replaces CUDA's device guard.
"""

import copy
import ctypes
import functools
import subprocess
from pathlib import Path
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoparallel import AutoParallel, parallelize
from autoparallel.ir.sharding.layout import local_shape
from autoparallel.ir.tangents import expected_tangents
from autoparallel.microbatches.conductor import Conductor
from autoparallel.passes.sharing import is_kernel_state
from autoparallel.runtime.module import runner_of
from autoparallel.runtime.program import Program
from autoparallel.runtime.python import transfers
from autoparallel.runtime.ranks.job import Job
from autoparallel.runtime.ranks.shards import Sharding
from autoparallel.runtime.regions.model import in_place_of
from autoparallel.schedule.lower import seeding
from autoparallel.schedule.lower.labels import AnnotatedCode
from autoparallel.schedule.lower.rank import MeshRank
from autoparallel.schedule.writer import Carrying
from compat import ops
from compat.compile.opaque import Opaque
from compat.distributed.groups import init_fake_group
from compat.kernels import grouped, products
from tests.gpu import stand_ins

CUDA = torch.device("cuda", 0)
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


def start(folder):
    """Without a guard, indexing a CUDA tensor raises on a machine that has no GPU."""
    if not torch.cuda.is_available():
        root, library = Path(torch.__file__).parent, Path(folder) / "guard.so"
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        build = ["c++", "-std=c++20", "-shared", "-fPIC", abi, "-x", "c++", "-", f"-I{root / 'include'}"]
        subprocess.run([*build, f"-L{root / 'lib'}", "-lc10", "-o", library], input=GUARD.encode(), check=True)
        ctypes.CDLL(library)
    init_fake_group(4)


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (2, 2))


class Calls(TorchDispatchMode):
    """Notes each op, and refuses those whose CUDA kernels wait for the host. Fake tensors refuse the others."""

    supports_higher_order_operators = True
    on_host = frozenset()  # the ops that may touch the host's memory

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, named = ops.operator_name(op), ops.name_arguments(op, args, kwargs or {})
        self.names.add(name)
        indices = named.get("indices") if name.startswith("aten::index") else ()
        assert not any(index is not None and index.dtype == torch.bool for index in indices or ()), op
        assert not (name.startswith(("aten::masked_fill", "aten::index_fill")) and torch.is_tensor(named["value"])), op
        result = op(*args, **kwargs or {})
        devices = {x.device.type for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x) and x.ndim}
        assert devices <= {"cuda"} or name in self.on_host, f"{op} is on {devices}"
        return result


def _checked(buffers, tensors, placed, rank):
    for buffer, tensor in zip(buffers, tensors, strict=True):
        if buffer and not is_kernel_state(buffer.value) and torch.is_tensor(tensor):
            shape = local_shape(buffer.value.shape, buffer.layout, placed.mesh, rank.coords)
            assert (tensor.device, tensor.shape, tensor.dtype) == (CUDA, shape, buffer.dtype), buffer.value.node


def _blanks(buffers, placed, rank):
    shapes = (local_shape(buffer.value.shape, buffer.layout, placed.mesh, rank.coords) for buffer in buffers)
    return [torch.empty(shape, dtype=buffer.dtype, device=CUDA) for shape, buffer in zip(shapes, buffers, strict=True)]


def _compiled(code, seed, values, spy):
    """As far as a compiler takes it without a GPU: to a functional graph, which then runs."""
    tensors = code._take(seed, values)
    function = aot_function(code.run_flat, lambda graph, _: graph)
    function(*tensors)
    with spy:
        return code._results.fill(function(*tensors))


def _eager(code, seed, values, spy):
    with spy, mock.patch.object(Opaque, "__call__", lambda self, *args, **kwargs: self._shapes(*args, **kwargs)):
        return (code._emitted.forward if isinstance(code, AnnotatedCode) else code.function)(seed, values)


def rehearse(build, args, kernel, seeds, compiled=False, carries=False, **options):
    """Returns the names of the ops in each plan's step. A seed of None is the best plan."""
    torch.manual_seed(0)
    model, inputs = build(*args)
    with AutoParallel(model, lambda: inputs, _mesh(), **{"cluster": "h100"} | options) as autop:
        plans = [autop.optimize_placement() if seed is None else autop.random_placement(seed) for seed in seeds]
        modules = [autop.apply_placement(plan) for plan in plans]
    runners, run = map(runner_of, modules), _compiled if compiled else _eager
    return [_step(each.job, each.captures.first, kernel, run, Calls(), carries) for each in runners]


def rehearse_region(build, kernel, compiled=False, **options):
    """Returns the names of the ops in the step of a model that `parallelize` plans as one graph."""
    model, inputs = build()
    parallelize(model, _mesh(), cluster="h100", **options)(*inputs.args, **inputs.kwargs)
    runtime = in_place_of(model)
    (graph,) = runtime.regions[model].graphs.recent
    job = Job(**vars(runtime.team), plan=graph.plan)
    return _step(job, graph.capture, kernel, _compiled if compiled else _eager, Calls(), False)


def rehearse_transfers(shapes_and_codes):
    """Gather some weights and reduce their gradients, as for a model's Python. Returns the names of the ops."""
    rank = MeshRank(_mesh(), lambda numbers=(): list(numbers))
    rank.device, shardings = CUDA, [Sharding(shape, codes, _mesh()) for shape, codes in shapes_and_codes]
    with FakeTensorMode(), Calls() as spy:
        shards = [torch.empty(each.local_shape, dtype=torch.bfloat16, device=CUDA) for each in shardings]
        wholes = transfers.started(transfers.gather, list(shards), shardings, rank)()
        assert [tuple(each.shape) for each in wholes] == [each.shape for each in shardings]
        reduced = transfers.started(transfers.reduce, wholes, shardings, rank)()
        assert [each.shape for each in reduced] == [each.shape for each in shards]
    return spy.names


def _step(job, capture, kernel, run, spy, carries):
    placed, rank = capture.placed, copy.copy(job.rank)
    rank.device = CUDA
    with (
        mock.patch.object(seeding, "default_generator", lambda device: torch.default_generator),
        mock.patch.object(torch, "_fused_sdp_choice", functools.partial(stand_ins.choice, kernel, sees_fakes=True)),
        mock.patch.object(grouped, "_has_kernel", lambda device, dtype: False),
        mock.patch.object(products, "_has_kernel", lambda *_: False),
        mock.patch.object(AnnotatedCode, "run_eagerly", lambda code, seed, values, *_: _eager(code, seed, values, spy)),
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.no_grad(),
    ):
        if placed.execution.iterations:
            return _looped_step(placed, rank, capture, functools.partial(run, spy=spy), spy)
        program = Program(placed, job.mesh, rank, None, job.plan)
        rank = program.rank
        present = expected_tangents(placed.graph)
        forward, backward = program.schedule.forward, program.schedule.backward(present)
        seed = torch.empty((), dtype=torch.int64) if capture.is_random else None
        sources, tangents = (_blanks(phase.sources.values(), placed, rank) for phase in (forward, backward))
        how = functools.partial(run, spy=spy)
        results, saved = program.forward.run(seed, sources, how)
        _checked([*forward.sinks.values(), *program.schedule.saved], [*results, *saved], placed, rank)
        gradients, _ = program.backward(present).routine.run(seed, [*saved, *tangents], how)
        _checked(backward.sinks.values(), gradients, placed, rank)
        if carries:  # as under no_sync
            pending = frozenset(program.accumulation.pending)
            carrying = Carrying(pending, pending)
            backward = program.schedule.backward(present, carrying)
            given = [*saved, *_blanks(backward.sources.values(), placed, rank)]
            gradients, _ = program.backward(present, carrying).routine.run(seed, given, how)
            _checked(backward.sinks.values(), gradients, placed, rank)
    return spy.names


def _looped_step(placed, rank, capture, how, spy):
    """As each stage in turn. Sends and receives are only looked at."""

    def posted(flat, peer, group):
        assert (flat.device, flat.dtype) == (CUDA, torch.uint8) and flat.is_contiguous()
        spy.names.add("sent or received")

    axis = placed.stage_axis or 0
    for stage in range(placed.stages):
        rank.coords = (*rank.coords[:axis], stage, *rank.coords[axis + 1 :])
        conductor, seed = Conductor(placed, rank), torch.empty((), dtype=torch.int64) if capture.is_random else None
        ends = conductor.schedule.ends
        with mock.patch.multiple(torch.distributed, isend=posted, irecv=posted):
            results = conductor.run(seed, _blanks(ends.sources.values(), placed, rank), (how, how))
        _checked(ends.sinks.values(), results, placed, rank)
    return spy.names
