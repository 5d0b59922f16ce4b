"""Convert the trace of any route to the normal form."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import fx

from compat.capture.arguments import Arguments
from compat.capture.counting import count_for
from compat.capture.diagnosis import reason_of
from compat.capture.front import recomputation
from compat.capture.front.forward import Forward, Trace
from compat.capture.joint import JointGraph
from compat.capture.protection import protect
from compat.capture.sizes import SYMBOLIC, known_value, layout_of
from compat.capture.slots import Slot
from compat.capture.tracer.annotate import RETURNED_BY, Origin
from compat.capture.tracer.whole import ORIGINALS
from compat.errors import UnsupportedError
from compat.trees import reachable

aten = torch.ops.aten
_IDENTITIES = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default)
_OVERWRITES = (aten.copy.default, aten.fill.Scalar, aten.fill.Tensor, aten.zero.default)
_KEPT_META = ("val", "unbacked_bindings", *Origin._fields)


def normalize(trace: Trace, forward: Forward, route: str, failures: dict[str, Exception]) -> JointGraph:
    graph = trace.graph
    indices = [index for index, leaf in enumerate(forward.output_leaves) if isinstance(leaf, torch.Tensor)]
    indices += forward.follower.forward.indices
    placeholders = list(graph.find_nodes(op="placeholder"))
    slots = [*forward.slots, *(Slot("tangent", index=indices[position]) for position in trace.tangents)]
    inputs = dict(zip(slots, placeholders, strict=True))
    outputs = _output_nodes(trace, forward, indices)
    (output_node,) = graph.find_nodes(op="output")
    output_node.args = (tuple(outputs.values()),)

    _remove_no_ops(graph, output_node)
    outputs = dict(zip(outputs, output_node.args[0], strict=True))  # type: ignore[arg-type]
    if forward.follower.forward.checks:
        outputs = _with_checks_finished(outputs, output_node, forward)
    for slot, node in inputs.items():
        if outputs.get(update := Slot(f"{slot.role}_update", slot.name, slot.index)) is node:
            del outputs[update]
    _refuse_mutations(graph, outputs)
    if trace.gradients:
        _refuse_repeated_updates(inputs, outputs, forward.updated_twice)

    early = _ancestors([node for slot, node in outputs.items() if not slot.role.endswith("_gradient")])
    if any(slot.role == "tangent" and node in early for slot, node in inputs.items()):
        raise UnsupportedError("backward mutates a buffer or an input", "Move the mutation into forward.")
    live = _ancestors(list(outputs.values()))
    calls = [node for node in graph.nodes if node in live and node.op != "placeholder"]
    constants = _lift_constants(trace.root, calls, forward)
    lifted = {Slot("constant", name): node for name, (node, _) in constants.items()}
    order = ("parameter", "buffer", "constant", "input", "tangent")
    inputs = dict(sorted((inputs | lifted).items(), key=lambda item: order.index(item[0].role)))
    embedded = set(lifted.values())
    calls = _in_order([node for node in calls if node not in embedded], early)
    rebuilt, module_outputs = _rebuild(inputs, calls, list(outputs.values()))

    leaves, values = enumerate(forward.output_leaves), {name: value for name, (_, value) in constants.items()}
    return JointGraph(
        graph=rebuilt,
        root=trace.root,
        route=route,
        tracer=trace.tracer,
        passed_over={name: reason_of(error) for name, error in (failures | trace.passed_over).items()},
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        constants=values,
        input_tree=forward.input_tree,
        output_tree=forward.output_tree,
        input_leaves=forward.input_leaves(forward.primals),
        output_leaves=[outputs[Slot("output", index=i)].meta["val"] if i in indices else leaf for i, leaf in leaves],
        input_dtypes=[leaf.dtype if isinstance(leaf, torch.Tensor) else None for leaf in forward.samples],
        module_outputs=module_outputs,
        python=forward.follower.result(values, forward.calls, route == "functorch"),
        relations=forward.relations,
        has_custom_backward=bool(forward.custom_backward),
        number_inputs={
            name: forward.numbers[id(value)] for name, value in values.items() if id(value) in forward.numbers
        },
        _options=forward.options,
        _model=forward.model,
        _arguments=Arguments(forward.signature, forward.input_tree),
        _sizes=forward.sizes,
    )


def _output_nodes(trace: Trace, forward: Forward, indices: list[int]) -> dict[Slot, fx.Node]:
    nodes = {Slot("output", index=index): node for index, node in zip(indices, trace.outputs, strict=False)}
    updates = trace.updates | dict(zip(forward.rebound, trace.outputs[len(indices) :], strict=True))
    for suffix, by_position in (("update", updates), ("gradient", trace.gradients)):
        for position, node in sorted(by_position.items()):
            slot = forward.slots[position]
            nodes[Slot(f"{slot.role}_{suffix}", slot.name, slot.index)] = node
    return nodes | {Slot("observed_gradient", index=index): node for index, node in enumerate(trace.observed)}


def _with_checks_finished(outputs: dict[Slot, fx.Node], output_node: Any, forward: Forward) -> dict[Slot, fx.Node]:
    """Rewrite the checks' flags as counts, protect the ops that follow a check, and return the new outputs.

    Each op that a failed check would have kept from running adds one more flag to the outputs.
    """
    phase = forward.follower.forward
    count_for([outputs[Slot("output", index=index)] for index in phase.checks], forward.fake_mode)
    outputs = dict(zip(outputs, output_node.args[0], strict=True))
    indices = {outputs[Slot("output", index=index)]: index for index in phase.checks}
    early = _ancestors([node for slot, node in outputs.items() if not slot.role.endswith("_gradient")])
    checks = protect({flag: phase.checks[index] for flag, index in indices.items()}, early, forward.fake_mode)
    for flag in (flag for flag in checks if flag not in indices):
        indices[flag] = index = len(forward.output_leaves) + len(phase.indices)
        phase.indices.append(index)
        phase.whole.add(index)
        outputs[Slot("output", index=index)] = flag
    phase.checks = {indices[flag]: failure for flag, failure in checks.items()}
    return dict(sorted(outputs.items(), key=lambda item: item[0].role != "output"))


def _remove_no_ops(graph: fx.Graph, output_node: fx.Node) -> None:
    """Drop what only mattered to autograd or to mutation, and fold numbers that are not really symbolic."""
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC) and (number := known_value(value)) is not None:
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: number if n is node else n)  # noqa: B023
        elif node.target in _IDENTITIES or (node.target in _COPIES and _is_needless_copy(node, output_node)):
            source = node.args[0]
            source.meta.setdefault(RETURNED_BY, []).extend(node.meta.pop(RETURNED_BY, ()))
            source.meta.setdefault("val", value)
            node.replace_all_uses_with(source)
        elif node.target is aten.lift_fresh_copy.default:
            node.target = aten.clone.default


def _is_needless_copy(node: Any, output_node: fx.Node) -> bool:
    copy, source = node.meta["val"], node.args[0].meta.get("val")
    if output_node in node.users:  # the caller may write to it
        return False
    return source is None or layout_of(copy) == layout_of(source)


def _refuse_mutations(graph: fx.Graph, outputs: dict[Slot, fx.Node]) -> None:
    for slot, node in outputs.items():
        if slot.role == "parameter_update":
            raise UnsupportedError(
                f"forward mutates the parameter {slot.name}{_at(node)}",
                "Change parameters outside forward, or make this one a buffer.",
            )
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            raise UnsupportedError(
                f"forward mutates, with {node.target}{_at(node)}, a tensor that is neither a buffer nor an input",
                "Make that tensor a buffer with register_buffer.",
            )


def _refuse_repeated_updates(inputs: dict[Slot, fx.Node], outputs: dict[Slot, fx.Node], repeated: set[Slot]) -> None:
    """Raise if a checkpointed region advances a buffer or an input whose slot is not in `repeated`.

    Eager mode runs the region again in backward, which advances a counter or an average once more.
    """
    for slot, old in inputs.items():
        new = outputs.get(Slot(f"{slot.role}_update", slot.name, slot.index))
        while new is not None and str(new.target).endswith("_scatter.default"):  # a write to a view
            new = new.args[1]  # type: ignore[assignment]
        if new is not None and slot not in repeated and new.meta.get("checkpointed"):
            sources = new.all_input_nodes[new.target in _OVERWRITES :]
            if old in _ancestors(sources):
                raise UnsupportedError(
                    f"forward advances {slot.name or 'an input'}{_at(new)} in a checkpointed region, and eager mode "
                    "would do so again in backward",
                    recomputation.ADVICE,
                    final=True,
                )


def _at(node: fx.Node) -> str:
    return f" at {node.meta['source']}" if node.meta.get("source") else ""


def _ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    return set(reachable(nodes, operator.attrgetter("all_input_nodes")))


def _lift_constants(module: torch.nn.Module, calls: list[fx.Node], forward: Forward) -> dict[str, tuple[fx.Node, Any]]:
    """Return the node and the value of each tensor that is embedded in the graph, by name.

    Later nodes for the same tensor are removed from `calls`.
    """
    constants: dict[str, tuple[fx.Node, Any]] = {}
    first: dict[int, fx.Node] = {}
    for node in [node for node in calls if node.op == "get_attr"]:
        traced = operator.attrgetter(str(node.target))(module)
        if not isinstance(traced, torch.Tensor):
            _refuse_closures(traced, node)
            continue
        if first.setdefault(id(traced), node) is not node:
            node.replace_all_uses_with(first[id(traced)])
            calls.remove(node)
            continue
        name, value = forward.constants.original(traced)
        if slot := forward.slot_of(value):
            raise UnsupportedError(
                f"backward reads {slot.name} through a reference kept from before the capture",
                "Pass it to the Function and save it with ctx.save_for_backward.",
            )
        with forward.fake_mode:
            node.meta["val"] = torch.empty_strided(
                traced.shape, traced.stride(), dtype=traced.dtype, device=traced.device
            )
        constants[name or f"_constant{len(constants)}"] = (node, value)
    return constants


def _refuse_closures(subgraph: Any, node: fx.Node) -> None:
    """Raise if a traced tensor is embedded in a subgraph, where it would have neither its value nor its gradient."""
    for module in subgraph.modules() if isinstance(subgraph, fx.GraphModule) else ():
        embedded = [*vars(module).values(), *module.buffers(), *module.parameters()]
        if any(isinstance(value, torch.Tensor) and type(value) is not torch.Tensor for value in embedded):
            raise UnsupportedError(
                f"a function given to a higher-order op{_at(node)} closes over a tensor",
                "Pass that tensor to the op as an operand.",
            )


def _in_order(calls: list[fx.Node], early: set[fx.Node]) -> list[fx.Node]:
    """Return the forward nodes and then the backward nodes, each in traced order, with all `Origin` fields set."""
    place = Origin()._asdict()
    for node in calls:
        place = {field: node.meta.get(field, place[field]) for field in Origin._fields}
        node.meta.update(place)
        if node in early:
            node.meta["backward"] = False
        elif any(source.meta.get("backward") and source.op != "placeholder" for source in node.all_input_nodes):
            node.meta["backward"] = True
    return sorted(calls, key=lambda node: node.meta["backward"])


def _rebuild(
    inputs: dict[Slot, fx.Node], calls: list[fx.Node], outputs: list[fx.Node]
) -> tuple[fx.Graph, dict[str, list[fx.Node]]]:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for slot, node in inputs.items():
        copies[node] = graph.placeholder(f"{slot.role}_{slot.index if slot.name is None else slot.name}")
        copies[node].target = copies[node].name  # a valid, unique identifier
    for node in calls:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, ORIGINALS.get(node.target, node.target), args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))

    returned = []
    for node, copy in copies.items():
        kept = ("val",) if copy.op == "placeholder" else _KEPT_META
        copy.meta = {key: node.meta[key] for key in kept if key in node.meta}
        returned += [(order, path, copy) for order, path in node.meta.get(RETURNED_BY, ())]
    module_outputs: dict[str, list[fx.Node]] = collections.defaultdict(list)
    for _, path, copy in sorted(returned, key=lambda entry: entry[0]):
        if copy not in module_outputs[path]:
            module_outputs[path].append(copy)
    return graph, dict(module_outputs)
