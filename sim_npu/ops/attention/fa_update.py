"""FaUpdate: joins attention results over separate shares of the keys, as the device does."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, parameter, ranks, require, shapes
from sim_npu.gate.rules import DIM
from sim_npu.kernels.attention.merge import weighted_sum
from sim_npu.ops.define.params import Choice, Int, param, reserved
from sim_npu.ops.define.poison import more, taint
from sim_npu.ops.define.protocol import (
    Arrays,
    Check,
    Cost,
    Hazard,
    Operator,
    Rows,
    Taint,
    Tolerance,
    Write,
    reserved_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, normal
from sim_npu.reference.attention import ring as oracle
from sim_npu.tensor import DType, TensorDesc
from sim_npu.tensor.buffer import aligned_empty, bucket

__all__ = ["FaUpdate"]

MAX_PARTS = 16
MAX_WIDTH = 512
_MAX_SAMPLE_VALUES = 1 << 28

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
@dataclass(frozen=True, kw_only=True)
class FaUpdate(Operator):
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

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"decode": {"sp": 4}}
    checks: ClassVar[tuple[Check, ...]] = (EXP_RANGE,)

    def creation_rules(self) -> Iterator[Rule]:
        kind = self.fa_update_type
        yield reserved_rule("fa-update.reserved", self.rsv)
        yield parameter("fa-update.type", "faUpdateType 0", kind == 0, f"{kind}", "Leave it out.")
        yield parameter(
            "fa-update.part-count",
            f"1 <= sp <= {MAX_PARTS}",
            1 <= self.sp <= MAX_PARTS,
            f"{self.sp}",
            "Pass the number of parts.",
        )

    def signature(self) -> Signature:
        inputs = (
            Slot("lse", "[sp, rows]", DType.FLOAT),
            Slot("localOut", "[sp, rows, width]", DType.FLOAT),
        )
        outputs = (Slot("output", "[rows, width]", DType.FLOAT),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table=({},))

    def _rules(self) -> Iterator[Rule]:
        yield ranks("fa-update.ranks", "Flatten tokens and heads into one axis.", lse=2, localOut=3)
        fix = "Stack sp parts, with the same rows, on the first axis."
        yield shapes("fa-update.shapes", fix, lse=f"{self.sp} R", localOut=f"{self.sp} R D")

        def bad_width(call: Call) -> str | None:
            width = call.dim("localOut", 2)
            return f"{width}" if width % 8 or width > MAX_WIDTH else None

        text, fix = f"a width that is a multiple of 8, up to {MAX_WIDTH}", "Pad or split it."
        yield require("fa-update.width", text, bad_width, fix, status=DIM, slot="localOut")
        yield require(
            "fa-update.output-shape",
            "the rows and width of localOut",
            lambda call: (
                call["output"].shape[:2] != call["localOut"].shape[1:]
                and f"{list(call['output'].shape)} for {list(call['localOut'].shape)}"
            ),
            "Allocate it from the descriptor that infer_shape returns.",
            status=DIM,
            stage=Stage.SETUP,
            slot="output",
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [TensorDesc(DType.FLOAT, call["localOut"].shape[1:])]

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        _, total = _exponentials(call)
        if (rows := np.flatnonzero((total == 0) | (total == np.inf))).size:
            peak = call.array("lse")[:, rows[0]].max()
            fate = "overflows" if peak > 0 else "vanishes"
            problem = f"row {rows[0]} peaks at {peak:g}, so its sum {fate}{more(rows.size, 'row')}"
            yield EXP_RANGE.found(call, f"{call.label('lse')}: {problem}")

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        parts, rows, width = call["localOut"].shape
        terms, total = _exponentials(call)
        size = bucket(rows, 256, 2)
        outs = aligned_empty((parts, size, width), np.float32)
        weights = np.zeros((parts, size), np.float32)
        outs[:, :rows] = call.array("localOut")
        with np.errstate(all="ignore"):
            weights[:, :rows] = terms / total
        out = np.array(np.asarray(weighted_sum(outs, weights))[:rows])
        if (found := taint(call, "lse", "localOut", rows=parts * rows)) is None:
            return {"output": out}
        poisoned = Taint(found.rows.reshape(parts, rows).max(axis=0), found.origin)
        return {"output": Rows(np.arange(rows), out, poisoned)}

    def cost(self, call: Call, plan: None) -> Cost:
        return Cost(2 * call["localOut"].numel, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `rows` and `width`. The inputs are float32 whatever the dtype."""
        return self._sample(rng, **sizes)

    def _sample(self, rng: np.random.Generator, *, rows: int = 64, width: int = 128) -> Arrays:
        if min(rows, width) < 1 or self.sp * rows * width > _MAX_SAMPLE_VALUES:
            raise ValueError(
                f"rows and width must be positive, with at most {_MAX_SAMPLE_VALUES} values in "
                f"all parts, got {rows} and {width}."
            )
        return {
            "lse": normal(rng, (self.sp, rows), np.float32, SCORE_SPREAD),
            "localOut": normal(rng, (self.sp, rows, width), np.float32),
        }

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.fa_update(inputs["lse"], inputs["localOut"])]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(2**-11)
