"""Only compat may know torch's private names or its version."""

import ast
import re

import pytest
from torch import nn

from tests.paths import ROOT

CHECKED_FOLDERS = ("autoparallel", "examples", "benchmarks")
PRIVATE = re.compile(r"_(?!_\w+__$)\w*")
VERSION = re.compile(r"torch\.(__version__|version|torch_version)\b|importlib\.metadata\.\w+\.torch$")
# A public namespace may hold operators such as aten._softmax, and they may have overloads such as _low_memory.
OPERATOR = re.compile(r"torch\.ops\.[a-z]")
# Private members of torch's objects. No import leads to them, so they go by name.
MEMBERS = {name for name in dir(nn.Module()) if PRIVATE.fullmatch(name)}
MEMBERS |= {"_orig_mod", "_reset_parameters", "_local_tensor", "_spec", "_schema"}
IMPORTERS = ("importlib.import_module", "__import__")


def imported_names(node):
    """Yields (local name, what it stands for, what is imported) for an import statement."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            top = alias.name.partition(".")[0]
            yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif node.level == 0:
            full = f"{node.module}.{alias.name}"
            yield alias.asname or alias.name, full, full


def dotted_name(node, aliases):
    """What an expression names, through aliases, getattr and import_module; "" if it cannot be told."""
    match node:
        case ast.Name(name):
            return aliases.get(name, name)
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
        ):
            return f"{dotted_name(owner, aliases)}.{name}"
        case ast.Call(function, [ast.Constant(str(name)), *_]):
            called = dotted_name(function, aliases)
            if called in IMPORTERS:
                return name
            if called.startswith("importlib.metadata."):
                return f"{called}.{name}"
    return ""


def is_forbidden(name):
    top, *rest = name.split(".")
    private = top == "torch" and not OPERATOR.match(name) and any(map(PRIVATE.fullmatch, rest))
    return private or bool(VERSION.match(name)) or not MEMBERS.isdisjoint(rest)


def forbidden_uses(source):
    """Maps each offending line number to the name that it reaches."""
    nodes = list(ast.walk(ast.parse(source)))
    aliases, uses = {}, []
    for node in nodes:
        match node:
            case ast.Import() | ast.ImportFrom():
                for local, meaning, imported in imported_names(node):
                    aliases[local] = meaning
                    uses.append((node.lineno, imported))
            case ast.Assign([ast.Name(local)], value) if dotted_name(value, aliases).startswith("torch"):
                aliases[local] = dotted_name(value, aliases)
            case ast.FunctionDef(name) | ast.Constant(str(name)) if name in MEMBERS:
                uses.append((node.lineno, f".{name}"))
    uses += [(node.lineno, dotted_name(node, aliases)) for node in nodes if isinstance(node, ast.expr)]
    return {line: name for line, name in uses if is_forbidden(name)}


def test_only_compat_knows_private_names_and_versions():
    paths = [path for folder in CHECKED_FOLDERS for path in sorted((ROOT / folder).rglob("*.py"))]
    assert paths
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path in paths
        for line, name in forbidden_uses(path.read_text(encoding="utf-8")).items()
    ]
    assert not found, "Move these into compat:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import torch.distributed._functional_collectives as collectives",
        "from torch import _C",
        "from torch._subclasses import FakeTensorMode",
        "from torch.distributed.tensor.placement_types import Shard, _StridedShard as Strided",
        "def late():\n    from torch.utils import _pytree",
        "import torch\ntorch._C.DispatchKey",
        "import torch.fx\ntorch.utils._pytree.tree_map(f, x)",
        "import torch as t\nt._assert(x)",
        "import torch.distributed as dist\ndist.distributed_c10d._get_default_group()",
        "from torch import nn\nnn.Module._apply",
        "model.get_submodule(path)._parameters",
        "getattr(module, '_orig_mod', module)",
        "vars(model)['_buffers']",
        "class Ours(Module):\n    def _apply(self, fn): ...",
        "import torch\nutils = torch.utils\nutils._pytree",
        "import torch\ndef f(op: torch._ops.OpOverload): ...",
        "import torch\ntorch.ops._c10d_functional.all_reduce",
        "from torch import ops\nops._c10d_functional",
        "import torch\ngetattr(torch.fx, '_symbolic_trace', None)",
        "import torch\nhasattr(torch, '_dynamo')",
        "import importlib\nimportlib.import_module('torch._dynamo')",
        "__import__('torch')._C",
        "import torch\ntorch.__version__ >= '2.8'",
        "import torch\ntorch.version.git_version",
        "from torch import __version__",
        "from torch.torch_version import TorchVersion",
        "from importlib.metadata import version\nversion('torch')",
    ],
)
def test_lint_catches(source):
    assert list(forbidden_uses(source)) == [len(source.splitlines())]


@pytest.mark.parametrize(
    "source",
    [
        "from torch.distributed.tensor import DTensor, Shard",
        "import torch\ntorch.ops.aten._softmax.default",
        "import torch\naten = torch.ops.aten\naten._softmax, getattr(aten, '_to_copy')",
        "import torch\ntorch.Tensor.__name__",
        "import torch\nself._cache = torch.empty(0)",
        "from torchvision import _meta",
        "from .torch import _own",
        "from importlib.metadata import version\nversion('pulp')",
    ],
)
def test_lint_allows(source):
    assert not forbidden_uses(source)


def test_only_the_integrations_import_from_inside_other_libraries():
    """The command line builds models by the names at the top of transformers, which are public."""
    inside = re.compile(r"(transformers|accelerate|peft|trl|sentence_transformers|\w*lightning\w*)\.")
    found = {
        path.relative_to(ROOT).parts[1]
        for package in ("autoparallel", "compat")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        if any(inside.match(imported) for *_, imported in imported_names(node))
    }
    assert found == {"integrations"}
