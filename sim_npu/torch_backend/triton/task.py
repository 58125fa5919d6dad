"""A launch of a Triton kernel, as a task on a stream."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._utils import canonicalize_dtype
from triton.runtime.jit import JITFunction, TensorWrapper

from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import REACH, READ, WRITE, Demand, Operand, Task
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.triton.accesses import Accesses
from sim_npu.torch_backend.triton.arithmetic import tensor
from sim_npu.torch_backend.triton.builder import BUILDER, ORIGIN
from sim_npu.torch_backend.triton.regions import Region
from sim_npu.torch_backend.triton.source import interpreted
from sim_npu.verdict.callers import caller


class KernelTask(Task):
    """It holds addresses and scalars as they were at the launch, as the device's task does."""

    def __init__(self, kernel: JITFunction, grid: Sequence[int], arguments: dict[str, Any]) -> None:
        self.title, self.place, self._nbytes = kernel.__name__, caller(), 0
        if not 1 <= len(grid) <= 3:
            raise ValueError(f"Triton kernel {self.title}: a grid has 1 to 3 sizes, got {grid}.")
        self._grid = (*map(operator.index, grid), 1, 1)[:3]
        self._body = interpreted(kernel.fn)
        self._regions: dict[int, Region] = {}
        self._arguments = {
            p.name: arguments[p.name]
            if p.is_constexpr
            else self._convert(p.name, arguments[p.name], p.annotation_type)
            for p in kernel.params
        }
        self.operands = [Operand(x.buffer, REACH) for x in self._regions.values() if x.buffer]

    def demand(self) -> Demand:
        return Demand(bytes=self._nbytes)

    def _convert(self, name: str, value: Any, annotation: str = "") -> Any:
        if isinstance(value, torch.Tensor | TensorWrapper):
            return self._pointer(name, value)
        if isinstance(value, tuple):
            items = [self._convert(name, each) for each in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int | float):
            return tensor(value, tl.str_to_ty(annotation or _scalar_type(value), None))
        if hasattr(value, "block_shape"):
            raise UnsupportedError(
                f"Triton kernel {self.title}: {name} is a tensor descriptor made on the host. "
                "Pass the tensor, and call tl.make_tensor_descriptor in the kernel."
            )
        return value

    def _pointer(self, name: str, value: Any) -> tl.tensor:
        region = Region.of(name, value.base if isinstance(value, TensorWrapper) else value)
        pointer = tensor(
            value.data_ptr(), tl.str_to_ty(f"*{canonicalize_dtype(value.dtype)}", None)
        )
        pointer.handle.attr[ORIGIN] = self._regions.setdefault(region.start, region)
        return pointer

    def run(self, clock: Clock) -> list[Operand]:
        BUILDER.begin(accesses := Accesses(self.title, list(self._regions.values())))
        for region in self._regions.values():
            if region.buffer is None:
                transfers.before_kernel(region.start)
        BUILDER.set_grid_dim(*self._grid)
        try:
            with np.errstate(all="ignore"):
                for program in itertools.product(*map(range, self._grid)):
                    BUILDER.set_grid_idx(*program)
                    accesses.start_program(program)
                    self._body(**self._arguments)
        except Exception as error:
            error.add_note(f"In program {list(program)} of Triton kernel {self.name}.")
            raise
        finally:
            BUILDER.accesses, self._nbytes = None, accesses.nbytes
            for region in accesses.written:
                accesses.settle(region)
            backend.device().sanitizer.report(accesses.findings())
        return [  # Writes come first, or a graph's pool would take them for another's data.
            Operand(region.buffer, role, used.within(region))
            for role, uses in ((WRITE, accesses.written), (READ, accesses.read))
            for region, used in uses.items()
            if region.buffer
        ]

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        """The run has done so, since a kernel may load what it has stored."""


def _scalar_type(value: float) -> str:
    if isinstance(value, bool):
        return "u1"
    if isinstance(value, float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
