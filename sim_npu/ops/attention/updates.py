"""Joining attention results over separate shares of the keys: ACL's way, and ATB's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes, Stage, aclnn, ranks
from sim_npu.gate.rules import INFERRED
from sim_npu.kernels.attention.merge import merge_attention, weighted_sum
from sim_npu.kernels.core.bits import aligned_empty, from_bits
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.define import Declared, Require, Rules, Work, register
from sim_npu.ops.define.params import Choice, Int, param, reserved
from sim_npu.ops.define.poison import more, taint
from sim_npu.ops.define.protocol import Arrays, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import as_operand, to_numpy, written
from sim_npu.ops.define.samples import SCORE_SPREAD, draw
from sim_npu.ops.define.slots import FLOATS, T, Tensors
from sim_npu.reference.attention import general as oracle
from sim_npu.reference.attention.ring import fa_update
from sim_npu.tensor.buffer import Data, bucket

MAX_PARTS = 16
_WIDTHS = "width % 8 == 0 and width <= 512"
_ROWS = 4096
"""Rows per call of a kernel: 2 MiB a part, so few shapes compile and memory is bounded."""

EXP_RANGE = Check(
    "fa-update.exp-range",
    "warning",
    "The sum of exp(lse) overflows or vanishes in float32, since no maximum is subtracted.",
    "Subtract each row's largest lse first, which leaves the weights as they are.",
)


def in_tiles(kernel: Callable[..., Any], outs: Any, factors: Any) -> list[Data]:
    """The results of `kernel` for parts `[rows, width]`, and a float32 `[rows]` for each part.

    Parts that are on a card go in one step, and the results stay there.
    """
    if isinstance(outs, jax.Array) or isinstance(outs[0], jax.Array):
        return [*map(from_bits, kernel(as_operand(jnp.asarray(outs)), jnp.asarray(factors)))]

    def stacked(parts: Any, own: slice) -> np.ndarray:
        count, *rest = parts[0][own].shape
        tile = aligned_empty((len(parts), bucket(count, 256), *rest), parts[0].dtype)
        for padded, part in zip(tile, parts, strict=True):
            padded[:count] = part[own]
        return tile

    rows = len(outs[0])
    tiles = (slice(top, top + _ROWS) for top in range(0, rows, _ROWS))
    results = [kernel(as_operand(stacked(outs, own)), stacked(factors, own)) for own in tiles]
    return [np.concatenate([*map(to_numpy, each)])[:rows] for each in zip(*results, strict=True)]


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
            Require("width", _WIDTHS, "Pad or split it.", status=aclnn.TILING),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        parts = [*map(call.data, self._lses)]
        lses = parts[0].__array_namespace__().stack(parts)
        lses = filled(lses, lses == np.inf, -np.inf)
        merged, total = in_tiles(merge_attention, [*map(call.data, self._outs)], lses)
        merged = filled(merged, total == -np.inf, np.nan)
        writes = {"output": written(merged, self._taint(call, lses))}
        if self.update_type:
            writes["lseM"] = written(total, taint(call, *self._lses))
        return writes

    def _taint(self, call: Call, lses: Data) -> Taint | None:
        """What an empty part holds plays no part, so it may be uninitialised."""
        found = taint(call, *self._lses)
        for at, slot in enumerate(self._outs):
            if part := taint(call, slot):
                rows = part.rows & np.asarray(lses[at] != -np.inf)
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


class FaUpdateType(Choice):
    DECODE_UPDATE = 0


def _weights(call: Call) -> tuple[Data, Data]:
    """`exp(lse)` over its sum over the parts, and the rows in which that sum is 0 or infinite."""
    if not isinstance(lse := call.data("lse"), np.ndarray):
        return _weights_on_card(lse)
    with np.errstate(all="ignore"):
        total = (terms := np.exp(lse)).cumsum(axis=0)[-1]
        return terms / total, (total == 0) | (total == np.inf)


@jax.jit
def _weights_on_card(lse: jax.Array) -> tuple[Data, Data]:
    """XLA may flush subnormals, so a row of small terms is counted in whole units of 2**-149."""
    units = jnp.round(jnp.exp(lse + 64) * np.float32(2.0**149 * np.exp(-64)))
    terms = jnp.where(lse.max(axis=0) < -40, units, jnp.exp(lse))
    total = terms.sum(axis=0)
    # It may also divide by way of the reciprocal, which is subnormal for the largest sums.
    shrink = jnp.where(total > 2.0**126, 0.25, 1)
    return terms * shrink / (total * shrink), (total == 0) | (total == np.inf)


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
        Require("width", _WIDTHS, "Pad or split it."),
        Require("output-shape", "output.shape[:2] == (rows, width)", INFERRED, stage=Stage.SETUP),
    ]
    oracle: ClassVar[Any] = fa_update
    work = Work(vector="2 * sp * rows * width")

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if (rows := np.flatnonzero(np.asarray(_weights(call)[1]))).size:
            peak = call.array("lse")[:, rows[0]].max()
            fate = "overflows" if peak > 0 else "vanishes"
            problem = f"row {rows[0]} peaks at {peak:g}, so its sum {fate}{more(rows.size, 'row')}"
            yield EXP_RANGE.found(call, f"{call.label('lse')}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        (parts, rows), (weights, _) = call["lse"].shape, _weights(call)
        (out,) = in_tiles(
            lambda x, w: [weighted_sum(x.array.view(x.dtype), w)], call.data("localOut"), weights
        )
        if found := taint(call, "lse", "localOut", rows=parts * rows):
            found = Taint(found.rows.reshape(parts, rows).max(axis=0), found.origin)
        return {"output": written(out, found)}
