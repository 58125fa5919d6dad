"""Lowers a kernel to one function in LLVM's IR, which runs every program of a grid in turn.

Nothing in it depends on the sizes of the tensors or of the grid.
"""

from typing import NamedTuple

from sim_npu.torch_backend.triton.compiler import control, memory, moves, numbers, reductions
from sim_npu.torch_backend.triton.compiler.blocks import Builder, Lanes, Rule, held, unsupported
from sim_npu.torch_backend.triton.compiler.code import Array, Code, Term
from sim_npu.torch_backend.triton.compiler.ir import Op, Type
from sim_npu.torch_backend.triton.compiler.shared import Event, Site

_AXES = "xyz"


class Interface(NamedTuple):
    """What it takes to call `kernel(words, state, values, taints)` and to understand its events.

    The words are the grid's three sizes, then the arguments, among which a float is a double.
    """

    parameters: list[Type]
    sites: list[Site]
    values: int
    """Bytes of scratch memory."""
    taints: int
    """Bytes of scratch memory that must start as zeros."""


def _own(b: Builder, op: Op, *inputs: Lanes) -> Lanes:
    """The dialect's operations travel as calls of a library, with their settings in the name."""
    match op.attribute("symbol").split():
        case ["libm", name]:
            return numbers.library(b, op, name, *inputs)
        case ["extract", *steps]:
            return moves.extract(b, op, [*map(int, steps)], *inputs)
        case ["insert", *steps]:
            return moves.insert(b, op, [*map(int, steps)], *inputs)
        case ["lost", _]:
            return inputs[0]
        case ["sort", axis, descending, signed]:
            return reductions.sort(b, op, int(axis), descending == "1", signed == "1", *inputs)
    raise unsupported(op, f"the external function {op.attribute('symbol')}")


def _program_id(b: Builder, op: Op) -> Lanes:
    number = getattr(b.state, _AXES[int(op.attribute("axis"))])
    return Lanes.of(op.results[0].type, number.cast("trunc", "i32"))


def _print(b: Builder, op: Op, *inputs: Lanes) -> None:
    prefix, hexadecimal = op.attribute("prefix"), op.attribute("hex") == "true"
    if not inputs:
        b.call("void", "tell", Event.PRINT, b.site(op, "prints", Type((0,), "i8"), prefix), 0, 0)
    for number, (x, signed) in enumerate(zip(inputs, op.numbers("isSigned"), strict=True)):
        label = f"{prefix}(operand {number}) " if len(inputs) > 1 else prefix
        style = "hex" if hexadecimal else "signed" if signed else "unsigned"
        address = b.fill(b.passing("data", x.type), x).array.start.cast("ptrtoint", "i64")
        b.call("void", "tell", Event.PRINT, b.site(op, "prints", x.type, label, style), address, 0)


def _assert(b: Builder, op: Op, condition: Lanes) -> None:
    site = b.site(op, "asserts", condition.type, op.attribute("message"))
    with b.each(condition.type.shape, plain=True) as index:
        b.report(b.get(condition, index).eq(0), Event.ASSERTION, site)


def _nothing(b: Builder, op: Op, *inputs: Lanes) -> None:
    """A program is one thread here, so it needs no barrier; and a promise changes no result."""


_RULES: dict[str, Rule] = {
    **control.RULES,
    **memory.RULES,
    **moves.RULES,
    **numbers.RULES,
    **reductions.RULES,
    **dict.fromkeys(
        ("gpu.barrier", "ttg.barrier", "ttg.local_barrier", "llvm.intr.assume"), _nothing
    ),
    "tt.extern_elementwise": _own,
    "tt.get_program_id": _program_id,
    "tt.print": _print,
    "tt.assert": _assert,
}


def _argument(word: Term, type: Type) -> Lanes:
    if type.is_float:
        return Lanes.of(type, numbers.rounded(word.cast("bitcast", "double"), type.element))
    return Lanes.of(type, word.cast("trunc", held(type)))


def lower(kernel: Op) -> tuple[str, Interface]:
    code, parameters = Code(), [each.type for each in kernel.blocks[0].arguments]
    with code.function("void", "kernel", *["ptr"] * 4) as (start, *rest):
        words = Array(start, "i64")
        grid = [words[axis] for axis in range(3)]

        def programs(b: Builder, op: Op) -> Lanes:
            size = grid[int(op.attribute("axis"))]
            return Lanes.of(op.results[0].type, size.cast("trunc", "i32"))

        b = Builder(kernel, _RULES | {"tt.get_num_programs": programs}, rest)
        for type in parameters:
            b.require(kernel, type)
        arguments = [_argument(words[3 + n], type) for n, type in enumerate(parameters)]
        state = b.state
        with code.loop(0, grid[0]) as x, code.loop(0, grid[1]) as y, code.loop(0, grid[2]) as z:
            with code.when(~b.call("i1", "going")):
                code.leave()
            state.x, state.y, state.z, state.ordered = x, y, z, 0
            state.serial += 1
            control.run(b, kernel.regions[0], arguments, [])
        with code.at_entry():
            reported = b.values.take("i8", nbytes := len(b.sites) * len(Event))
            reported.fill(0, nbytes)
            state.reported = reported.start.cast("ptrtoint", "i64")
    return str(code), Interface(parameters, b.sites, b.values.size, b.taints.size)
