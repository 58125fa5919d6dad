"""Rotary embeddings that are given each token's cosines and sines."""

from collections.abc import Mapping

from sim_npu.gate import Sizes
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

    The tables are as wide as x, and are broadcast over its other axes.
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
    rules = [
        Require(
            "mode",
            "rotary_mode in ('half', 'interleave')",
            "The rotary_mode of npu_rotary_mul should be half or interleave.",
        ),
        Require("rank", "x.rank in (3, 4)", "View x as [batch, tokens, heads, width]."),
        Require("width", "width % 2 == 0 and width < 896", "Rotate only the rotary channels."),
        Require(
            "tables",
            "cos.shape == sin.shape and dim(cos, -1) == width and broadcasts(cos.shape, x.shape)",
            "Give both tables the rank and the full width of x, as in [1, tokens, 1, width].",
        ),
    ]
    kernel, oracle = kernels.rotary_mul, reference.rotary_mul
    sizes = {"tokens": 5, "heads": 3, "width": 64}
    work = Work(vector="3 * rows * tokens * heads * width")
    torch = TorchCall(
        "npu::npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', "
        "Tensor? rotate=None) -> Tensor",
        names={"input": "x", "r1": "cos", "r2": "sin"},
        gradient=True,
    )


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
