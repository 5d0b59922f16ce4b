"""A model's forward as a flat function of tensors, which is what every route traces."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compat.capture.front.any_device import accept_any_device
from compat.capture.front.constants import Constants, require_dense
from compat.capture.front.fake_cache import keep_cache_apart
from compat.capture.front.intercept import Interceptor
from compat.capture.front.swapped import SwappedState, attribute_names
from compat.capture.relations import Relations, relate
from compat.capture.sizes import Names, Sizes
from compat.capture.slots import Slot
from compat.capture.tracer.annotate import Annotator
from compat.eager.autograd import leaving_checkpoints
from compat.errors import UnsupportedError
from compat.python.follower import Follower
from compat.trees import Tree, Varying, flatten, tensors_in


@dataclasses.dataclass(frozen=True)
class Options:
    dynamic: bool | Names = False
    portable: bool = False
    grad: bool = True
    param_dtype: torch.dtype | None = None
    cast_inputs: bool = True
    autocast: torch.dtype | None = None
    for_gpu: bool = False
    replays: bool = False  # whether each call will check what forward read, and repeat what it wrote
    varying: frozenset[str] = frozenset()  # the names of the Python values that keep changing between calls
    watched: frozenset[str] = frozenset()  # the containers that forward is known to write to
    outputs: tuple[Any, ...] | None = None  # the top-level outputs to compute, or None for all


@dataclasses.dataclass(frozen=True)
class Trace:
    """The result of a route. The graph's placeholders are the primals, then one tangent per entry of `tangents`."""

    tracer: str  # what recorded the ops: "recorder", "make_fx" or "aot_autograd"
    root: nn.Module  # holds what the graph's get_attr nodes read
    graph: fx.Graph
    tangents: list[int]  # positions in `outputs`
    outputs: list[fx.Node]  # one for each tensor that the forward returned
    updates: dict[int, fx.Node]  # by position among the primals, as are the gradients
    gradients: dict[int, fx.Node]
    observed: Sequence[fx.Node] = ()  # the tensors that the effects of backward need
    passed_over: dict[str, Exception] = dataclasses.field(default_factory=dict)  # the tracers that were tried first


class Forward:
    """A model's forward as a function that takes one tensor per slot in `slots`, and returns a list of tensors.

    The list holds the tensor leaves of the model's output, then the tensors that forward's effects need, and then the
    new value of each buffer in `rebound`. Unlike a mutation, an assignment to a buffer leaves the old value for
    backward to use.

    `primals` holds a fake tensor for each slot. The output's structure is known after the first call.
    """

    output_tree: Tree
    output_leaves: list[Any]
    rebound: list[int]  # the positions of the buffers that forward assigned to
    annotator: Annotator
    follower: Follower
    relations: Relations
    calls: int
    updated_twice: set[Slot]  # the buffers whose update in a checkpointed region backward repeats

    def __init__(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], options: Options) -> None:
        self.model, self.options = model, options
        self.signature = _signature(model)
        self.samples, self.input_tree = flatten((tuple(args), kwargs))
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
        keep_cache_apart(self.fake_mode)
        if options.portable:
            accept_any_device(self.fake_mode)
        self.sizes = Sizes(self.fake_mode.shape_env, options.dynamic)
        self.constants = Constants(self.fake_mode, attribute_names(model), options.portable)
        self.custom_backward: str | None = None
        self.numbers: dict[int, int] = {}  # the leaf index of each varying number, by the id of its constant
        self._exits = contextlib.ExitStack()
        self._originals: dict[Slot, Tensor] = {
            **{Slot("parameter", name): value for name, value in model.named_parameters()},
            **{Slot("buffer", name): value for name, value in model.named_buffers()},
            **{Slot("input", index=i): leaf for i, leaf in enumerate(self.samples) if isinstance(leaf, Tensor)},
        }
        self.slots = list(self._originals)
        self.primals = [self._fake(slot, tensor) for slot, tensor in self._originals.items()]

    def _fake(self, slot: Slot, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedError(f"{slot.name} is not initialised yet", "Run one eager forward before capture.")
        options = self.options
        require_dense(tensor, slot.name or "an input")
        cast = slot.role == "parameter" or (slot.role == "input" and options.cast_inputs)
        dtype = options.param_dtype if cast and options.param_dtype and tensor.is_floating_point() else tensor.dtype
        device = "cpu" if options.portable or tensor.device.type == "meta" else tensor.device
        shape = self.sizes.add_input(tensor.shape) if slot.role == "input" else tensor.shape
        requires_grad = options.grad and tensor.requires_grad and slot.role != "buffer"
        with self.fake_mode:
            return torch.empty(shape, dtype=dtype, device=device, requires_grad=requires_grad)

    def input_leaves(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Return the sample's leaves with each tensor replaced from `tensors`, which holds one tensor per slot."""
        given = {slot.index: tensor for slot, tensor in zip(self.slots, tensors, strict=True)}
        return [given.get(index, leaf) for index, leaf in enumerate(self.samples)]

    def writable(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return `tensors` with each input that requires a gradient cloned, so that no input is an autograd leaf.

        Forward may write to a caller's tensor, but autograd forbids writing to a leaf.
        """
        pairs = zip(self.slots, tensors, strict=True)
        return [tensor.clone() if slot.role == "input" and tensor.requires_grad else tensor for slot, tensor in pairs]

    def close(self) -> None:
        """Put the model back as it was. A call leaves the traced tensors in it, for backward code to read."""
        self._exits.close()

    def slot_of(self, tensor: Tensor) -> Slot | None:
        """Return the slot of one of the model's own parameters or buffers, or None for any other tensor."""
        return next((slot for slot, own in self._originals.items() if own is tensor and slot.role != "input"), None)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        pairs = zip(self._originals.items(), tensors, strict=True)
        redirects = {id(original): tensor for (slot, original), tensor in pairs if slot.role != "input"}
        shapes = [tensor.shape for tensor in tensors]
        self.close()
        self.annotator, options = Annotator(), self.options
        leaves = [self._argument(at, leaf) for at, leaf in enumerate(self.input_leaves(tensors))]
        args, kwargs = self.input_tree.unflatten(leaves)
        self.follower = follower = Follower(
            self.model, self.constants, options.replays, options.varying, options.watched
        )
        self._exits.callback(follower.close)
        state = [tensor for slot, tensor in self._originals.items() if slot.role != "input"]
        follower.begin(state, tensors[: len(state)], self.input_tree.constants())
        inputs = ((at, leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        follower.reader.inputs = {id(leaf): (at, self.samples[at]) for at, leaf in inputs}
        self._exits.callback((swapped := SwappedState(self.model, redirects)).end)
        self._carry_hooks(tensors)
        mode = Interceptor(self.annotator, self.constants, redirects, options.portable, follower)
        with self.annotator.activate(), torch.set_grad_enabled(options.grad), self._following_modules(mode):
            with (
                self._autocast(),
                mode.checks.active(tensors),
                follower.reader.listening(),
                mode,
                leaving_checkpoints(),
            ):
                result = self.model(*args, **kwargs)
            self.output_leaves, self.output_tree = flatten(result)
            if options.outputs is not None:
                self.output_leaves, self.output_tree = self.output_tree.narrowed(self.output_leaves, options.outputs)
            returned = {at: leaf for at, leaf in enumerate(self.output_leaves) if isinstance(leaf, Tensor)}
            outputs = {at: self._output(leaf, mode) for at, leaf in returned.items()}
            assigned = swapped.rebound_buffers()
            # A step writes the new value into the same buffer, so the old one is a value like any other.
            for old, _ in assigned:
                follower.reader.originals.pop(id(old), None)
            stored = follower.end_forward(self.output_leaves, mode.swap)
            outputs |= dict(zip(follower.forward.indices, stored, strict=True))
            given = {
                slot: x for slot, x in zip(self.slots, tensors, strict=True) if all(x is not old for old, _ in assigned)
            }
            self.relations = relate(outputs, given, follower.sources)
            positions = {id(tensor): position for position, tensor in enumerate(tensors)}
            rebound = {positions[id(old)]: self._output(new, mode).detach() for old, new in assigned}
            self.rebound, self.calls = list(rebound), hash(tuple(mode.calls))
            self.updated_twice = {self.slots[positions[key]] for key in mode.second_updates.buffers & positions.keys()}
        self._check_arguments((args, kwargs), leaves)
        for slot, tensor, shape in zip(self.slots, tensors, shapes, strict=True):
            if tensor.shape != shape:
                raise UnsupportedError(
                    f"forward changes the shape of {slot.role} {slot.name or slot.index} in place",
                    "Use the op without the trailing underscore.",
                )
        self.custom_backward = self.custom_backward or mode.custom_backward
        self.annotator.stamp()
        return [*outputs.values(), *rebound.values()]

    def _argument(self, at: int, leaf: Any) -> Any:
        if not isinstance(leaf, Varying):
            return leaf
        source, symbol = self.constants.number(leaf.value)
        self.numbers[id(source)] = at
        return symbol

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.options.autocast
        return torch.autocast("cpu", dtype, cache_enabled=False) if dtype else contextlib.nullcontext()

    def _carry_hooks(self, tensors: Sequence[Tensor]) -> None:
        """Copy each parameter's gradient hooks to its traced tensor, since a hook may change the gradient.

        With `replays` they are not copied, because autograd runs them in each real step.
        """
        for (slot, original), tensor in zip(self._originals.items(), tensors, strict=True):
            if slot.role == "parameter" and tensor.requires_grad and not self.options.replays:
                for hook in (original._backward_hooks or {}).values():
                    tensor.register_hook(hook)
                    self.custom_backward = "a parameter's hook"

    def _output(self, leaf: Tensor, mode: Interceptor) -> Tensor:
        tensor = mode.swap(leaf)
        return tensor.clone() if self.constants.was_used(leaf) else tensor

    @contextlib.contextmanager
    def _following_modules(self, mode: Interceptor) -> Iterator[None]:
        def enter(path: str, module: nn.Module, args: Any) -> Any:
            mode.module_paths.append(path)
            return mode.redirect(args)

        def leave(path: str, module: nn.Module, args: Any, output: Any) -> None:
            mode.module_paths.pop()
            with torch._C.DisableTorchFunction(), self.follower.reader.listening(False):
                self.annotator.note_returned(path, mode.redirect(tensors_in(output)))

        with contextlib.ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if path and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, path), prepend=True))
                    hooks.enter_context(module.register_forward_hook(functools.partial(leave, path), always_call=True))
            self.follower.ignore_changes()
            yield
        self.follower.ignore_changes()

    def _check_arguments(self, arguments: Any, leaves: list[Any]) -> None:
        after: list[Any] = []
        try:
            self.input_tree.match(arguments, "", after)
            pairs = zip(leaves, after, strict=True)
            changed = any(isinstance(old, Tensor) and new is not old for old, new in pairs)
        except ValueError:
            changed = True
        if changed:
            raise UnsupportedError(
                "forward changes a list, dict or object that it was given, and the caller would not see that",
                "Return the new values instead. For a key-value cache, let the model create it or turn it off.",
            )


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return getattr(model, "forward_signature", None) or inspect.signature(model.forward)
    except (TypeError, ValueError):
        return inspect.Signature()
