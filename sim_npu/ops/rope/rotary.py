"""Rotary embeddings that are given each token's cosines and sines."""

import math
from collections.abc import Mapping

from sim_npu.gate import Call, Sizes, aclnn, require
from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import Require, Rowwise, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Text, param
from sim_npu.ops.define.slots import FLOATS
from sim_npu.ops.define.unmodelled import later
from sim_npu.reference import rope as reference

_UNIT = (-1.0, 1.0)


@register
class RotaryMul(Rowwise):
    """Gives `x * cos + rot(x) * sin`, where `rot` turns each pair of channels (a, b) into (-b, a).

    The tables are as wide as x. Any one of its other axes may count the tokens, and they are
    broadcast over the batch and the heads.
    """

    rotary_mode: str = param(
        "half", Text(), "Pairs are of halves, or with interleave of neighbours."
    )

    modes = {"half": {}, "interleave": {"rotary_mode": "interleave"}}
    inputs = {
        "x": T("... tokens heads width", FLOATS),
        **dict.fromkeys(("cos", "sin"), T("... tokens 1 width", fill=_UNIT, shape_rule=None)),
    }
    outputs = {"y": T("... tokens heads width")}
    rows = "... tokens heads"
    kernel, oracle = kernels.rotary_mul, reference.rotary_mul
    sizes = {"tokens": 5, "heads": 3, "width": 64}
    work = Work(vector="3 * rows * tokens * heads * width")
    torch = TorchCall(
        "npu::npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', "
        "Tensor? rotate=None) -> Tensor",
        names={"input": "x", "r1": "cos", "r2": "sin"},
        gradient=("input", "r1", "r2"),
    )

    @property
    def rules(self) -> Rules:
        def shapes(call: Call) -> str:
            return f"x {list(call['x'].shape)} with tables {list(call['cos'].shape)}"

        def is_small(others: list[int]) -> bool:
            return (math.prod(others) if self.rotary_mode == "interleave" else max(others)) < 1000

        return [
            Require(
                "mode",
                "rotary_mode in ('half', 'interleave')",
                "The rotary_mode of npu_rotary_mul should be half or interleave.",
            ),
            Require("rank", "x.rank in (3, 4)", "View x as [batch, tokens, heads, width]."),
            Require("width", "width % 2 == 0 and width < 896", "Rotate only the rotary channels."),
            Require(
                "tables",
                "cos.shape == sin.shape and dim(cos, -1) == width "
                "and broadcasts(cos.shape, x.shape)",
                "Give both tables the rank and the full width of x, as in [1, tokens, 1, width].",
            ),
            require(
                "rotary-mul.broadcast",
                "tables with a row for each token, and with interleave none for batches or heads",
                lambda call: not self._batches_and_heads(call) and shapes(call),
                "Count all tokens along one axis, and give the tables that axis alone.",
                status=aclnn.INVALID,
            ),
            require(
                "rotary-mul.batch-and-heads",
                "a batch and heads that are each below 1000, or with interleave their product",
                lambda call: not any(map(is_small, self._batches_and_heads(call))) and shapes(call),
                "Fold the batch into the tokens.",
                status=aclnn.INVALID,
            ),
        ]

    def _batches_and_heads(self, call: Call) -> list[list[int]]:
        """For each axis that can be the tokens', the other extents. No layout is ever stated."""
        x, table = call["x"].shape[:-1], call["cos"].shape[:-1]
        return [
            [*x[:axis], *x[axis + 1 :]]
            for axis, tokens in enumerate(x)
            if table[axis] == tokens and (self.rotary_mode == "half" or math.prod(table) == tokens)
        ]


@register
class ApplyRotaryPosEmb(Rowwise):
    """Rotates query and key in place, pairing halves. In float16 each product is rounded."""

    layout: str = param("BSND", Text(), "BSND, or TND without the batch.")
    rotary_mode: str = param("half", Text(), "Only half is modelled.")

    modes = {"batched": {}, "packed": {"layout": "TND"}}
    kernel, oracle = kernels.rotate_in_steps, reference.apply_rotary
    sizes = {"batch": 2, "tokens": 3, "heads": 4, "kv_heads": 2}
    work = Work(vector="3 * batch * tokens * (heads + kv_heads) * 128")
    torch = TorchCall(
        "npu::npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, "
        "str layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)"
    )

    @property
    def rows(self) -> str:  # type: ignore[override]
        return "tokens" if self.layout == "TND" else "batch tokens"

    @property
    def inputs(self) -> Tensors:
        table = T(f"{self.rows} 1 128", fill=_UNIT)
        query, key = T(f"{self.rows} heads 128", FLOATS), T(f"{self.rows} kv_heads 128")
        return {"query": query, "key": key, "cos": table, "sin": table}

    @property
    def outputs(self) -> Tensors:
        return {f"{x}Out": T(self.inputs[x].axes, in_place=x) for x in ("query", "key")}

    @property
    def rules(self) -> Rules:
        lacking = {"layout": ("SBND", "BNSD"), "rotary_mode": ("interleave", "quarter")}
        return [
            *later(self.prefix, self, **lacking),
            Require("layout", "layout in ('BSND', 'TND')", "Pass the layout that query has."),
            Require("mode", "rotary_mode == 'half'", "Leave it out."),
        ]

    def known_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        return {"batch": 1} if self.layout == "TND" else {}
