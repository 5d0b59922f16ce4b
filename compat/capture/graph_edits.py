"""Add ATen calls to a traced graph."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher

from compat.capture.tracer.annotate import Origin


def value_of(node: Any) -> Any:
    """Return a node's fake value, and any other argument as it is."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


class Inserter:
    """Adds calls just before one node, with that node's place in the model."""

    def __init__(self, before: fx.Node, fake_mode: Any) -> None:
        self._before, self._fake_mode = before, fake_mode

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        graph = self._before.graph
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        node.meta = {field: self._before.meta[field] for field in Origin._fields if field in self._before.meta}
        with self._fake_mode, enable_python_dispatcher():
            node.meta["val"] = op(*fx.map_arg(args, value_of), **kwargs)
        return node
