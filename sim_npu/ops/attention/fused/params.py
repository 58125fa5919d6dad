"""The parameters of fused infer attention, and what they make of its descriptors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from sim_npu.gate import Call, Rule, Stage, aclnn, by_shapes, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused.layouts import CACHE_AXES, Extents, Layout
from sim_npu.ops.define import HALVES, Bool, Float, Int, Operator, param
from sim_npu.ops.define.conditions import Require, at_creation
from sim_npu.tensor import DType, TensorDesc

UNLIMITED = 2**31 - 1
LATENT, HEAD_WIDTH, ROPE = 512, 128, 64
FULL, TOP_LEFT, CAUSAL, BAND = 1, 2, 3, 4
MASK_SIZE = 2048
INT8_MODES = (3, 0, 0)

Q_LENGTHS, KV_LENGTHS = "actualSeqLengths", "actualSeqLengthsKv"
KEYS = ("key", "value", "keyRope")
SCALES = ("dequantScaleQuery", "dequantScaleKey", "dequantScaleValue")
CACHE_SCALES = SCALES[1:]


@dataclass(frozen=True, kw_only=True)
class FusedParams(Operator):
    num_heads: int = param(1, Int(64), "Query heads.")
    num_key_value_heads: int = param(0, Int(64), "Key and value heads; 0 means numHeads.")
    scale: float = param(1.0, Float(), "Multiplies the scores.")
    input_layout: int = param(
        Layout.BSH, Int(choices=Layout), "The query's axes and, after the underscore, the output's."
    )
    sparse_mode: int = param(
        0,
        Int(64),
        "0 or 1: the mask decides. Causal from 2 the first key, 3 the last. 4: a window.",
    )
    pre_tokens: int = param(UNLIMITED, Int(64), "How far back a window reaches.")
    next_tokens: int = param(UNLIMITED, Int(64), "How far ahead a window reaches.")
    block_size: int = param(0, Int(64), "Tokens in a page, if there is a block table.")
    query_quant_mode: int = param(0, Int(64), "3 with int8: a scale for each token and head.")
    key_quant_mode: int = param(0, Int(64), "0 with int8: one scale, or one for each channel.")
    value_quant_mode: int = param(0, Int(64), "The same, for the values.")
    inner_precise: int = param(
        0, Int(64), "0 to 3, which compute the same here. An int8 cache needs 1."
    )
    softmax_lse_flag: bool = param(False, Bool(), "Whether to return the log-sum-exp too.")
    has_sink: bool = param(False, Bool(), "Whether the input learnableSink exists.")

    @property
    def compressed(self) -> bool:
        """Whether the mask is the causal triangle, whatever the lengths."""
        return self.sparse_mode >= TOP_LEFT

    def mask_shape(self, call: Call) -> tuple[int, ...]:
        """A mask of the caller's own, as `[requests, queries, keys]`."""
        first, *rest = call["attenMask"].shape
        if len(rest) > 1:
            return first, *rest[-2:]
        by_request = self.extents(call, "query")[:2] == (first, 1)
        return (first, 1, *rest) if by_request else (1, first, *rest)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.input_layout)

    def creation_rules(self) -> list[Rule]:
        invalid, tiling = (partial(Require, status=each) for each in (aclnn.INVALID, aclnn.TILING))
        groups = "num_key_value_heads >= 0 and num_heads % (num_key_value_heads or 1) == 0"
        modes = "Use 0 for no mask or your own, 3 for causal attention and 4 for a window."
        return at_creation(
            "fused-attention",
            self,
            invalid("layout", "0 <= input_layout <= 13", f"Use one of {Int(choices=Layout)}."),
            invalid("head-count", "num_heads > 0", "Pass the query's number of heads."),
            tiling("head-groups", groups, "Pass 1 for a latent cache, or 0 for the query's."),
            tiling("sparse-mode", "sparse_mode in (0, 1, 2, 3, 4, 9)", modes),
            tiling("inner-precise", "0 <= inner_precise <= 3", "Leave it out."),
        )

    def axes(self, call: Call, slot: str) -> str:
        """The axes of a query-like or key-like input whose rank has been checked."""
        paged = slot in KEYS and "blockTable" in call
        return CACHE_AXES[call[slot].rank] if paged else self.layout.axes

    def heads(self, slot: str) -> int:
        return self.kv_heads if slot in KEYS else self.num_heads

    def extents(self, call: Call, slot: str) -> Extents:
        if slot not in (known := self._extents(call)):
            known[slot] = Extents.of(call[slot].shape, self.axes(call, slot), self.heads(slot))
        return known[slot]

    def widths(self, call: Call) -> tuple[int, int]:
        """Those of the query and of the value, without rotary parts."""
        return self.extents(call, "query").width, self.extents(call, "value").width

    def latent(self, call: Call) -> bool:
        """Whether this is absorbed MLA."""
        return "queryRope" in call and self.extents(call, "query").width == LATENT

    @by_shapes
    def _extents(self, call: Call) -> dict[str, Extents]:
        """Filled on demand, since a slot has extents only once its rank has been checked."""
        return {}

    def infer(self, call: Call) -> list[TensorDesc]:
        """It looks only at the query, the value, the query's RoPE and the block table."""
        layout, dtype = self.layout, call["query"].dtype
        if is_int8(call) and "queryRope" in call:
            dtype = call["queryRope"].dtype
        size = self.extents(call, "query")._replace(
            heads=self.num_heads, width=self.extents(call, "value").width
        )
        out = TensorDesc(dtype, size.shape(layout.out_axes))
        lse = TensorDesc(DType.FLOAT, size._replace(width=1).shape(layout.lse_axes))
        return [out, lse] if self.softmax_lse_flag else [out]


def is_int8(call: Call) -> bool:
    return call["query"].dtype is DType.INT8


def has_int8_cache(call: Call) -> bool:
    """Whether a half-precision query attends int8 keys and values, which have scales."""
    scaled = any(slot in call for slot in CACHE_SCALES)
    return scaled and call["query"].dtype in HALVES and call["value"].dtype is DType.INT8


def rule(
    name: str,
    slot: str | None,
    text: str,
    got: Callable[[Call], Problem],
    fix: str,
    stage: Stage = Stage.DESCRIPTORS,
) -> Rule:
    """Nearly all of this operator's rules are its tiling's."""
    name = f"fused-attention.{name}"
    return require(name, text, got, fix, status=aclnn.TILING, stage=stage, slot=slot)
