"""Which values make a difference to what a kernel does."""

from collections.abc import Sequence

from sim_npu.torch_backend.triton.compiler.flow import ATOMICS, Flow, deciders
from sim_npu.torch_backend.triton.compiler.ir import Op, Value

STORES = ("tt.store", *ATOMICS)


def needed(ops: Sequence[Op]) -> set[Value]:
    """Those that reach a store, a print or a decision."""
    used = [each for op in ops if op.name in (*STORES, "tt.print") for each in op.operands]
    used += [each for op in ops if op.name != "tt.load" for each in deciders(op)]
    return Flow(ops).sources(used)
