"""Operators that only move bits, which NumPy does without compiling anything."""

from collections.abc import Collection, Sequence

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Declared
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Taint, Writes
from sim_npu.ops.define.rows import written
from sim_npu.tensor.buffer import aligned_copy


class Move(Declared):
    """Poison takes the same road as the data."""

    def move(self, *inputs: np.ndarray) -> Sequence[np.ndarray]:
        """The outputs, from the inputs that are given. Any padding is zeros."""
        raise NotImplementedError

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        slots = [slot for slot in self.inputs if slot in call]
        inputs = list(map(call.array, slots))
        outputs = dict(zip(self.outputs, map(aligned_copy, self.move(*inputs)), strict=True))
        taints = [taint(call, slot, rows=call[slot].numel) for slot in slots]
        if not (found := next(filter(None, taints), None)):
            return outputs
        marks = (
            part.rows.reshape(x.shape).astype(x.dtype) if part else np.zeros_like(x)
            for part, x in zip(taints, inputs, strict=True)
        )
        return {
            name: written(data, Taint(_by_row(moved != 0), found.origin) if moved.any() else None)
            for (name, data), moved in zip(outputs.items(), self.move(*marks), strict=True)
        }


def _by_row(poisoned: np.ndarray) -> np.ndarray:
    """One mark for each row where that loses nothing, and otherwise one for each element."""
    return (poisoned[..., :1] if (poisoned == poisoned[..., :1]).all() else poisoned).ravel()


def axes_before(x: tuple[int, ...], axis: int) -> Sizes:
    """The axes before `axis`; all of them if there is no such axis."""
    return {"before": x[:axis] if axis >= -len(x) else x}
