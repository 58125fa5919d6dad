"""Rotary embedding, in place, of some of each head's channels."""

import functools
import math
from collections.abc import Collection, Iterator
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import FLOATS, Declared, Require, T, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Ints, Text, param
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Cost, Rows, Taint, Writes
from sim_npu.ops.define.rows import map_rows, row_taint
from sim_npu.ops.define.samples import draw, rotations
from sim_npu.reference import rope as reference

SLICE_RANGE = Check(
    "partial-rotary.slice-range",
    "error",
    "The channels to rotate start before a head or end after it, so other memory is changed.",
    "Negative bounds do not wrap. Count from the head's first channel.",
)
UNKNOWN_MODE = Check(
    "partial-rotary.unknown-mode",
    "warning",
    "The device does not know the rotary mode, and rotates nothing.",
    'Pass rotary_mode="interleave".',
)
_TABLE = "batch 1 1 rotated | batch tokens 1 rotated"
_FIX = "For packed tokens, view x as [tokens, 1, heads, width] and the tables as [tokens, 1, 1, *]."


@register
class InplacePartialRotaryMul(Declared):
    """vLLM-Ascend's RotaryMul of neighbours, in place, on a slice of each head's channels.

    The other channels are neither read nor written.
    """

    rotary_mode: str = param("interleave", Text(), "Must be interleave.")
    partial_slice: tuple[int, ...] = param((0, 64), Ints(), "The first channel, and the end.")
    negate_sin: bool = param(False, Bool(), "Whether to undo the rotation.")

    prefix, checks = "partial-rotary", (SLICE_RANGE, UNKNOWN_MODE)
    modes = {
        "forward": {"partial_slice": (448, 512)},
        "inverse": {"partial_slice": (40, 88), "negate_sin": True},
    }
    inputs = {
        "x": T("batch tokens heads width", FLOATS, fix=_FIX),
        "cos": T(_TABLE, ("float", "x")),
        "sin": T(_TABLE, "cos"),
    }
    outputs = {"xOut": T("batch tokens heads width", in_place="x")}
    rules = [
        Require(
            "mode",
            "rotary_mode not in ('half', 'quarter', 'interleave-half')",
            "Pass interleave, or use npu_rotary_mul.",
        ),
        Require("slice", "len(partial_slice) == 2", "Pass the first channel and the end."),
        Require("tables", "cos.shape == sin.shape", "Give both the same tokens."),
        Require(
            "width",
            "rotated == partial_slice[1] - partial_slice[0] and rotated % 2 == 0",
            "Make the tables as wide as the slice, with each angle twice.",
        ),
        Require(
            "float-tables",
            "cos.dtype == x.dtype or "
            "(dim(cos, 1) == 1 and 1 in (tokens, heads) and rotated in (16, 32, 48, 64))",
            "Cast the tables to the dtype of x, or count the tokens along the batch axis.",
        ),
    ]
    oracle = reference.partial_rotary
    sizes = {"tokens": 5, "heads": 3, "width": 512}
    work = Work(vector="3 * batch * tokens * heads * rotated")
    torch = TorchCall(
        "_C_ascend::inplace_partial_rotary_mul(Tensor(a!) x, Tensor r1, Tensor r2, "
        "str rotary_mode, int[] partial_slice, bool negate_sin=False) -> ()",
        names={"r1": "cos", "r2": "sin"},
    )

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        start, stop = self.partial_slice
        if self.rotary_mode != "interleave":
            problem = f"expected interleave, got {self.rotary_mode!r}"
            yield UNKNOWN_MODE.found(call, f"parameter rotaryMode: {problem}")
        elif start < 0 or stop > plan["width"]:
            problem = f"expected bounds within 0 to {plan['width']}, got [{start}, {stop}]"
            yield SLICE_RANGE.found(call, f"parameter partialSlice: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if self.rotary_mode != "interleave":
            return {}
        (start, stop), (*grid, heads, width) = self.partial_slice, call["x"].shape
        part = call.data("x", (math.prod(grid), heads, width))[..., start:stop]
        xp = part.__array_namespace__()
        tables = [
            xp.broadcast_to(call.data(name), (*grid, 1, stop - start)).reshape(len(part), 1, -1)
            for name in ("cos", "sin")
        ]
        kernel = functools.partial(kernels.rotate_neighbours, inverse=self.negate_sin)
        (rotated,) = map_rows(kernel, [part, *tables])
        # x is cut into the longest runs that lie wholly inside or outside the slice.
        run = math.gcd(start, stop, width)
        runs = np.arange(call["x"].numel // run).reshape(*part.shape[:2], -1)
        runs = runs[..., start // run : stop // run]
        return {"xOut": Rows(runs.ravel(), rotated.reshape(-1, run), _taint(call, runs, run))}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        part = call["x"].nbytes // plan["width"] * plan["rotated"]
        return Cost(self.work.flops(plan), 2 * (part + call["cos"].nbytes))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Packed tokens, with float32 tables where the device takes them."""
        rotated = self.partial_slice[1] - self.partial_slice[0]
        precision = np.dtype(np.float32) if rotated in (16, 32, 48, 64) else dtype
        return {
            "x": draw(rng, (size.tokens, 1, size.heads, size.width), dtype),
            **rotations(rng, (size.tokens, 1, 1), precision, rotated),
        }


def _taint(call: Call, runs: np.ndarray, run: int) -> Taint | None:
    """Which of these `runs` [tokens, heads, n] of x get poison, from their head or the tables."""
    grid, own = call["x"].shape[:2], call["cos"].shape[:2]
    of_tables = row_taint(call, grid, cos=own, sin=own)
    of_x = taint(call, "x", rows=call["x"].numel // run)
    if (found := of_x or of_tables) is None:
        return None
    poisoned = np.zeros(runs.shape, bool)
    if of_x:
        poisoned |= of_x.rows[runs].any(axis=2, keepdims=True)
    if of_tables:
        poisoned |= of_tables.rows[:, None, None]
    return Taint(poisoned.ravel(), found.origin)
