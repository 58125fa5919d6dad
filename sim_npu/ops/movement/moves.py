"""Operators that only move bits, which on the host NumPy does without compiling anything."""

import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Declared
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Taint, Writes
from sim_npu.ops.define.rows import written
from sim_npu.tensor.buffer import Data, aligned_copy


class Move(Declared):
    """Poison takes the same road as the data."""

    def move(self, *inputs: Data) -> Sequence[Data]:
        """The outputs, from the inputs that are given. Any padding is zeros.

        On a card it is jitted, and gets each input as unsigned bits.
        """
        raise NotImplementedError

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        slots = [slot for slot in self.inputs if slot in call]
        if call.on_card and call[slots[0]].dtype.numpy.itemsize <= 4:
            results = _moved(self, inputs := [call.bits(slot).array for slot in slots])
        else:
            results = map(aligned_copy, self.move(*(inputs := list(map(call.array, slots)))))
        outputs = dict(zip(self.outputs, results, strict=True))
        taints = [taint(call, slot, rows=call[slot].numel) for slot in slots]
        if not (found := next(filter(None, taints), None)):
            return outputs
        marks = (
            part.rows.reshape(x.shape).astype(x.dtype) if part else np.zeros(x.shape, x.dtype)
            for part, x in zip(taints, inputs, strict=True)
        )
        return {
            name: written(data, Taint(_by_row(moved != 0), found.origin) if moved.any() else None)
            for (name, data), moved in zip(outputs.items(), self.move(*marks), strict=True)
        }


@functools.partial(jax.jit, static_argnums=0)
def _moved(operator: Move, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Copies, even where nothing moves, since another output may be written over an input."""
    return [result.copy() for result in operator.move(*inputs)]


def _by_row(poisoned: np.ndarray) -> np.ndarray:
    """One mark for each row where that loses nothing, and otherwise one for each element."""
    return (poisoned[..., :1] if (poisoned == poisoned[..., :1]).all() else poisoned).ravel()


def axes_before(x: tuple[int, ...], axis: int) -> Sizes:
    """The axes before `axis`; all of them if there is no such axis."""
    return {"before": x[:axis] if axis >= -len(x) else x}
