"""The slots of fused infer attention, and the rules that their descriptors decide."""

from collections.abc import Callable, Iterator
from functools import partial

from sim_npu.gate import Call, Rule, Signature, Slot, aclnn
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused import int8_cache, lengths
from sim_npu.ops.attention.fused.layouts import CACHE_AXES
from sim_npu.ops.attention.fused.params import (
    CACHE_SCALES,
    INT8_MODES,
    KEYS,
    KV_LENGTHS,
    LATENT,
    MASK_SIZE,
    Q_LENGTHS,
    ROPE,
    SCALES,
    FusedParams,
    has_int8_cache,
    is_int8,
    rule,
)
from sim_npu.ops.attention.fused.widths import grouped_rules, width_rules
from sim_npu.tensor import DType, TensorDesc, nz_strip

_MAX_BLOCK_SIZE = 1024
_each = partial(aclnn.each, status=aclnn.TILING)


def signature(p: FusedParams) -> Signature:
    layout = p.layout
    own = f"[{', '.join(layout.axes)}]"
    keys = f"{own} or, paged, [P, S, N * D], [P, N, S, D] or NZ [P, N, D / c, S, c]"
    counts = "[B], cumulative" if layout.packed else "[B] or [1]"
    inputs = (
        Slot("query", own, None),
        Slot("key", keys, None),
        Slot("value", "like key", None),
        Slot("queryRope", f"like query, with D = {ROPE}", None, optional=True),
        Slot("keyRope", f"like key, with D = {ROPE}", None, optional=True),
        Slot("attenMask", "[2048, 2048]" if p.compressed else "[B, Sq, Sk]", None, optional=True),
        Slot(Q_LENGTHS, counts, None, host=True, optional=True),
        Slot(KV_LENGTHS, counts + " unless paged" * layout.packed, None, host=True, optional=True),
        Slot("blockTable", "[B, pages]", None, optional=True),
        Slot(SCALES[0], "like query, without D", None, optional=True),
        *(
            Slot(name, "[1] or, beside a half query, [N, 1, D]", None, optional=True)
            for name in CACHE_SCALES
        ),
        *[Slot("learnableSink", "[N]", None)] * p.has_sink,
    )
    outputs = (
        Slot("attentionOut", f"[{', '.join(layout.out_axes)}]", None),
        Slot("softmaxLse", f"[{', '.join(layout.lse_axes[:-1])}, 1]", None),
    )
    rules = (
        *rank_rules(p),
        int8_cache.modelled(p),
        *_dtype_rules(),
        *_shape_rules(p),
        *int8_cache.rules(p),
        *width_rules(p),
        *_int8_rules(p),
        *_paging_rules(p),
        _mask_rule(p),
        *grouped_rules(p),
        *lengths.rules(p),
        aclnn.as_inferred("fused-attention.outputs", p.infer),
    )
    return Signature(p.name, inputs, outputs[: 1 + p.softmax_lse_flag], rules, table=({},))


def rank_rules(p: FusedParams) -> Iterator[Rule]:
    """All that must hold for shapes to be inferred."""
    axes = p.layout.axes

    def got(call: Call, desc: TensorDesc, paged: bool = False) -> Problem:
        ranks = CACHE_AXES if paged and "blockTable" in call else (len(axes),)
        return desc.rank not in ranks and f"{list(desc.shape)}"

    fix = "Reshape it, or pass the layout that it has."
    yield aclnn.each("fused-attention.query-rank", ["query"], f"the axes {axes}", got, fix)
    text = f"rank 3, 4 or 5 with a block table, and otherwise the axes {axes}"
    fix = "Give unpaged values the query's layout, and a cache its block table."
    yield aclnn.each("fused-attention.value-rank", ["value"], text, partial(got, paged=True), fix)


def _dtype_rules() -> Iterator[Rule]:
    def unlike_query(call: Call, desc: TensorDesc) -> Problem:
        dtype = call["query"].dtype
        wanted = DType.INT8 if has_int8_cache(call) else dtype
        return desc.dtype != wanted and f"{desc.dtype} for a {dtype} query"

    def bad_rope(call: Call, desc: TensorDesc) -> Problem:
        wanted = DType.BF16 if is_int8(call) else call["query"].dtype
        return desc.dtype != wanted and f"{desc.dtype}"

    def none_of(*dtypes: str) -> Callable[[Call, TensorDesc], Problem]:
        return lambda _, desc: not desc.has_dtype(*dtypes) and f"{desc.dtype}"

    text, got = "a float16, bf16 or int8 query", none_of("float16", "bf16", "int8")
    yield _each("fused-attention.dtypes", ["query"], text, got, "Cast it.")
    text = "keys and values of the query's dtype or, with their scales, both int8"
    yield _each("fused-attention.dtypes", KEYS[:2], text, unlike_query, "Cast it.")
    text = "RoPE in the query's dtype, or in bf16 beside int8"
    yield _each("fused-attention.rope-dtype", ["queryRope", "keyRope"], text, bad_rope, "Cast it.")
    text, got = "a bool, int8 or uint8 mask", none_of("bool", "int8", "uint8")
    fix = "This mask is not added to the scores: pass True where a key is hidden."
    yield _each("fused-attention.mask-dtype", ["attenMask"], text, got, fix)
    slots, text = ("blockTable", Q_LENGTHS, KV_LENGTHS), "int32 tables and lengths"
    yield _each("fused-attention.index-dtype", slots, text, none_of("int32"), "Cast it.")


def _shape_rules(p: FusedParams) -> Iterator[Rule]:
    def unpaired(call: Call) -> Problem:
        return ("queryRope" in call) != ("keyRope" in call) and "only one"

    fix = "Pass both, or concatenate the rotary parts to query and key."
    yield rule("rope-pair", None, "both queryRope and keyRope, or neither", unpaired, fix)

    def beside(slot: str, partner: str, width: int | None, call: Call) -> Problem:
        if slot not in call:
            return None
        if fits := call[slot].rank == call[partner].rank:
            mine, theirs = p.extents(call, slot), p.extents(call, partner)
            fits = mine[:3] == theirs[:3] and width in (None, mine.width)
        return not fits and f"{list(call[slot].shape)} beside {list(call[partner].shape)}"

    def bad_heads(slot: str) -> Callable[[Call], Problem]:
        return lambda call: (
            p.extents(call, slot).heads != p.heads(slot)
            and f"{list(call[slot].shape)}, read as {p.axes(call, slot)}, for {p.heads(slot)}"
        )

    fix = "Pass the number that it has, or the layout that it is in."
    yield rule("query-heads", "query", "numHeads heads", bad_heads("query"), fix)
    fix = "A latent cache has one head: pass numKeyValueHeads 1, and view it as [P, 1, S, D]."
    yield rule("value-heads", "value", "numKeyValueHeads heads", bad_heads("value"), fix)
    text, fix = "the value's shape but for D", "Give key and value the same tokens and heads."
    yield rule("key-shape", "key", text, partial(beside, "key", "value", None), fix)

    def unlike_query(call: Call) -> Problem:
        query, key = p.extents(call, "query"), p.extents(call, "key")
        wrong = query.width != key.width or ("blockTable" not in call and query.batch != key.batch)
        return wrong and f"{list(call['key'].shape)} for {list(call['query'].shape)}"

    text, fix = "the query's D and, unpaged, its B", "Split off the rotary part of both or neither."
    yield rule("key-width", "key", text, unlike_query, fix)
    for slot in ("query", "key"):
        text, fix = f"the {slot}'s shape with D = {ROPE}", f"View it as you view the {slot}."
        yield rule(
            f"{slot}-rope", f"{slot}Rope", text, partial(beside, f"{slot}Rope", slot, ROPE), fix
        )

    def bad_strips(_: Call, desc: TensorDesc) -> Problem:
        return desc.rank == 5 and desc.shape[4] != nz_strip(desc.dtype) and f"{list(desc.shape)}"

    text = "NZ strips of 16 elements, or of 32 in int8"
    fix = "View the cache as [P, N, D / c, S, c]."
    yield _each("fused-attention.nz-strips", KEYS, text, bad_strips, fix)


def _int8_rules(p: FusedParams) -> Iterator[Rule]:
    def unfit(call: Call) -> Problem:
        modes = p.query_quant_mode, p.key_quant_mode, p.value_quant_mode
        width = p.extents(call, "query").width
        return is_int8(call) and (
            ("queryRope" not in call and "no RoPE")
            or (width != LATENT and f"D = {width}")
            or (call["key"].rank != 5 and f"the key {list(call['key'].shape)}")
            or (p.layout.axes == "BNSD" and p.layout.name)
            or (modes != INT8_MODES and f"quant modes {modes}")
        )

    text = f"with int8, D = {LATENT}, RoPE, an NZ cache, no BNSD and quant modes {INT8_MODES}"
    yield rule("int8", None, text, unfit, "Change that, or attend in bf16.")

    def bad_scale(call: Call) -> Problem:
        if not is_int8(call):
            return SCALES[0] in call and f"{SCALES[0]} for a {call['query'].dtype} query"
        each = p.extents(call, "query")._replace(width=1).shape(p.layout.axes)
        each = each if p.layout.axes == "BSH" else each[:-1]
        for slot, shape in zip(SCALES, (each, (1,), (1,)), strict=True):
            if (call[slot].dtype, call[slot].shape) != (DType.FLOAT, shape):
                got = f"({call[slot]})" if slot in call else "nothing"
                return f"{got} for {slot}, which should be {list(shape)}"
        return None

    text = "three float32 scales with int8, and no query scale otherwise"
    fix = "The query has one for each token and head, and key and value have one each."
    yield rule("int8-scales", None, text, bad_scale, fix)


def _paging_rules(p: FusedParams) -> Iterator[Rule]:
    def bad_rank(_: Call, desc: TensorDesc) -> Problem:
        return desc.rank != 2 and f"{list(desc.shape)}"

    text, fix = "a block table [B, pages]", "Give each request a row."
    yield _each("fused-attention.table-rank", ["blockTable"], text, bad_rank, fix)

    def heads_first(call: Call) -> Problem:
        """The manual makes no exception for latents, but context-parallel decode has them so."""
        fits = p.latent(call) or p.layout.axes not in ("BSH", "BSND")
        return "blockTable" in call and call["key"].rank == 4 and not fits and p.layout.name

    text = "a BNSD or TND query beside a cache [P, N, S, D], unless that holds latents"
    yield rule("cache-layout", "key", text, heads_first, "Pass a cache [P, S, N * D].")

    def bad_size(call: Call) -> Problem:
        size = p.extents(call, "key").rows
        wrong = size != p.block_size or size % nz_strip(call["key"].dtype) or size > _MAX_BLOCK_SIZE
        return "blockTable" in call and bool(wrong) and f"{p.block_size} for pages of {size}"

    text = f"the cache's page size as blockSize: a multiple of 16 (int8: 32) to {_MAX_BLOCK_SIZE}"
    yield rule("block-size", None, text, bad_size, "Use pages of 128 tokens, and pass that.")


def _mask_rule(p: FusedParams) -> Rule:
    def bad_rank(call: Call) -> Problem:
        mask = call["attenMask"]
        if "attenMask" not in call:
            return bool(p.sparse_mode) and "none in sparse mode 1"
        fits = mask.rank in (3, 3 if p.layout.packed else 2) or mask.shape[1:-2] == (1,)
        return not fits and f"{list(mask.shape)}"

    if not p.compressed:
        text = "a mask [B, Sq, Sk] or [B, 1, Sq, Sk] in sparse modes 0 and 1"
        text += "" if p.layout.packed else ", or [Sq, Sk], or [B, Sk] for one query"
        fix = "Add a batch axis or, for the causal triangle, pass sparseMode 3."
        return rule("mask-rank", "attenMask", text, bad_rank, fix)

    def not_compressed(call: Call) -> Problem:
        mask = call["attenMask"]
        fits = mask.shape[-2:] == (MASK_SIZE, MASK_SIZE) and mask.numel == MASK_SIZE**2
        return not fits and (f"{list(mask.shape)}" if "attenMask" in call else "none")

    text = f"a [{MASK_SIZE}, {MASK_SIZE}] mask in sparse modes 2 to 4, whatever the lengths"
    fix = f"Pass triu(ones({MASK_SIZE}, {MASK_SIZE}), 1) as bool or int8."
    return rule("compressed-mask", "attenMask", text, not_compressed, fix)
