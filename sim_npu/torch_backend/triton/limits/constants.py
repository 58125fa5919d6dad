"""Which values the device's compiler knows before the kernel runs."""

from collections.abc import Iterable

from sim_npu.torch_backend.triton.compiler.ir import Op, Value

_FOLDED = ("arith.", "ub.poison", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.fp_to_fp")


def constants(ops: Iterable[Op]) -> set[Value]:
    """Those that are computed from literals alone, and so are the same in every lane."""
    found: set[Value] = set()
    for op in ops:
        if op.name.startswith(_FOLDED) and found.issuperset(op.operands):
            found.update(op.results)
    return found
