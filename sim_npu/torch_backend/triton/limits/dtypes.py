"""The dtypes that the device lacks, altogether or in one operation."""

from sim_npu.errors import Finding
from sim_npu.torch_backend.triton.checks import INTEGER_GATHER
from sim_npu.torch_backend.triton.compiler.ir import Op
from sim_npu.torch_backend.triton.limits.constants import constants
from sim_npu.torch_backend.triton.refusals import BOOLEAN_CUMSUM, FLOAT8, FLOAT64


def _adds_booleans(scan: Op) -> bool:
    sums = (op.results[0] for op in scan.walk() if op.name == "arith.addi")
    return any(each.type.element == "i1" for each in sums)


def check(kernel: Op, name: str) -> list[Finding]:
    """A pointer to a missing dtype is allowed, and so is a constant that is cast to another."""
    ops = list(kernel.walk())
    folded = constants(ops)
    for op in ops:
        made = [each for each in op.results if each not in folded]
        for value in op.operands[1:2] if op.name == "tt.store" else made:
            if value.type.element == "f64":
                raise FLOAT64.error(f"Triton kernel {name} has a float64 value at {op.place}")
            if value.type.element.startswith("f8"):
                raise FLOAT8.error(f"Triton kernel {name} has a float8 value at {op.place}")
        if op.name == "tt.scan" and _adds_booleans(op):
            problem = f"Triton kernel {name} takes a cumulative sum of booleans at {op.place}"
            raise BOOLEAN_CUMSUM.error(problem)
    return [
        INTEGER_GATHER.finding(f"Triton kernel {name} gathers integers at {op.place}")
        for op in ops
        if op.name == "tt.gather" and not op.results[0].type.is_float
    ]
