"""FaUpdate: joins attention results over separate shares of the keys, as the device does."""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Stage, ranks
from sim_npu.gate.axes import Sizes
from sim_npu.gate.rules import INFERRED
from sim_npu.kernels.attention.merge import weighted_sum
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.ops.define import Choice, Declared, Int, Require, T, Work, param, register, reserved
from sim_npu.ops.define.poison import more, taint
from sim_npu.ops.define.protocol import Taint, Tolerance, Writes
from sim_npu.ops.define.rows import written
from sim_npu.ops.define.samples import SCORE_SPREAD
from sim_npu.reference.attention import ring as reference
from sim_npu.tensor.buffer import bucket

MAX_PARTS = 16

EXP_RANGE = Check(
    "fa-update.exp-range",
    "warning",
    "The sum of exp(lse) overflows or vanishes in float32, since no maximum is subtracted.",
    "Subtract each row's largest lse first, which leaves the weights as they are.",
)


class FaUpdateType(Choice):
    DECODE_UPDATE = 0


def _exponentials(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """`exp(lse)` and its sum over the parts. In NumPy, since XLA flushes subnormals to zero."""
    with np.errstate(all="ignore"):
        terms = np.exp(call.array("lse"))
        return terms, terms.cumsum(axis=0)[-1]


@register
class FaUpdate(Declared):
    """Merges `sp` attention results, each over its own share of the keys, by their log-sum-exp.

    A row is one (token, head) pair. The weights are `exp(lse)` with no maximum subtracted, so a
    row is NaN if an lse is above about 88.7 or all are below about -104. No merged lse is
    returned; `kernels.merge_attention` returns one and has neither limit.
    """

    fa_update_type: int | str = param(
        FaUpdateType.DECODE_UPDATE, Int(choices=FaUpdateType), "There is only one type."
    )
    sp: int = param(1, Int(signed=False), f"How many parts are merged, 1 to {MAX_PARTS}.")
    rsv: tuple[int, ...] = reserved()

    modes = {"decode": {"sp": 4}}
    checks = (EXP_RANGE,)
    dialect, sizes = ATB, {"rows": 64, "width": 128}
    inputs = {
        "lse": T("sp rows", "float", fill=SCORE_SPREAD, fix="Stack sp parts with the same rows."),
        "localOut": T("sp rows width"),
    }
    outputs = {"output": T("rows width", tolerance=Tolerance(2**-11))}
    rules = [
        Require("type", "fa_update_type == 0", "Leave it out."),
        Require("part-count", f"1 <= sp <= {MAX_PARTS}", "Pass the number of parts."),
        ranks("fa-update.ranks", "Flatten tokens and heads into one axis.", lse=2, localOut=3),
        "shapes",
        Require("width", "width % 8 == 0 and width <= 512", "Pad or split it."),
        Require("output-shape", "output.shape[:2] == (rows, width)", INFERRED, stage=Stage.SETUP),
    ]
    oracle: ClassVar[Any] = reference.fa_update
    work = Work(vector="2 * sp * rows * width")

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        _, total = _exponentials(call)
        if (rows := np.flatnonzero((total == 0) | (total == np.inf))).size:
            peak = call.array("lse")[:, rows[0]].max()
            fate = "overflows" if peak > 0 else "vanishes"
            problem = f"row {rows[0]} peaks at {peak:g}, so its sum {fate}{more(rows.size, 'row')}"
            yield EXP_RANGE.found(call, f"{call.label('lse')}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        parts, rows, width = call["localOut"].shape
        terms, total = _exponentials(call)
        size = bucket(rows, 256, 2)
        outs = aligned_empty((parts, size, width), np.float32)
        weights = np.zeros((parts, size), np.float32)
        outs[:, :rows] = call.array("localOut")
        with np.errstate(all="ignore"):
            weights[:, :rows] = terms / total
        out = np.array(np.asarray(weighted_sum(outs, weights))[:rows])
        if found := taint(call, "lse", "localOut", rows=parts * rows):
            found = Taint(found.rows.reshape(parts, rows).max(axis=0), found.origin)
        return {"output": written(out, found)}
