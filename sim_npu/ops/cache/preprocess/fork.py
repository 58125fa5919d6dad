"""vLLM-Ascend's fork of MlaPreprocess, which takes addresses and checks next to nothing."""

import math
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes
from sim_npu.ops.cache.preprocess import launch, samples
from sim_npu.ops.cache.preprocess.checks import READING_CHECKS, check_scales, check_sizes
from sim_npu.ops.cache.preprocess.params import NZ_BLOCK, CacheMode, PreprocessParams
from sim_npu.ops.cache.slots import Cache, check_slots
from sim_npu.ops.define import ANY, Declared, Require, Rules, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.params import Bool, Text, param
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Writes
from sim_npu.ops.define.unmodelled import later
from sim_npu.ops.widths import FIXED_EPSILON
from sim_npu.reference.preprocess import preprocess_fork
from sim_npu.tensor import DType, nz_shape

NO_KERNEL = Check(
    "preprocess-fork.no-kernel",
    "error",
    "No kernel serves this combination of modes and dtype, so the device writes nothing.",
    "Pass per_tensor_quant_asymm and krope_ctkv. nzcache and the inner output need bf16.",
)
MISREAD = Check(
    "preprocess-fork.misread",
    "error",
    "A tensor that the kernel reads is missing, or has another dtype than the kernel assumes.",
    "The device checks neither. Pass the tensor that `sim-npu explain` lists.",
)
_CACHE_MODES = tuple(mode.name.lower() for mode in CacheMode)[1:]
_QUANT_MODES = ("per_tensor_quant_asymm", "per_token_quant_symm", "no_quant")
_STATIC = {"quant_mode": _QUANT_MODES[0]}
_CLOSE = Tolerance(0.01, "rms")
_UNCHECKED = (
    *("wdqkv", "deScale0", "gamma1", "beta1", "wuq", "deScale1", "gamma2", "cos", "sin", "wuk"),
    *("kvCache", "kvCacheRope", "slotmapping", "quantScale0", "quantOffset0", "bias0"),
    *("quantScale1", "quantOffset1", "bias1"),
)
_OPTIONAL = ("deScale", "beta", "cos", "sin", "quant", "bias")


@register
class MlaPreprocessFork(Declared):
    """MlaPreprocess's fixed route as vLLM-Ascend has it: without the first norm, and of any size.

    Heads and their widths come from wuk, the query's rank from gamma1, and the rotary width from
    kvCacheRope. Without cos and sin nothing is rotated. Shapes and dtypes are those of
    MlaPreprocess; the device checks none, so a wrong one is a finding.
    """

    cache_mode: str = param("krope_ctkv", Text(), ", ".join(_CACHE_MODES) + ".")
    quant_mode: str = param(_QUANT_MODES[1], Text(), "Only per_tensor_quant_asymm has a kernel.")
    enable_inner_out: bool = param(False, Bool(), "Also gives the normalised, compressed query.")

    dialect, prefix, modes = ATB, "preprocess-fork", {"static": _STATIC}
    checks = (NO_KERNEL, MISREAD, *READING_CHECKS)
    inputs = {
        "input": T("tokens hidden"),
        **{name: T(dtype=ANY, optional=name.startswith(_OPTIONAL)) for name in _UNCHECKED},
    }
    sizes = {"tokens": 5, "heads": 2, "hidden": 256}
    work = Work(
        kind="matmul", cube="2 * tokens * (down * hidden + up * rank + heads * plain * latent)"
    )

    @property
    def outputs(self) -> Tensors:
        def rows(axes: str) -> T:
            return T(f"tokens {axes}", rows_from=("input",), tolerance=_CLOSE)

        return {
            "qOut0": rows("heads latent"),
            "kvCacheOut0": T(dtype="input", in_place="kvCache", tolerance=_CLOSE),
            "qOut1": rows("heads rotary"),
            "kvCacheOut1": T(dtype="input", in_place="kvCacheRope", tolerance=_CLOSE),
            **({"innerOut": rows("rank")} if self.enable_inner_out else {}),
        }

    @property
    def rules(self) -> Rules:
        return [
            Require("cache-mode", f"cache_mode in {_CACHE_MODES}", "Pass one of those."),
            Require("quant-mode", f"quant_mode in {_QUANT_MODES}", "Pass one of those."),
            *later(self.prefix, self, quant_mode=("no_quant",)),
            Require("tokens", "tokens <= 1024", "Split the batch into several launches."),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        heads, plain, latent = (*shapes["wuk"], 1, 1)[:3]
        rank, rotary = shapes["gamma1"][0], shapes["kvCacheRope"][-1]
        sizes = {"heads": heads, "plain": plain, "latent": latent, "rank": rank, "rotary": rotary}
        return sizes | {"down": latent + rotary + rank, "up": heads * (plain + rotary)}

    def _reads(self, call: Call, n: SimpleNamespace) -> dict[str, tuple[DType, tuple[int, ...]]]:
        half = call["input"].dtype
        descale = DType.INT64 if half is DType.FLOAT16 else DType.FLOAT
        reads = {
            **dict.fromkeys(("gamma1", "beta1"), (half, (n.rank,))),
            "gamma2": (half, (n.latent,)),
            "wuk": (half, (n.heads, n.plain, n.latent)),
            "slotmapping": (DType.INT32, (n.tokens,)),
            **{slot: (half, call[slot].shape) for slot in ("kvCache", "kvCacheRope")},
        }
        if "cos" in call or "sin" in call:
            reads |= dict.fromkeys(("cos", "sin"), (half, (n.tokens, n.rotary)))
        for k, (weight, *shape) in enumerate([("wdqkv", n.down, n.hidden), ("wuq", n.up, n.rank)]):
            reads[weight] = DType.INT8, nz_shape(tuple(shape), DType.INT8)
            reads |= {f"deScale{k}": (descale, (shape[0],)), f"bias{k}": (DType.INT32, (shape[0],))}
            reads |= {f"quantScale{k}": (half, (1,)), f"quantOffset{k}": (DType.INT8, (1,))}
        return reads

    def _plan(self, call: Call, plan: Sizes) -> launch.Plan:
        reads = self._reads(call, SimpleNamespace(**plan))
        return launch.Plan({slot: shape for slot, (_, shape) in reads.items()}, FIXED_EPSILON)

    def _caches(self, call: Call, plan: Sizes) -> Iterator[Cache]:
        nz = self.cache_mode == "nzcache"
        for slot, width in (("kvCacheOut0", plan["latent"]), ("kvCacheOut1", plan["rotary"])):
            rows = call[slot].numel // width
            size = NZ_BLOCK if nz else math.gcd(call.dim(slot, 1), rows) or 1
            yield Cache(slot, rows // size, size, width, call["input"].dtype.numpy, nz)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        half = call["input"].dtype
        simplest = self.cache_mode == "krope_ctkv" and not self.enable_inner_out
        served = simplest or (half is DType.BF16 and self.cache_mode != "int8_nzcache")
        if not served or self.quant_mode != _QUANT_MODES[0]:
            inner = " and the inner output" * self.enable_inner_out
            yield NO_KERNEL.found(call, f"has {half}, {self.quant_mode}, {self.cache_mode}{inner}")
        for slot, (dtype, _) in self._reads(call, SimpleNamespace(**plan)).items():
            if slot not in call or call[slot].dtype is not dtype:
                got = call[slot].dtype if slot in call else "nothing"
                yield MISREAD.found(call, f"{call.label(slot)}: expected {dtype}, got {got}")
        if plan["rotary"] % 16 or plan["latent"] % 16:
            yield MISREAD.found(call, f"has widths of {plan['latent']} and {plan['rotary']}")
        yield from check_sizes(call, self._plan(call, plan))
        yield from check_scales(call, self._plan(call, plan))
        capacity = min(cache.capacity for cache in self._caches(call, plan))
        yield from check_slots(call, "slotmapping", _slots(call), capacity)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        shape, half = (plan["tokens"], plan["rotary"]), call["input"].dtype.numpy
        cos, sin = (
            call.data(slot, shape) if slot in call else np.full(shape, still, half)
            for slot, still in (("cos", 1), ("sin", 0))
        )
        q, q_rope, *rows, inner = launch.run(call, self._plan(call, plan), cos, sin)
        latent, key = (
            cache.write(_slots(call), each, taint(call, "input"))
            for cache, each in zip(self._caches(call, plan), rows, strict=True)
        )
        return dict(zip(self.outputs, (q, latent, q_rope, key, inner), strict=False))

    def cost(self, call: Call, plan: Sizes) -> Cost:
        moved = sum(desc.nbytes for slot, desc in call.descs.items() if "kvCache" not in slot)
        return Cost(self.work.flops(plan), moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = samples.sample(PreprocessParams(cache_mode="krope_ctkv"), rng, dtype, **vars(size))
        return {name: arrays[name] for name in self.inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return preprocess_fork(inputs, nz=self.cache_mode == "nzcache")[: len(self.outputs)]


def _slots(call: Call) -> np.ndarray:
    return call.array("slotmapping", (call.dim("input", 0),))
