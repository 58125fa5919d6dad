"""Which values the device's compiler knows before the kernel runs."""

from collections.abc import Iterable, Iterator

from sim_npu.torch_backend.triton.compiler.flow import deciders
from sim_npu.torch_backend.triton.compiler.ir import Op, Value

WIDENING = ("arith.extf", "arith.extsi", "arith.extui")
_FOLDED = ("arith.", "ub.poison", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.fp_to_fp")


def constants(ops: Iterable[Op]) -> set[Value]:
    """Those that are computed from literals alone, and so are the same in every lane."""
    found: set[Value] = set()
    for op in ops:
        if op.name.startswith(_FOLDED) and found.issuperset(op.operands):
            found.update(op.results)
    return found


def runs_once(ops: Iterable[Op]) -> Iterator[Op]:
    """The loops that have no second round, which the compiler replaces by their bodies."""
    literals: dict[Value, int] = {}
    for op in ops:
        if op.name == "arith.constant" and op.attribute("value").lstrip("-").isdigit():
            literals[op.results[0]] = int(op.attribute("value"))
        elif op.name in ("arith.bitcast", *WIDENING) and op.operands[0] in literals:
            literals[op.results[0]] = literals[op.operands[0]]
        elif op.name == "scf.for" and all(each in literals for each in deciders(op)):
            start, stop, step = (literals[each] for each in deciders(op))
            if start + step >= stop:
                yield op
