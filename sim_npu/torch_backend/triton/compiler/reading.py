"""Reads MLIR's generic form, in which every operation has the same syntax.

Triton's bindings show too little of an operation to walk a module, and its own inliner refuses
sizes that are no power of two.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from sim_npu.torch_backend.triton.compiler import flow
from sim_npu.torch_backend.triton.compiler.ir import INLINED, Block, Op, Type, Value, unquoted

_OP = re.compile(r'(?:(%\S+?)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?((?:!tt\.ptr<)*)(!?[\w.]+)(?:<[^>]*>)?(?:, \d+>)?")
_ARGUMENT = re.compile(r"(%[^\s:]+): (.+?) loc\(")
_NAME = re.compile(r"[^\s,]+")
_ENTRY = "^bb0"


@dataclass
class _Text:
    """An operation whose values and blocks are still names."""

    name: str
    results: list[str]
    operands: list[str]
    targets: list[str]
    attributes: str
    regions: list["_Blocks"] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    location: str = ""

    def finish(self, line: str) -> None:
        """Its last line ends with the results' types and its location."""
        types, _, location = line.rpartition(") -> ")[2].partition(" loc(")
        self.types, self.location = _types(types), location[:-1]


_Blocks = dict[str, tuple[list[tuple[str, Type]], list[_Text]]]
"""By label: its named arguments, and its operations."""


def _types(text: str) -> list[Type]:
    return [
        Type(tuple(map(int, sizes.split("x")[:-1])), "*" * pointers.count("<") + element)
        for sizes, pointers, element in _TYPE.findall(text)
    ]


def _functions(text: str) -> list[_Text]:
    nest = [_Text("", [], [], [], "", [{}])]
    for line in map(str.strip, text.split("\n")):
        region = nest[-1].regions[-1]
        if line.startswith("^"):
            arguments = [(name, _types(kind)[0]) for name, kind in _ARGUMENT.findall(line)]
            region[re.split(r"[(:]", line)[0]] = arguments, []
        elif line == "}, {":
            nest[-1].regions.append({})
        elif line.startswith("})"):
            nest.pop().finish(line)
        elif found := _OP.match(line):
            result, count, name, operands, targets, rest = found.groups("")
            results = [f"{result}#{n}" for n in range(int(count))] if count else result.split()
            op = _Text(name, results, _NAME.findall(operands), _NAME.findall(targets), rest)
            region.setdefault(next(reversed(region), _ENTRY), ([], []))[1].append(op)
            if line.endswith("({"):
                op.regions.append({})
                nest.append(op)
            else:
                op.finish(line)
    (module,) = nest[0].regions[0][_ENTRY][1]
    return module.regions[0][_ENTRY][1]


class _Inliner:
    def __init__(self, text: str, is_library: Callable[[str], bool]) -> None:
        self.functions = {
            Op("", [], [], "", each.attributes).attribute("sym_name"): each
            for each in _functions(text)
        }
        self._locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.MULTILINE))
        self._is_library = is_library

    def _place(self, location: str, caller: str) -> str:
        """What a library's function does is put down to the line that called it."""
        if named := re.search(r"(#loc\d*)\)?$", location):
            return self._place(self._locations[named[1]], caller)
        if found := re.match(r'("[^"]*"):(\d+)', location):
            file = unquoted(found[1])
            return caller if caller and self._is_library(file) else f"{file}:{found[2]}"
        return caller

    def op(self, text: _Text, scope: dict[str, Value], caller: str) -> Op:
        operands, results = [scope[name] for name in text.operands], [*map(Value, text.types)]
        op = Op(text.name, operands, results, self._place(text.location, caller), text.attributes)
        op.regions = [self._region(each, scope, op.place) for each in text.regions]
        scope.update(zip(text.results, results, strict=True))
        return op

    def _region(
        self,
        texts: _Blocks,
        scope: dict[str, Value],
        caller: str,
        given: list[Value] | None = None,
    ) -> list[Block]:
        """The values that are `given` take the place of the first block's arguments."""
        order = _reached(texts, _ENTRY, set())[::-1] if texts else []
        blocks = {name: Block([Value(kind) for _, kind in texts[name][0]]) for name in order}
        for name, block in blocks.items():
            arguments, ops = texts[name]
            values = block.arguments
            if name == _ENTRY and given is not None:
                values, block.arguments = given, []
            scope.update(zip((each for each, _ in arguments), values, strict=True))
            for text in ops:
                op = self.op(text, scope, caller)
                op.targets = [blocks[each] for each in text.targets]
                block.ops += self._inlined(op, text, scope) if op.name == "tt.call" else [op]
        return list(blocks.values())

    def _inlined(self, call: Op, text: _Text, scope: dict[str, Value]) -> list[Op]:
        body = self.functions[call.attribute("callee")].regions[0]
        region = self._region(body, {}, call.place, call.operands)
        if len(region) > 1:
            return [Op(INLINED, [], call.results, call.place, regions=[region])]
        *ops, last = region[0].ops
        scope.update(zip(text.results, last.operands, strict=True))
        return ops


def _reached(texts: _Blocks, name: str, seen: set[str]) -> list[str]:
    """The blocks that this one leads to, each before any that leads to it."""
    seen.add(name)
    found = []
    for target in reversed(texts[name][1][-1].targets):
        if target not in seen:
            found += _reached(texts, target, seen)
    return [*found, name]


def read(text: str, is_library: Callable[[str], bool]) -> Op:
    """The module's first function, less what the device's compiler would drop as unused."""
    inliner = _Inliner(text, is_library)
    kernel = inliner.op(next(iter(inliner.functions.values())), {}, "")
    flow.drop_unused(kernel)
    return kernel
