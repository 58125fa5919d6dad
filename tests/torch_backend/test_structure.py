"""The back end's source: its state is the `Backend`'s, and private names stay in `internals/`."""

import ast
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sim_npu as npu

ROOT = Path(npu.torch_backend.__file__).parent
SOURCES = {str(path.relative_to(ROOT)): path.read_text() for path in sorted(ROOT.rglob("*.py"))}

OWN_STATE = {
    "backend.py: active": "It is the owner.",
    "calls/binding.py: _bindings": "PyTorch keeps a call's kernel for the life of the process.",
    "calls/overloads.py: DEFINED": "PyTorch keeps a call's schema for the life of the process.",
    "internals/profiling.py: _switches": "They reach the kernels, which PyTorch keeps for good.",
    "internals/vtables.py: _in_use": "C++ points at these for the life of the process.",
    "processes/children.py: forwarding": "It follows the process from one device to the next.",
}
CONTAINERS = ("dict", "list", "set", "Counter", "deque", "count", "local", "Namespace", "Weak")
CHANGES = {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove"}
CHANGES |= {"setdefault", "update"}


def assigned(body):
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    yield target.id, node.value


def mutable_state(source):
    """Names that are rebound, that hold an empty container or an object, or that are changed."""
    tree = ast.parse(source)
    values = dict(assigned(tree.body))
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    stateful = {
        each.name
        for each in classes
        for node in ast.walk(each)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    local = {each.name for each in classes if "threading.local" in map(ast.unparse, each.bases)}
    shared = [(f"{x.name}.{name}", value) for x in classes for name, value in assigned(x.body)]
    for name, value in [*values.items(), *shared]:
        if ast.unparse(value) in ("[]", "{}"):
            yield name
        elif isinstance(value, ast.Call) and not (name.isupper() and value.args):
            maker = ast.unparse(value.func).rpartition(".")[2]
            if maker in stateful | local or any(kind in maker for kind in CONTAINERS):
                yield name
    for function in ast.walk(tree):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.Global):
                yield from node.names
            elif isinstance(node, ast.Subscript | ast.Attribute):
                changes = not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in CHANGES
                value = values.get(name := getattr(node.value, "id", ""))
                if changes and isinstance(value, ast.Dict | ast.List | ast.Set):
                    yield name


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


OBJECTS = torch.Tensor, torch.UntypedStorage, torch.Generator, dist.ProcessGroup, dist.Work
MEMBERS = {name for each in (*OBJECTS, torch.ops.aten.add.Tensor) for name in dir(each)}


def private_names(source):
    """Private parts of dotted names that start at torch, and private members of its objects."""
    nodes, roots = list(ast.walk(ast.parse(source))), {"torch"}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if parts[0] == "torch":
                roots.add(alias.asname or alias.name)
                yield from filter(is_private, parts)
    own = {x.attr for x in nodes if type(x) is ast.Attribute and ast.unparse(x.value) == "self"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node).partition(".")[0] in roots or node.attr in MEMBERS - own:
                yield node.attr
        elif isinstance(node, ast.Constant) and str(node.value).startswith("torch."):
            yield from (x for x in node.value.split(".") if is_private(x) and x != "_C_ascend")


def test_all_state_is_the_backends():
    found = {f"{file}: {name}" for file, text in SOURCES.items() for name in mutable_state(text)}
    assert found == set(OWN_STATE), "Keep state in a subclass of backend.State."


def test_only_internals_has_private_names_of_pytorch():
    outside = {file: text for file, text in SOURCES.items() if not file.startswith("internals/")}
    found = {f"{file}: {name}" for file, text in outside.items() for name in private_names(text)}
    assert not found, "Look these up in internals/private.py."


@pytest.mark.parametrize(
    ("scan", "source", "names"),
    [
        (mutable_state, "seen = 0\ndef f():\n global seen", {"seen"}),
        (mutable_state, "a: dict = {}\nb = weakref.WeakSet()\nC = {1: 2}", {"a", "b"}),
        (mutable_state, "A, B = 1, 2\nC = {1: 2}\ndef f():\n C[A] = B", {"C"}),
        (mutable_state, "class A:\n seen = []\n def f(self): self.x = 1\na = A()", {"A.seen", "a"}),
        (private_names, "from torch.utils import _pytree\ntorch._C.x", {"_pytree", "_C"}),
        (private_names, "import torch.distributed as d\nd.c._x; t._base; a._own", {"_x", "_base"}),
        (private_names, "'torch._tensor_str'; torch.__version__", {"_tensor_str"}),
    ],
)
def test_the_scans_find_what_they_look_for(scan, source, names):
    assert set(scan(source)) == names
