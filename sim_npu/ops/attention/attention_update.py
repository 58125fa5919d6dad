"""AttentionUpdate: ACL's merge of attention results, behind `npu_attention_update`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, aclnn, ranks, require
from sim_npu.kernels.attention.merge import merge_attention
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Rows, Taint, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, normal
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor import DType, TensorDesc
from sim_npu.tensor.buffer import aligned_empty, bucket

__all__ = ["AttentionUpdate"]

MAX_PARTS = 16
MAX_WIDTH = 512
_BANDS = {DType.FLOAT: 2**-16, DType.FLOAT16: 2**-10, DType.BF16: 2**-7}


@register
@dataclass(frozen=True, kw_only=True)
class AttentionUpdate(Operator):
    """Merges `sp` attention results, each over its own share of the keys, by their log-sum-exp.

    This is an ACL operator with two variadic groups: `sp` tensors `lse`, then `sp` tensors `go`.
    A row is one (token, head) pair. An lse of either infinity marks a part that saw no key, and
    a row that is empty in every part comes out as NaN, with a merged lse of -inf.
    """

    sp: int = param(1, Int(64), f"How many parts are merged, 1 to {MAX_PARTS}.")
    update_type: int = param(0, Int(64), "1 also returns the merged lse; 0 does not.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "output": {"sp": 2},
        "with-lse": {"sp": 2, "update_type": 1},
    }
    variadic: ClassVar[Mapping[str, str]] = {"lse": "sp", "go": "sp"}

    @property
    def _lses(self) -> list[str]:
        return aclnn.members("lse", self.sp)

    @property
    def _outs(self) -> list[str]:
        return aclnn.members("go", self.sp)

    def creation_rules(self) -> Iterator[Rule]:
        yield aclnn.attribute(
            "attention-update.part-count",
            f"1 <= sp <= {MAX_PARTS}",
            1 <= self.sp <= MAX_PARTS,
            self.sp,
            "Pass the number of parts, and merge more in several rounds.",
        )
        yield aclnn.attribute(
            "attention-update.type",
            "updateType 0 or 1",
            self.update_type in (0, 1),
            self.update_type,
            "Pass 1 to get the merged lse too.",
        )

    def signature(self) -> Signature:
        inputs = (
            *(Slot(name, "[rows]", None) for name in self._lses),
            *(Slot(name, "[rows, width]", None) for name in self._outs),
        )
        outputs = (Slot("output", "[rows, width]", None), Slot("lseM", "[rows]", None))
        rules = tuple(self._rules())
        return Signature(self.name, inputs, outputs[: 1 + self.update_type], rules, table=({},))

    def _rules(self) -> Iterator[Rule]:
        lses, outs = self._lses, self._outs
        yield aclnn.one_dtype("attention-update.lse-dtype", lses, "float32 lse", [DType.FLOAT])
        text = "parts that are all float16, all bf16 or all float32"
        yield aclnn.one_dtype("attention-update.part-dtype", outs, text, _BANDS)
        yield aclnn.row_major("attention-update.format", lses + outs)
        wanted: dict[str, Any] = dict.fromkeys(lses, 1) | dict.fromkeys(outs, 2)
        fix = "Flatten tokens and heads into one axis."
        yield ranks("attention-update.ranks", fix, status=aclnn.INVALID, **wanted)
        yield aclnn.each(
            "attention-update.shapes",
            lses + outs,
            "the rows and width of go0 in every part",
            lambda call, desc: (
                desc.shape != call["go0"].shape[: desc.rank]
                and f"{list(desc.shape)} for {list(call['go0'].shape)}"
            ),
            "Give every part the same queries.",
        )

        def bad_width(call: Call) -> str | None:
            width = call.dim("go0", 1)
            return f"{width}" if width % 8 or width > MAX_WIDTH else None

        text, fix = f"a width that is a multiple of 8, up to {MAX_WIDTH}", "Pad or split it."
        yield require(
            "attention-update.width", text, bad_width, fix, status=aclnn.TILING, slot="go0"
        )
        yield aclnn.as_inferred("attention-update.outputs", self.infer)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["go0"], call["lse0"]][: 1 + self.update_type]

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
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
        writes = {"output": _write(merged.astype(call["go0"].dtype.numpy), self._taint(call, live))}
        if self.update_type:
            writes["lseM"] = _write(total, taint(call, *self._lses))
        return writes

    def _taint(self, call: Call, live: np.ndarray) -> Taint | None:
        """What an empty part holds plays no part, so it may be uninitialised."""
        found = taint(call, *self._lses)
        for slot, used in zip(self._outs, live, strict=True):
            if part := taint(call, slot):
                rows = part.rows & used
                found = found.join(rows) if found else Taint(rows, part.origin)
        return found

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(2 * self.sp * call["go0"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`. Some rows are empty in the parts after the first."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self, rng: np.random.Generator, dtype: np.dtype, *, rows: int = 64, width: int = 128
    ) -> Arrays:
        if min(rows, width) < 1 or self.sp * rows * width > aclnn.MAX_SAMPLE_VALUES:
            raise ValueError(
                f"rows and width must be positive, with at most {aclnn.MAX_SAMPLE_VALUES} values "
                f"in all parts, got {rows} and {width}."
            )
        lses = normal(rng, (self.sp, rows), np.float32, SCORE_SPREAD)
        lses[1:][rng.random((self.sp - 1, rows)) < 0.1] = np.inf
        outs = normal(rng, (self.sp, rows, width), dtype)
        return dict(zip(self._lses + self._outs, [*lses, *outs], strict=True))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        lses, outs = ([inputs[name] for name in group] for group in (self._lses, self._outs))
        return oracle.attention_update(lses, outs)[: 1 + self.update_type]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(_BANDS[descs["go0"].dtype if output == "output" else DType.FLOAT])


def _write(data: np.ndarray, poison: Taint | None) -> Write:
    return data if poison is None else Rows(np.arange(len(data)), data, poison)
