"""MlaPreprocess's parameters, its fixed widths, and what descriptors say about a launch."""

from collections.abc import Iterable
from dataclasses import dataclass

from sim_npu.gate import Call, Rule
from sim_npu.ops.define.conditions import Require, at_creation
from sim_npu.ops.define.params import Bool, Choice, Float, Int, param, reserved
from sim_npu.ops.define.protocol import Operator, reserved_rule
from sim_npu.ops.widths import FIXED_HIDDEN, LATENT, ROPE
from sim_npu.tensor import DType

NZ_BLOCK = 128
MAX_TOKENS = 1024


class CacheMode(Choice):
    KVCACHE = 0
    KROPE_CTKV = 1
    INT8_NZCACHE = 2
    NZCACHE = 3


class QuantMode(Choice):
    PER_TENSOR_QUANT_ASYMM = 0
    PER_TOKEN_QUANT_SYMM = 1
    PER_TOKEN_QUANT_ASYMM = 2
    UNQUANT = 3


_IGNORED = "Never validated, and ignored."
_UINT32 = Int(signed=False)


@dataclass(frozen=True, kw_only=True)
class PreprocessParams(Operator):
    wdq_dim: int = param(0, _UINT32, _IGNORED)
    q_rope_dim: int = param(0, _UINT32, _IGNORED)
    k_rope_dim: int = param(0, _UINT32, _IGNORED)
    epsilon: float = param(
        1e-5, Float(), "Of the RMS norms on the general route. The fixed route always uses 1e-6."
    )
    q_rotary_coeff: int = param(2, Int(), _IGNORED)
    k_rotary_coeff: int = param(2, Int(), _IGNORED)
    transpose_wdq: bool = param(True, Bool(), _IGNORED)
    transpose_wuq: bool = param(True, Bool(), _IGNORED)
    transpose_wuk: bool = param(True, Bool(), _IGNORED)
    cache_mode: int | str = param(
        CacheMode.KVCACHE,
        Int(8, signed=False, choices=CacheMode),
        "One fused cache, or the latent and the rotary key apart: ND, int8 NZ or NZ.",
    )
    quant_mode: int | str = param(
        QuantMode.PER_TENSOR_QUANT_ASYMM,
        Int(16, signed=False, choices=QuantMode),
        "How activations become int8: by a given scale and offset, or by each token's maximum.",
    )
    rsv: tuple[int, ...] = reserved()

    @property
    def fused(self) -> bool:
        return self.cache_mode == CacheMode.KVCACHE

    @property
    def nz(self) -> bool:
        return self.cache_mode in (CacheMode.INT8_NZCACHE, CacheMode.NZCACHE)

    @property
    def int8_cache(self) -> bool:
        return self.cache_mode == CacheMode.INT8_NZCACHE

    @property
    def per_token(self) -> bool:
        return self.quant_mode == QuantMode.PER_TOKEN_QUANT_SYMM

    @property
    def query_width(self) -> int:
        """The last extent of qOut0, which is also the width of a token in kvCache."""
        return LATENT + ROPE if self.fused else LATENT

    def creation_rules(self) -> Iterable[Rule]:
        modes = Require("cache-mode", "cache_mode <= 3", f"Use one of {Int(choices=CacheMode)}.")
        fix = "Use 0 or 1. For no quantisation, pass float weights with quantMode 0."
        quantises = Require("quant-mode", "quant_mode not in (2, 3)", fix)
        yield from at_creation("preprocess", self, modes, quantises)
        yield reserved_rule("preprocess.reserved", self.rsv)


def int8_weights(call: Call) -> bool:
    return call["wdqkv"].dtype is DType.INT8


def on_fixed_route(call: Call) -> bool:
    """Whether ATB's own kernel serves the launch, and not the toolkit's general operator."""
    return call.dim("input", 1) == FIXED_HIDDEN and int8_weights(call)
