"""The slots and rules of the paged modes: decode, spec, ring, and spec with ring."""

from collections.abc import Iterator

from sim_npu.errors import Status
from sim_npu.gate import Call, Rule, Signature, Slot, Stage, host_data, ranks, require, shapes
from sim_npu.gate.rules import DIM, INFERRED
from sim_npu.ops.attention.mla.params import BLOCK_SIZE, MaskType, MlaParams, Mode, batch_limit
from sim_npu.ops.attention.sequences import misfit_slices
from sim_npu.tensor import DType, Format

_CAUSAL_QUERY_SLOT = 7
"""Where setup looks for qSeqlen whenever there is a mask type, even one that has no mask slot."""


def signature(p: MlaParams) -> Signature:
    mode = p.mode
    masked = p.mask_type in (MaskType.SPEC, MaskType.MASK_FREE)
    checked = _has_table(p, mode, masked)
    latent = DType.INT8 if mode.int8 else "half"
    layout = Format.FRACTAL_NZ if mode.nz else Format.ND
    cache = "[N, 16, 128, 32]" if mode.int8 else "[N, 32, 128, 16]"
    inputs = [
        Slot("query", "[T, H, 512]", latent),
        Slot("queryRope", "[T, H, 64]"),
        Slot("kvCache", cache if mode.nz else "[N, 128, 1, 512]", latent, layout),
        Slot("kvCacheRope", "[N, 4, 128, 16]" if mode.nz else "[N, 128, 1, 64]", "half", layout),
        Slot("blockTables", "[B, any]", DType.INT32),
        Slot("contextLens", "[B]", DType.INT32, host=True),
    ]
    if p.mask_type == MaskType.SPEC:
        inputs.append(Slot("mask", "[T, max contextLens]"))
    if p.mask_type == MaskType.MASK_FREE:
        inputs.append(Slot("mask", "[125 + 2q, 128], or B such slabs"))
    if mode.spec:
        inputs.append(Slot("qSeqlen", "[B]", DType.INT32, host=True))
    if mode.int8:
        inputs += [Slot(name, "[H]", DType.FLOAT) for name in ("qkDescale", "pvDescale")]
    if mode.has_status:
        inputs.append(Slot("maskUseStatus", "[B]", DType.INT32, host=True, optional=checked))
    queries = ("query", "queryRope")
    outputs = [Slot("attenOut", "[T, H, 512]", rows_from=queries)]
    if mode.ring:
        lse = DType.FLOAT if mode.int8 else "half"
        outputs.append(Slot("lseOut", "[T, H, 1]", lse, rows_from=queries))
    rules = (*_shape_rules(p, mode), *_mode_rules(p, mode), *_host_rules(p, mode, inputs))
    return Signature(p.name, tuple(inputs), tuple(outputs), rules, checked=checked)


def _has_table(p: MlaParams, mode: Mode, masked: bool) -> bool:
    """Many modes lack an entry in ATB's dtype table, and are then not checked at all."""
    if not (mode.spec or mode.ring):
        return True
    if mode.int8:
        return mode.ring
    return not mode.nz and (masked or not mode.has_status)


def takes_per_token_path(p: MlaParams, most_queries: int) -> bool:
    """Whether the device runs its kernel that is causal by itself and never reads a mask."""
    return p.head_num == 128 or (p.mode.int8 and most_queries > 1)


def _shape_rules(p: MlaParams, mode: Mode) -> Iterator[Rule]:
    fix = "Tokens come first, without a batch axis; ND caches keep their head axis of 1."
    yield ranks(
        "mla.ranks",
        fix,
        query=3,
        queryRope=3,
        kvCache=4,
        kvCacheRope=4,
        blockTables=2,
        contextLens=1,
    )
    yield batch_limit("blockTables")
    if not (mode.spec or mode.ring):
        fix = 'Decode takes one token a sequence; for more, set calc_type="spec".'
        yield shapes("mla.one-token", fix, blockTables="B *", query="B * *")
    yield shapes("mla.lengths", "Give one length a sequence.", blockTables="B *", contextLens="B")
    fix, heads = "Both have the same tokens, and headNum heads.", p.head_num
    yield shapes("mla.query-shape", fix, query=f"T {heads} C", queryRope=f"T {heads} R")
    fix = "Fold the key up-projection into the query, and pass the rotary part separately."
    yield shapes("mla.widths", fix, query="* * 512", queryRope="* * 64")
    fix = f"Use blocks of {BLOCK_SIZE} tokens, in the layout that cacheMode names."
    blocks = f"* * {BLOCK_SIZE} *" if mode.nz else f"* {BLOCK_SIZE} * *"
    yield shapes("mla.block-size", fix, kvCache=blocks)
    if mode.nz:
        yield from _nz_rules(32 if mode.int8 else 16)
    else:
        fix = "Keep the latent in kvCache and the rotary part in kvCacheRope, block for block."
        yield shapes("mla.cache-shape", fix, kvCache="N S 1 C", kvCacheRope="N S 1 R")


def _nz_rules(latent_strip: int) -> Iterator[Rule]:
    fix = "Convert both caches with sim_npu.tensor.cache_to_nz."
    yield shapes("mla.cache-shape", fix, kvCache=f"N * S {latent_strip}", kvCacheRope="N * S 16")

    def narrow(call: Call) -> str | None:
        for cache, query in (("kvCache", "query"), ("kvCacheRope", "queryRope")):
            if call.dim(cache, 1) * call.dim(cache, 3) != call.dim(query, 2):
                return f"{call.label(cache)} as {list(call[cache].shape)} for {call.dim(query, 2)}"
        return None

    text = "each cache's strips to add up to its query's width"
    yield require("mla.cache-strips", text, narrow, fix, status=DIM)


def _mode_rules(p: MlaParams, mode: Mode) -> Iterator[Rule]:
    if mode.spec:
        fix = "Give one query count a sequence."
        yield ranks("mla.query-lengths-rank", fix, qSeqlen=1)
        yield shapes("mla.query-lengths", fix, qSeqlen="B")
    if mode.has_status and (p.head_num == 128 or mode.int8):
        fix = "Give one status a sequence, or omit it with a tensor of rank 0."
        yield ranks("mla.status-rank", fix, maskUseStatus=(0, 1))
        yield shapes("mla.status-shape", fix, maskUseStatus="B |")
    if mode.int8 and mode.ring:
        fix, heads = "Give one descale a head.", f"{p.head_num}"
        yield ranks("mla.descale-rank", fix, qkDescale=1, pvDescale=1)
        yield shapes("mla.descale-shape", fix, qkDescale=heads, pvDescale=heads)
        fix, setup = INFERRED, Stage.SETUP
        yield ranks("mla.output-rank", fix, stage=setup, attenOut=3)
        yield shapes("mla.output-shape", fix, stage=setup, attenOut=f"T {heads} C")
        yield ranks("mla.lse-rank", fix, stage=setup, lseOut=3)
        yield shapes("mla.lse-shape", fix, stage=setup, lseOut=f"T {heads} 1")


def _host_rules(p: MlaParams, mode: Mode, inputs: list[Slot]) -> Iterator[Rule]:
    yield host_data("mla.host-lengths", "contextLens")
    if p.mask_type == MaskType.CAUSAL_MASK:
        shifted = inputs[_CAUSAL_QUERY_SLOT:]

        def fails(call: Call) -> str | None:
            if shifted and call.tensors[shifted[0].name].host is not None:
                return None
            return "causal_mask, with which setup looks for qSeqlen one slot too far"

        yield require(
            "mla.paged-causal",
            "a maskType that works in the spec modes",
            fails,
            'Use mask_type="spec" or "mask_free" with a causal mask.',
            status=Status.ERROR_INVALID_PARAM if shifted else Status.ERROR_OUT_OF_HOST_MEMORY,
            stage=Stage.HOST,
        )
    elif mode.spec:
        yield host_data("mla.host-query-lengths", "qSeqlen")
    if p.mask_type == MaskType.MASK_FREE and not mode.int8 and p.head_num != 128:
        text, fix = "one slab a sequence if its rank is 3", "Pass a mask of rank 2 to share it."
        got = misfit_slices("blockTables", 0)
        yield require("mla.mask-slabs", text, got, fix, stage=Stage.PLAN, slot="mask")
