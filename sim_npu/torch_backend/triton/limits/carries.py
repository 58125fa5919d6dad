"""The variables that a loop changes, but that the device's compiler takes to be constant."""

from sim_npu.errors import Finding
from sim_npu.torch_backend.triton.checks import LOST_CARRY
from sim_npu.torch_backend.triton.compiler.ir import Op
from sim_npu.torch_backend.triton.limits.constants import runs_once
from sim_npu.torch_backend.triton.limits.uses import needed


def check(kernel: Op, name: str) -> list[Finding]:
    """The dialect has marked their first values. Those that nothing needs do no harm."""
    ops = list(kernel.walk())
    harmful = needed(ops).difference(*(loop.operands for loop in runs_once(ops)))
    external = (op for op in ops if op.name == "tt.extern_elementwise" and op.results[0] in harmful)
    problems = (
        f"Triton kernel {name} loses what the loop at {op.place} assigns to `{variable}`"
        for op in external
        for kind, _, variable in [op.attribute("symbol").partition(" ")]
        if kind == "lost"
    )
    return [LOST_CARRY.finding(each) for each in dict.fromkeys(problems)]
