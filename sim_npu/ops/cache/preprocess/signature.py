"""MlaPreprocess's slots, dtype table and descriptor rules."""

import re
from collections.abc import Iterator
from dataclasses import replace

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, ranks, require, shaped, shapes
from sim_npu.gate.rules import DIM
from sim_npu.gate.signature import Combination
from sim_npu.ops.cache.preprocess.params import (
    MAX_TOKENS,
    NZ_BLOCK,
    PreprocessParams,
    QuantMode,
    on_fixed_route,
)
from sim_npu.ops.widths import COMPRESSED, HEAD, LATENT, QUERY_RANK, ROPE
from sim_npu.tensor import DType, Format

_NZ = Format.FRACTAL_NZ
_INFERRED = "Allocate the outputs from the descriptors that infer_shape returns."


def signature(p: PreprocessParams) -> Signature:
    packed = DType.FLOAT if p.per_token else DType.INT64
    table: tuple[Combination, ...] = tuple(
        {"half": half, "weight": weight, "wukFormat": format, "deScale": descale}
        for half, descale in ((DType.FLOAT16, packed), (DType.BF16, DType.FLOAT))
        for weight in (DType.INT8, half)
        for format in (Format.ND, _NZ)
    )
    rules = (*_input_rules(p), *_output_rules(p))
    return Signature(p.name, tuple(_inputs(p)), tuple(_outputs(p)), rules, table)


def _projection(
    p: PreprocessParams, k: int, weight: str, rows: str, columns: str
) -> Iterator[Slot]:
    spare = p.per_token  # Each token brings its own scale, and there is no offset to fold in.
    yield Slot(f"gamma{k}", f"[{columns}]")
    yield Slot(f"beta{k}", f"[{columns}]")
    yield Slot(f"quantScale{k}", "[1]", DType.FLOAT16 if spare else "half", optional=spare)
    yield Slot(f"quantOffset{k}", "[1]", DType.FLOAT16 if spare else DType.INT8, optional=spare)
    yield Slot(weight, f"NZ of [{rows}, {columns}]", "weight", _NZ)
    yield Slot(f"deScale{k}", f"[{rows}]", "deScale")
    yield Slot(f"bias{k}", f"[{rows}]", "half" if spare else DType.INT32, optional=spare)


def _caches(p: PreprocessParams) -> tuple[Slot, Slot]:
    if not p.nz:
        return (
            Slot("kvCache", f"[blocks, block size, 1, {p.query_width}]"),
            Slot("kvCacheRope", "[blocks, block size, 1, 64]", optional=p.fused or p.per_token),
        )
    rope = Slot("kvCacheRope", "[blocks, 4, 128, 16]", format=_NZ)
    if p.int8_cache:
        return Slot("kvCache", "[blocks, 16, 128, 32]", DType.INT8, _NZ), rope
    return Slot("kvCache", "[blocks, 32, 128, 16]", format=_NZ), rope


def _inputs(p: PreprocessParams) -> Iterator[Slot]:
    yield Slot("input", "[tokens, hidden]")
    yield from _projection(p, 0, "wdqkv", "2112", "hidden")
    yield from _projection(p, 1, "wuq", "192 * heads", "1536")
    yield Slot("gamma2", "[512]")
    yield Slot("cos", "[tokens, 64]")
    yield Slot("sin", "[tokens, 64]")
    yield Slot("wuk", "[heads, 128, 512], or NZ [heads, 32, 128, 16]", format="wukFormat")
    yield from _caches(p)
    yield Slot("slotmapping", "[tokens]", DType.INT32)
    for name, shape in (("ctkvScale", "[1]"), ("qNopeScale", "[heads]")):
        yield Slot(name, shape, DType.FLOAT16 if p.per_token else "half", optional=not p.int8_cache)


def _outputs(p: PreprocessParams) -> Iterator[Slot]:
    latent, rope = _caches(p)
    rotated = ("input", "cos", "sin")
    yield Slot(
        "qOut0",
        f"[tokens, heads, {p.query_width}]",
        latent.dtype,
        rows_from=rotated if p.fused else ("input",),
    )
    yield replace(latent, name="kvCacheOut0", in_place="kvCache")
    if not p.fused:
        yield Slot("qOut1", "[tokens, heads, 64]", rows_from=rotated)
        yield replace(rope, name="kvCacheOut1", in_place="kvCacheRope", optional=False)


def _input_rules(p: PreprocessParams) -> Iterator[Rule]:
    yield require(
        "preprocess.tokens",
        f"at most {MAX_TOKENS} tokens",
        lambda call: (tokens := call.dim("input", 0)) > MAX_TOKENS and str(tokens),
        "Split the batch into several launches.",
        status=DIM,
        slot="input",
    )
    axis, sizes = (2, {NZ_BLOCK}) if p.nz else (1, {*range(1, 129), 256})
    yield require(
        "preprocess.block-size",
        f"a block size (dim {axis}) of {NZ_BLOCK if p.nz else '1 to 128, or 256'}",
        lambda call: call.dim("kvCache", axis) not in sizes and str(list(call["kvCache"].shape)),
        "Allocate the cache in blocks of 128 tokens.",
        status=DIM,
        slot="kvCache",
    )
    if p.quant_mode != QuantMode.PER_TENSOR_QUANT_ASYMM:
        yield require(
            "preprocess.general-route",
            "a hidden size of 7168 and int8 weights, since quantMode is not 0",
            lambda call: (
                not on_fixed_route(call)
                and f"{call.dim('input', 1)} and {call['wdqkv'].dtype} weights"
            ),
            "Other sizes and float weights take quantMode 0.",
        )
    yield ranks("preprocess.input-rank", "Flatten it to [tokens, hidden].", input=2)
    yield require(
        "preprocess.hidden-size",
        "a hidden size from 2048 to 8192",
        lambda call: not 2048 <= (hidden := call.dim("input", 1)) <= 8192 and str(hidden),
        "For other sizes, build the projections from single operators.",
        status=DIM,
        slot="input",
    )
    for slot in ("gamma0", "beta0"):
        yield from _exactly(slot, "hidden")
    for slot in ("quantScale0", "quantOffset0"):
        yield from _exactly(slot, 1)
    yield from _exactly("deScale0", COMPRESSED)
    for slot in ("gamma1", "beta1"):
        yield from _exactly(slot, QUERY_RANK)
    for slot in ("quantScale1", "quantOffset1"):
        yield from _exactly(slot, 1)
    yield from _exactly("deScale1", "192 * heads")
    yield from _exactly("gamma2", LATENT)
    for slot in ("cos", "sin"):
        yield from _exactly(slot, "tokens", ROPE)
    yield from _exactly("slotmapping", "tokens")


def _extents(call: Call, axes: tuple[int | str, ...]) -> list[int]:
    named = {
        "tokens": call.dim("input", 0),
        "hidden": call.dim("input", 1),
        "heads": call.dim("wuk", 0),
        "192 * heads": HEAD * call.dim("wuk", 0),
        "blocks": call.dim("kvCache", 0),
        "block size": call.dim("kvCache", 1),
    }
    return [named[axis] if isinstance(axis, str) else axis for axis in axes]


def _stem(slot: str) -> str:
    return "preprocess." + re.sub("[A-Z]", lambda capital: f"-{capital[0].lower()}", slot)


def _shape(slot: str, axes: tuple[int | str, ...], fix: str, stage: Stage) -> Rule:
    name, spelled = f"{_stem(slot)}-shape", list(map(str, axes))
    if all(isinstance(axis, int) for axis in axes):
        return shapes(name, fix, status=DIM, stage=stage, **{slot: " ".join(spelled)})
    text = f"the shape [{', '.join(spelled)}]"
    return shaped(name, slot, text, lambda call: _extents(call, axes), fix, stage=stage)


def _exactly(slot: str, *axes: int | str) -> Iterator[Rule]:
    """The rank and then the extents of an input. Only rank 0 escapes: a shape of [0] does not."""
    fix = "Tokens and hidden come from input, and heads from wuk."
    if slot.startswith("quant"):
        fix = "Give one value for the whole tensor; where it is optional, Tensor() omits it."
    elif all(isinstance(axis, int) for axis in axes):
        fix = "The operator has DeepSeek-V3's widths built in."
    rank = ranks(f"{_stem(slot)}-rank", "Reshape it.", **{slot: len(axes)})  # type: ignore[arg-type]
    yield _unless_absent(slot, rank)
    yield _unless_absent(slot, _shape(slot, axes, fix, Stage.DESCRIPTORS))


def _unless_absent(slot: str, rule: Rule) -> Rule:
    return replace(rule, problem=lambda call: rule.problem(call) if call[slot].rank else None)


def _output_rules(p: PreprocessParams) -> Iterator[Rule]:
    if p.nz:
        return
    outputs: dict[str, tuple[int | str, ...]] = {
        "qOut0": ("tokens", "heads", p.query_width),
        "kvCacheOut0": ("blocks", "block size", 1, LATENT),
    }
    if not p.fused:
        outputs["qOut1"] = ("tokens", "heads", ROPE)
        outputs["kvCacheOut1"] = ("blocks", "block size", 1, ROPE)
    wanted = {slot: len(axes) for slot, axes in outputs.items()}
    yield ranks("preprocess.output-rank", _INFERRED, stage=Stage.SETUP, **wanted)  # type: ignore[arg-type]
    for slot, axes in outputs.items():
        if p.fused and slot == "kvCacheOut0":
            yield shaped(
                "preprocess.cache-in-place",
                slot,
                "the shape of kvCache",
                lambda call: call["kvCache"].shape,
                "Pass kvCache itself as this output.",
                stage=Stage.SETUP,
            )
        else:
            yield _shape(slot, axes, _INFERRED, Stage.SETUP)
