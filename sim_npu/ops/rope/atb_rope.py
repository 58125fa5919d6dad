"""Rope: ATB's rotary position embedding of queries and keys."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, ranks, require, shaped
from sim_npu.gate.rules import DIM, RT_FAIL, SIZE
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import poison
from sim_npu.ops.define.common import check_sizes
from sim_npu.ops.define.params import Int, param, reserved
from sim_npu.ops.define.protocol import (
    Arrays,
    Case,
    Check,
    Cost,
    Hazard,
    Operator,
    Taint,
    Tolerance,
    Write,
    reserved_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.rows import map_rows, written
from sim_npu.ops.define.samples import lengths_array, normal
from sim_npu.reference import rope as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["Rope"]

_ROWS = "[tokens, heads * D] or [batch, length, heads, D]"
_INPUTS = (
    Slot("q", _ROWS),
    Slot("k", _ROWS),
    Slot("cos", "[positions, D]", "table"),
    Slot("sin", "[positions, D]", "table"),
    Slot("seqlen", "[batch]", "length"),
)
_OUTPUTS = Slot("ropeQ", "as q", may_alias=("q",)), Slot("ropeK", "as k", may_alias=("k",))
_TABLE = tuple(
    {"half": half, "table": table, "length": length}
    for half, table in (
        (DType.FLOAT16, DType.FLOAT16),
        (DType.FLOAT16, DType.FLOAT),
        (DType.BF16, DType.BF16),
    )
    for length in (DType.INT32, DType.UINT32)
)

ODD_HEAD = Check(
    "rope.odd-head-size",
    "error",
    "Neighbours are rotated in heads of an odd size, so pairs straddle heads.",
    "Use an even head size.",
)
LENGTHS = Check(
    "rope.lengths",
    "error",
    "With cosFormat 1, a length is negative or the lengths do not add up to the tokens.",
    "Give the length of each sequence, not running totals.",
)
SHORT_TABLES = Check(
    "rope.short-tables",
    "error",
    "cos and sin have no row for some token, so the kernel reads past them.",
    "Give a row for each token or, with cosFormat 1, for each position.",
)


def _tokens(desc: TensorDesc) -> int:
    return math.prod(desc.shape[: desc.rank // 2])


def _width(desc: TensorDesc) -> int:
    return math.prod(desc.shape[desc.rank // 2 :])


def _head_size(call: Call) -> int:
    return call.dim("cos", 1)


@register
@dataclass(frozen=True, kw_only=True)
class Rope(Operator):
    """Rotates every head of q and k by the angles of its token.

    The head size D is the width of cos and sin. All their columns are read, so each angle appears
    twice. With float16 tables the arithmetic is float16, and otherwise float32. The outputs may be
    q and k themselves. cosFormat 1 and the rounding points are inferred from reading.
    """

    rotary_coeff: int = param(
        4, Int(), "2 pairs the halves of a head, 4 does so in each half, and D pairs neighbours."
    )
    cos_format: int = param(
        0, Int(), "0: a table row for each token. 1: one for each position; seqlen is then read."
    )
    rsv: tuple[int, ...] = reserved()

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "halves": {"rotary_coeff": 2},
        "positions": {"rotary_coeff": 2, "cos_format": 1},
    }
    checks: ClassVar[tuple[Check, ...]] = (ODD_HEAD, poison.POISONED_INDEX, LENGTHS, SHORT_TABLES)

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("rope.reserved", self.rsv)

    def signature(self) -> Signature:
        return Signature(self.name, _INPUTS, _OUTPUTS, tuple(self._rules()), _TABLE)

    def _rules(self) -> Iterator[Rule]:
        coeff = self.rotary_coeff
        fix = "Reshape [tokens, heads, D] to [tokens, heads * D]."
        yield ranks("rope.ranks", fix, status=DIM, q=(2, 4), k=(2, 4), cos=2, sin=2, seqlen=1)
        yield require(
            "rope.tokens",
            "as many tokens as q has",
            lambda c: (
                _tokens(c["k"]) != _tokens(c["q"]) and f"{_tokens(c['k'])} for {_tokens(c['q'])}"
            ),
            "Rotate tensors of different lengths in separate launches.",
            status=SIZE,
            slot="k",
        )
        yield require(
            "rope.head-size",
            "cos and sin 16 to 4096 wide",
            lambda c: (
                not all(16 <= c.dim(table, 1) <= 4096 for table in ("cos", "sin"))
                and f"{c.dim('cos', 1)} and {c.dim('sin', 1)}"
            ),
            "Their width is the head size: repeat each angle.",
            status=DIM,
        )
        yield shaped(
            "rope.tables",
            "sin",
            "the shape of cos",
            lambda c: c["cos"].shape,
            "Build both from the same angles.",
            status=SIZE,
        )
        yield require(
            "rope.query-width",
            "a width that is a multiple of k's",
            lambda c: (
                _width(c["q"]) % _width(c["k"]) != 0 and f"{_width(c['q'])} for {_width(c['k'])}"
            ),
            "Each key head must serve a whole number of query heads.",
            status=SIZE,
            slot="q",
        )
        yield require(
            "rope.key-width",
            "a width that is a multiple of D, the width of cos",
            lambda c: (
                _width(c["k"]) % _head_size(c) != 0 and f"{_width(c['k'])} for D={_head_size(c)}"
            ),
            "Pass only the rotary part of each head.",
            status=DIM,
            slot="k",
        )
        yield require(
            "rope.rotary-coeff",
            "rotaryCoeff 2, 4 or D",
            lambda c: coeff not in (2, 4, _head_size(c)) and f"{coeff} for D={_head_size(c)}",
            "Use 2 to pair the halves of a head, or D to pair neighbours.",
        )
        yield require(
            "rope.whole-blocks",
            "a rotaryCoeff that divides D",
            lambda c: _head_size(c) % coeff != 0 and f"{coeff} for D={_head_size(c)}",
            "The default is 4, and most models want 2.",
        )
        yield require(
            "rope.cos-format",
            "cosFormat 0 or 1",
            lambda _: self.cos_format not in (0, 1) and f"{self.cos_format}",
            "Leave it out if the tables have a row for each token.",
        )
        yield require(
            "rope.aligned-width",
            "a width that is a multiple of 16",
            lambda c: _width(c["k"]) % 16 != 0 and f"{_width(c['k'])}",  # Then q's is one too.
            "Add heads until rows fill whole 32-byte blocks.",
            status=RT_FAIL,
            stage=Stage.HOST,
            slot="k",
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["q"], call["k"]]

    def unread(self, call: Call, plan: None) -> Collection[str]:
        return () if self.cos_format else ("seqlen",)

    def _lengths(self, call: Call) -> np.ndarray:
        """The runs of tokens in which positions count up from 0."""
        return np.array(call.array("seqlen") if self.cos_format else [_tokens(call["q"])], np.int64)

    def sanitize(self, call: Call, plan: None) -> Iterator[Hazard]:
        if self.rotary_coeff % 2:
            yield ODD_HEAD.found(call, f"{call.label('cos')}: is {_head_size(call)} wide")
        if self.cos_format:
            yield from poison.check_indices(call, "seqlen")
        lengths, tokens, rows = self._lengths(call), _tokens(call["q"]), call.dim("cos", 0)
        if lengths.min() < 0:
            problem = f"sequence {lengths.argmin()} has length {lengths.min()}"
            yield LENGTHS.found(call, f"{call.label('seqlen')}: {problem}")
        elif lengths.sum() != tokens:
            problem = f"expected lengths that add up to {tokens} tokens, got {lengths.sum()}"
            yield LENGTHS.found(call, f"{call.label('seqlen')}: {problem}")
        elif lengths.max() > rows:
            problem = f"expected at least {lengths.max()} rows, got {rows}"
            yield SHORT_TABLES.found(call, f"{call.label('cos')}: {problem}")

    def compute(self, call: Call, plan: None, spoiled: Collection[int]) -> Mapping[str, Write]:
        lengths, tokens = self._lengths(call), _tokens(call["q"])
        positions = np.arange(tokens) - np.repeat(lengths.cumsum() - lengths, lengths)
        results = map_rows(
            functools.partial(kernels.rope, blocks=self.rotary_coeff),
            [call.array(slot, (tokens, _width(call[slot]))) for slot in ("q", "k")]
            + [call.array(table)[positions] for table in ("cos", "sin")],
        )
        return {
            output.name: written(data, _taint(call, slot, positions))
            for output, slot, data in zip(_OUTPUTS, ("q", "k"), results, strict=True)
        }

    def cost(self, call: Call, plan: None) -> Cost:
        """Tables may be far longer than what is read of them, at most one row for each token."""
        tokens, rows = _tokens(call["q"]), call.dim("cos", 0)
        tables = 2 * call["cos"].nbytes // rows * min(rows, tokens)
        values = call["q"].numel + call["k"].numel
        return Cost(3 * values, 2 * (call["q"].nbytes + call["k"].nbytes) + tables)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `heads`, `kv_heads` and `head_size`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        lengths: Any = (4, 2),
        heads: int = 3,
        kv_heads: int = 1,
        head_size: int | None = None,
    ) -> Arrays:
        seqlen = lengths_array(lengths, "lengths")
        tokens = int(seqlen.sum())
        if head_size is None:
            head_size = self.rotary_coeff if self.rotary_coeff >= 16 else 32
        check_sizes(tokens=tokens, heads=heads, head_size=head_size)
        check_sizes(tokens=tokens, kv_heads=kv_heads, head_size=head_size)
        angles = rng.uniform(
            -np.pi, np.pi, (seqlen.max() if self.cos_format else tokens, head_size)
        )
        return {
            "q": normal(rng, (tokens, heads * head_size), dtype),
            "k": normal(rng, (tokens, kv_heads * head_size), dtype),
            "cos": np.cos(angles).astype(dtype),
            "sin": np.sin(angles).astype(dtype),
            "seqlen": seqlen,
        }

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        lengths = inputs["seqlen"].tolist() if self.cos_format else None
        return [
            oracle.rope(inputs[slot], inputs["cos"], inputs["sin"], self.rotary_coeff, lengths)
            for slot in ("q", "k")
        ]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(2**-8 if descs["q"].dtype == DType.FLOAT16 else 2**-7)

    def case_tolerance(self, case: Case, inputs: Arrays, output: str) -> Tolerance:
        return self.tolerance(case.descs, output)._replace(nonfinite_as_zero=True)


def _taint(call: Call, slot: str, positions: np.ndarray) -> Taint | None:
    """The tokens of q or k that are uninitialised, or whose table rows are."""
    own, tables = poison.taint(call, slot, rows=len(positions)), poison.taint(call, "cos", "sin")
    if tables is None or not tables.rows[positions].any():
        return own
    return own.join(tables.rows[positions]) if own else Taint(tables.rows[positions], tables.origin)
