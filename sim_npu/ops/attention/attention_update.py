"""AttentionUpdate: ACL's merge of attention results, behind `npu_attention_update`."""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.gate import Call, aclnn, ranks
from sim_npu.gate.axes import Sizes
from sim_npu.kernels.attention.merge import merge_attention
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.ops.define import Declared, Int, Require, Rules, Work, param, register
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Taint, Writes
from sim_npu.ops.define.rows import written
from sim_npu.ops.define.samples import SCORE_SPREAD, draw
from sim_npu.ops.define.slots import FLOATS, T, Tensors
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor.buffer import bucket

MAX_PARTS = 16


@register
class AttentionUpdate(Declared):
    """Merges `sp` attention results, each over its own share of the keys, by their log-sum-exp.

    This is an ACL operator with two variadic groups: `sp` tensors `lse`, then `sp` tensors `go`.
    A row is one (token, head) pair. An lse of either infinity marks a part that saw no key, and
    a row that is empty in every part comes out as NaN, with a merged lse of -inf.
    """

    sp: int = param(1, Int(64), f"How many parts are merged, 1 to {MAX_PARTS}.")
    update_type: int = param(0, Int(64), "1 also returns the merged lse; 0 does not.")

    modes = {
        "output": {"sp": 2},
        "with-lse": {"sp": 2, "update_type": 1},
    }
    variadic = {"lse": "sp", "go": "sp"}
    sizes, work = {"rows": 64, "width": 128}, Work(vector="2 * sp * rows * width")

    @property
    def _lses(self) -> list[str]:
        return aclnn.members("lse", min(self.sp, MAX_PARTS))

    @property
    def _outs(self) -> list[str]:
        return aclnn.members("go", min(self.sp, MAX_PARTS))

    @property
    def inputs(self) -> Tensors:
        lse = T("rows", "float", dtype_rule="lse-dtype", fix="Give every part the same queries.")
        first, others = (T("rows width", each, dtype_rule="part-dtype") for each in (FLOATS, "go0"))
        return dict.fromkeys(self._lses, lse) | dict.fromkeys(self._outs, others) | {"go0": first}

    @property
    def outputs(self) -> Tensors:
        merged = {"lseM": T("rows", "float")} if self.update_type else {}
        return {"output": T("rows width", "go0"), **merged}

    @property
    def rules(self) -> Rules:
        wanted: dict[str, Any] = dict.fromkeys(self._lses, 1) | dict.fromkeys(self._outs, 2)
        fix = "Flatten tokens and heads into one axis."
        return [
            Require("part-count", f"1 <= sp <= {MAX_PARTS}", "Merge more in several rounds."),
            Require("type", "update_type in (0, 1)", "Pass 1 to get the merged lse too."),
            "format",
            ranks("attention-update.ranks", fix, status=aclnn.INVALID, **wanted),
            "shapes",
            Require(
                "width", "width % 8 == 0 and width <= 512", "Pad or split it.", status=aclnn.TILING
            ),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        rows, width = call["go0"].shape
        size = bucket(rows, 256, 2)
        outs = aligned_empty((self.sp, size, width), np.float32)
        lses = np.full((self.sp, size), -np.inf, np.float32)
        for part, (lse, out) in enumerate(zip(self._lses, self._outs, strict=True)):
            lses[part, :rows], outs[part, :rows] = call.array(lse), call.array(out)
        lses[lses == np.inf] = -np.inf
        merged, total = (np.array(np.asarray(x)[:rows]) for x in merge_attention(outs, lses))
        merged[total == -np.inf] = np.nan
        live = lses[:, :rows] != -np.inf
        writes = {
            "output": written(merged.astype(call["go0"].dtype.numpy), self._taint(call, live))
        }
        if self.update_type:
            writes["lseM"] = written(total, taint(call, *self._lses))
        return writes

    def _taint(self, call: Call, live: np.ndarray) -> Taint | None:
        """What an empty part holds plays no part, so it may be uninitialised."""
        found = taint(call, *self._lses)
        for slot, used in zip(self._outs, live, strict=True):
            if part := taint(call, slot):
                rows = part.rows & used
                found = found.join(rows) if found else Taint(rows, part.origin)
        return found

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """Some rows are empty in the parts after the first."""
        lses = draw(rng, (self.sp, size.rows), np.float32, SCORE_SPREAD)
        lses[1:][rng.random((self.sp - 1, size.rows)) < 0.1] = np.inf
        outs = draw(rng, (self.sp, size.rows, size.width), dtype)
        return dict(zip(self._lses + self._outs, [*lses, *outs], strict=True))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        lses, outs = ([inputs[name] for name in group] for group in (self._lses, self._outs))
        return oracle.attention_update(lses, outs)[: 1 + self.update_type]
