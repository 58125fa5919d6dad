"""The blocks that a kernel certainly keeps in the unified buffer, and the least that each takes.

Whatever the device's compiler might save is taken as saved. So addresses, masks and ranges take
nothing, a broadcast takes what its source does, and no row is padded.
"""

import collections
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from sim_npu.torch_backend.triton.compiler.flow import Flow
from sim_npu.torch_backend.triton.compiler.ir import Op, Value
from sim_npu.torch_backend.triton.limits.constants import WIDENING, constants, runs_once
from sim_npu.torch_backend.triton.limits.uses import STORES, needed

_VIEWS = ("tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast")
_NARROWING = ("arith.truncf", "arith.trunci")
_Shape = tuple[int, ...]


class Held(NamedTuple):
    value: Value
    size: int
    """In bytes."""
    buffer: Value
    """Blocks that may share their memory have the same one."""
    place: str


def _is_view(op: Op) -> bool:
    if op.name in _VIEWS:
        return True
    external = op.name == "tt.extern_elementwise"
    return external and op.attribute("symbol").startswith(("extract", "insert", "lost"))


def _distinct(op: Op, result: Value, known: dict[Value, _Shape]) -> _Shape:
    """The result's shape, with 1 for each axis along which it only repeats itself."""
    shape = result.type.shape
    given = [known.get(each, each.type.shape) for each in op.operands]
    if op.name in ("arith.constant", "ub.poison", "tt.splat"):
        return (1,) * len(shape)
    if op.name == "tt.broadcast":
        return given[0]
    if op.name == "tt.expand_dims":
        axis = int(op.attribute("axis"))
        return (*given[0][:axis], 1, *given[0][axis:])
    if op.name == "tt.trans":
        return tuple(given[0][axis] for axis in op.numbers("order"))
    if op.name == "tt.reshape" and given[0] != op.operands[0].type.shape:
        return (1,) * len(shape)
    if given and not op.regions and all(each.type.shape == shape for each in op.operands):
        return tuple(map(max, zip(*given, strict=True)))
    return shape


def _shares(op: Op, folded: set[Value]) -> Value | None:
    """The operand whose memory the result may use, even while that operand is still needed."""
    if _is_view(op):
        return op.operands[0]
    varying = [each for each in op.operands if each not in folded]
    if op.name.startswith("arith.") and len(varying) == 1 < len(op.operands):
        # The constant may be one that changes nothing, as in `x * 1`.
        return varying[0] if varying[0].type == op.results[0].type else None
    return None


def _buffers(ops: Sequence[Op], folded: set[Value]) -> dict[Value, Value]:
    """What is computed twice is kept once, and a view is kept with its source."""
    first: dict[Hashable, Op] = {}
    same: dict[Value, Value] = {}
    buffers: dict[Value, Value] = {}
    for op in ops:
        if op.regions or not op.results:
            continue
        operands = (same.get(each, each) for each in op.operands)
        attributes_and_types = op.attributes.rpartition(" loc(")[0]
        twin = first.setdefault((op.name, attributes_and_types, *operands), op)
        for result, earlier in zip(op.results, twin.results, strict=True):
            same[result] = earlier
            source = _shares(op, folded) or earlier
            buffers[result] = buffers.get(source, source)
    return buffers


def _undone(ops: Sequence[Op]) -> set[Value]:
    """What is widened only to be narrowed again, or for a gather, which may take it narrow."""
    users = collections.defaultdict(set)
    for op in ops:
        for each in op.operands:
            users[each].add(op.name)
    widened = (op.results[0] for op in ops if op.name in WIDENING)
    return {each for each in widened if users[each].issubset((*_NARROWING, "tt.gather"))}


def _data(ops: Sequence[Op]) -> set[Value]:
    """What is loaded or stored, and what lies on the way from the one to the other."""
    loaded = {op.results[0] for op in ops if op.name == "tt.load" and op.results[0].type.shape}
    stored = {op.operands[1] for op in ops if op.name in STORES}
    arithmetic = Flow(op for op in ops if op.name != "tt.load")
    between = arithmetic.reached(loaded) & arithmetic.sources(stored)
    return between | stored | (loaded & needed(ops))


def held(kernel: Op) -> dict[Value, Held]:
    ops = list(kernel.walk())
    data, buffers = _data(ops) - _undone(ops), _buffers(ops, constants(ops))
    data -= {each for loop in runs_once(ops) for each in loop.blocks[0].arguments}
    data -= {each for op in ops if op.name == "tt.dot" for each in (*op.operands, *op.results)}
    shapes: dict[Value, _Shape] = {}
    found = {}
    for op in ops:
        shapes.update({each: _distinct(op, each, shapes) for each in op.results if each.type.shape})
        for value in (*op.results, *(each for block in op.blocks for each in block.arguments)):
            kind = value.type
            if kind.shape and value in data and kind.element != "i1" and not kind.is_pointer:
                size = math.prod(shapes.get(value, kind.shape)) * kind.itemsize
                found[value] = Held(value, size, buffers.get(value, value), op.place)
    return found
