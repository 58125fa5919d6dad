"""Rope: ATB's rotary position embedding of queries and keys."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes, Stage
from sim_npu.gate.rules import PARAM, RT_FAIL, SIZE
from sim_npu.gate.signature import Combination
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import Declared, Int, Require, Shapes, T, param, poison, register, reserved
from sim_npu.ops.define.protocol import Arrays, Cost, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import looked_up, map_rows, written
from sim_npu.ops.define.samples import draw, lengths_array, rotations
from sim_npu.reference import rope as oracle
from sim_npu.tensor import DType, TensorDesc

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


def _tokens(shape: tuple[int, ...]) -> int:
    return math.prod(shape[: len(shape) // 2])


def _heads(name: str) -> T:
    fix = "Reshape [tokens, heads, D] to [tokens, heads * D]."
    return T(f"* {name}_width | * * * *", shape_rule="ranks", fix=fix)


@register
class Rope(Declared):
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

    modes = {
        "halves": {"rotary_coeff": 2},
        "positions": {"rotary_coeff": 2, "cos_format": 1},
    }
    checks = (ODD_HEAD, poison.POISONED_INDEX, LENGTHS, SHORT_TABLES)
    dialect, cases_zero_nonfinite = ATB, True
    sizes = {"lengths": (4, 2), "heads": 3, "kv_heads": 1, "head_size": None}
    inputs = {
        "q": _heads("q"),
        "k": _heads("k"),
        "cos": T("positions D", ("q", "float"), shape_rule="ranks"),
        "sin": T("* *", "cos", shape_rule="ranks"),
        "seqlen": T("batch", ("int32", "uint32"), shape_rule="ranks"),
    }
    outputs = {"ropeQ": T("*q_axes", may_alias=("q",)), "ropeK": T("*k_axes", may_alias=("k",))}
    rules = [
        Require("tokens", "k_tokens == tokens", "Rotate them in separate launches.", status=SIZE),
        Require(
            "head-size", "16 <= D <= 4096 and 16 <= sin.shape[1] <= 4096", "Repeat each angle."
        ),
        Require(
            "tables", "sin.shape == cos.shape", "Build both from the same angles.", status=SIZE
        ),
        Require(
            "query-width",
            "q_width % k_width == 0",
            "Each key head must serve whole query heads.",
            status=SIZE,
        ),
        Require("key-width", "k_width % D == 0", "Pass only the rotary part of each head."),
        Require(
            "rotary-coeff",
            "rotary_coeff in (2, 4, D)",
            "2 pairs the halves of a head, and D neighbours.",
            status=PARAM,
        ),
        Require("whole-blocks", "D % rotary_coeff == 0", "Most models want 2.", status=PARAM),
        Require("cos-format", "cos_format in (0, 1)", "Leave it out.", stage=Stage.DESCRIPTORS),
        Require(
            "aligned-width",
            "k_width % 16 == 0",
            "Add heads until rows fill 32-byte blocks.",
            status=RT_FAIL,
            stage=Stage.HOST,
        ),
    ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        widths = {f"{s}_width": math.prod(shapes[s][len(shapes[s]) // 2 :]) for s in "qk"}
        return widths | {"tokens": _tokens(shapes["q"]), "k_tokens": _tokens(shapes["k"])}

    def table(self) -> tuple[Combination, ...]:
        return tuple(
            row for row in super().table() if (row["q"], row["cos"]) != (DType.BF16, DType.FLOAT)
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call["q"], call["k"]]

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return () if self.cos_format else ("seqlen",)

    def _lengths(self, call: Call) -> np.ndarray:
        """The runs of tokens in which positions count up from 0."""
        return np.array(
            call.array("seqlen") if self.cos_format else [_tokens(call["q"].shape)], np.int64
        )

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if self.rotary_coeff % 2:
            yield ODD_HEAD.found(call, f"{call.label('cos')}: is {plan['D']} wide")
        if self.cos_format:
            yield from poison.check_indices(call, "seqlen")
        lengths, tokens, rows = self._lengths(call), plan["tokens"], call.dim("cos", 0)
        if lengths.min() < 0:
            problem = f"sequence {lengths.argmin()} has length {lengths.min()}"
            yield LENGTHS.found(call, f"{call.label('seqlen')}: {problem}")
        elif lengths.sum() != tokens:
            problem = f"expected lengths that add up to {tokens} tokens, got {lengths.sum()}"
            yield LENGTHS.found(call, f"{call.label('seqlen')}: {problem}")
        elif lengths.max() > rows:
            problem = f"expected at least {lengths.max()} rows, got {rows}"
            yield SHORT_TABLES.found(call, f"{call.label('cos')}: {problem}")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        lengths, tokens = self._lengths(call), plan["tokens"]
        positions = np.arange(tokens) - np.repeat(lengths.cumsum() - lengths, lengths)
        results = map_rows(
            functools.partial(kernels.rope, blocks=self.rotary_coeff),
            [call.data(slot, (tokens, plan[f"{slot}_width"])) for slot in ("q", "k")]
            + [looked_up(call, table, positions) for table in ("cos", "sin")],
        )
        return {
            output: written(data, _taint(call, slot, positions))
            for output, slot, data in zip(self.outputs, ("q", "k"), results, strict=True)
        }

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """Tables may be far longer than what is read of them, at most one row for each token."""
        tokens, rows = plan["tokens"], call.dim("cos", 0)
        tables = 2 * call["cos"].nbytes // rows * min(rows, tokens)
        values = call["q"].numel + call["k"].numel
        return Cost(3 * values, 2 * (call["q"].nbytes + call["k"].nbytes) + tables)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        seqlen = lengths_array(size.lengths, "lengths")
        tokens, width = int(seqlen.sum()), size.head_size
        if width is None:
            width = self.rotary_coeff if self.rotary_coeff >= 16 else 32
        tables = rotations(rng, (seqlen.max() if self.cos_format else tokens,), dtype, width)
        q, k = (draw(rng, (tokens, n * width), dtype) for n in (size.heads, size.kv_heads))
        return {"q": q, "k": k, **tables, "seqlen": seqlen}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        lengths = inputs["seqlen"].tolist() if self.cos_format else None
        return [
            oracle.rope(inputs[slot], inputs["cos"], inputs["sin"], self.rotary_coeff, lengths)
            for slot in ("q", "k")
        ]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance(2**-8 if descs["q"].dtype == DType.FLOAT16 else 2**-7)


def _taint(call: Call, slot: str, positions: np.ndarray) -> Taint | None:
    """The tokens of q or k that are uninitialised, or whose table rows are."""
    own, tables = poison.taint(call, slot, rows=len(positions)), poison.taint(call, "cos", "sin")
    if tables is None or not tables.rows[positions].any():
        return own
    return own.join(tables.rows[positions]) if own else Taint(tables.rows[positions], tables.origin)
