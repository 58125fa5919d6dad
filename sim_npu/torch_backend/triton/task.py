"""A launch of a Triton kernel, as a task on a stream."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.jit import TensorWrapper

from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import REACH, Demand, Operand, Task
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.triton.compiler.machine import Program
from sim_npu.torch_backend.triton.compiler.shared import TAG
from sim_npu.torch_backend.triton.regions import Region
from sim_npu.torch_backend.triton.run import Run
from sim_npu.verdict.callers import caller


class KernelTask(Task):
    """It holds addresses and scalars as they were at the launch, as the device's task does."""

    def __init__(
        self,
        name: str,
        program: Program,
        grid: Sequence[int],
        arguments: Sequence[tuple[str, Any]],
        *,
        debug: bool,
    ) -> None:
        self.title, self.place = name, caller()
        self._program, self._debug, self._moved = program, debug, 0
        self._regions = [Region("", 0, 0, None, tiled=False)]
        numbers: dict[object, int] = {}
        words = [struct.pack("3q", *grid)]
        for type, (label, value) in zip(program.interface.parameters, arguments, strict=True):
            if isinstance(value, torch.Tensor | TensorWrapper):
                value = value.data_ptr() | self._number(label, value, numbers) << TAG
            elif hasattr(value, "data_ptr"):  # Triton takes any such object for a pointer.
                value = value.data_ptr()
            word = ("d", value) if type.is_float else ("Q", int(value) % 2**64)
            words.append(struct.pack(*word))
        self._words = b"".join(words)
        self.operands = [Operand(x.buffer, REACH) for x in self._regions if x.buffer]

    def _number(self, label: str, value: Any, numbers: dict[object, int]) -> int:
        """Of an argument's region. Those of one storage share it, so that their races are seen."""
        tensor = value.base if isinstance(value, TensorWrapper) else value
        if not (tensor.is_cpu or memory.on_npu(tensor)):
            raise memory.mixed_devices(f"Triton kernel {self.title}", f" ({label})", tensor.device)
        region = Region.of(label, tensor)
        number = numbers.setdefault(region.buffer or region.start or label, len(self._regions))
        if number == len(self._regions):
            self._regions.append(region)
        else:
            self._regions[number].names.append(label)
        if tensor.is_cpu:
            self._regions[number].users += tensor, private.base_of(tensor)
        return number

    def demand(self) -> Demand:
        return Demand(bytes=self._moved)

    def run(self, clock: Clock) -> list[Operand]:
        run = Run(self.title, self._program, self._regions, self.moment, debug=self._debug)
        operands, self._moved = run.execute(self._words), run.moved
        return operands

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        """The run has done so, since a kernel may load what it has stored."""
