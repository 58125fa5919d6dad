"""Attention over a window of tokens, compressed entries and a sink, under one softmax."""

import math
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.listed import pool
from sim_npu.ops.attention.listed.batch import (
    BAD_LENGTH,
    KEY_LENGTHS,
    OFFSETS,
    Q_LENGTHS,
    Batch,
    check_lengths,
    lengths_of,
)
from sim_npu.ops.attention.listed.launch import attend
from sim_npu.ops.attention.metadata import METADATA
from sim_npu.ops.attention.shared_key import samples
from sim_npu.ops.attention.shared_key.schedule import (
    IGNORED,
    LENGTHS,
    OPTIONS,
    RECORD,
    WIDTH,
    SharedKey,
)
from sim_npu.ops.attention.shared_key.sources import UNFETCHED, Entries, Runs, Slots
from sim_npu.ops.cache.slots import SLOT_RANGE
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.indexing import put
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Writes
from sim_npu.ops.define.rows import row_taint

IGNORED_SLOTS = Check(
    "shared-key.ignored-slots",
    "warning",
    "A list of slots comes together with a list of entries, so the window is used in its place.",
    "The device reads the slots only in a call without cmp_sparse_indices.",
)
_SLOTS, _ENTRIES = "oriSparseIndices", "cmpSparseIndices"
_GROUP_HEADS, _GROUP_TOKENS = 256, 16
"""Neighbouring tokens share their runs of keys, up to so many heads in all and so many tokens."""
_MODE = {"layout_q": "TND", "ori_win_left": 127, "softmax_scale": WIDTH**-0.5}


@register
class SparseAttnSharedkv(SharedKey):
    """DeepSeek-V4's attention, in which one row of 512 is both key and value for every head.

    A request's queries are the last of its `sequsedKv` tokens. That at position p takes one softmax
    over its window in `oriKv`, the (p + 1) // `cmpRatio` finished entries in `cmpKv`, and a sink:
    a logit that is not scaled and has the value 0. With `cmpSparseIndices`, it takes that many
    entries from the head of its list. Without that, `oriSparseIndices` may list physical slots in
    place of the window. A row with p < 0 gives 0, and one that no request owns is not written.
    `metadata` comes from SparseAttnSharedkvMetadata.
    """

    softmax_scale: float = param(0.0, Float(), "Multiplies the scores.")
    return_softmax_lse: bool = param(False, Bool(), "Whether to give the log-sum-exp too.")
    head_num: int = param(0, Int(), "If not 0, the heads that the query must have.")

    spaced, work = ("oriKv", "cmpKv"), Work(kind="sparse_attention")
    checks = (BAD_LENGTH, *pool.CHECKS, *RECORD.checks, SLOT_RANGE, UNFETCHED, IGNORED_SLOTS)
    sizes = {"lengths": (300, 40), "q_lengths": 2, "block_size": 128, "top_k": 512, "slots": 0}
    modes = {
        "selected": _MODE | {"cmp_ratio": 4},
        "compressed": _MODE | {"cmp_ratio": 128},
        "window": _MODE | {"layout_q": "BSND", "return_softmax_lse": True},
    }
    torch = TorchCall(
        "_C_ascend::npu_sparse_attn_sharedkv(Tensor q, *, Tensor? ori_kv=None, "
        "Tensor? cmp_kv=None, Tensor? ori_sparse_indices=None, Tensor? cmp_sparse_indices=None, "
        f"Tensor? ori_block_table=None, Tensor? cmp_block_table=None, {LENGTHS}, "
        "Tensor? sinks=None, Tensor? metadata=None, float softmax_scale=0, int cmp_ratio=0, "
        f"{OPTIONS}, bool return_softmax_lse=False) -> (Tensor out, Tensor softmax_lse)",
        returns=("out", "softmaxLse"),
        adapt=lambda *_: IGNORED,
    )

    @property
    def _rows(self) -> str:
        return "tokens" if self.layout_q == "TND" else "batch tokens"

    @property
    def inputs(self) -> Tensors:
        return {
            "q": T(f"{self._rows} heads {WIDTH}"),
            "oriKv": T(f"blocks block_size 1 {WIDTH}"),
            "oriBlockTable": T("batch table_width", "int32"),
            KEY_LENGTHS: T("batch", "int32"),
            "sinks": T("heads", "float"),
            "metadata": METADATA,
            OFFSETS: T("batch+1", "int32", optional=True),
            Q_LENGTHS: T("batch", "int32", optional=True),
            "cmpKv": T(f"cmp_blocks cmp_block_size 1 {WIDTH}", optional=True),
            "cmpBlockTable": T("batch cmp_table_width", "int32", optional=True),
            _ENTRIES: T(f"{self._rows} 1 top_k", "int32", optional=True),
            _SLOTS: T(f"{self._rows} 1 slots", "int32", optional=True),
        }

    @property
    def outputs(self) -> Tensors:
        lse = {"softmaxLse": T(f"{self._rows} heads 1", "float", tolerance=Tolerance(2**-14))}
        out = T(f"{self._rows} heads {WIDTH}", roundings=2)  # The weights are rounded too.
        return {"out": out} | (lse if self.return_softmax_lse else {})

    @property
    def rules(self) -> Rules:
        lengths = "cuSeqlensQ and not sequsedQ" if self.layout_q == "TND" else "not cuSeqlensQ"
        pages = "{0}block_size % 16 == 0 and {0}block_size <= 1024"
        return [
            *super().rules,
            Require("window-mask", "ori_mask_mode == 4", "Leave it out."),
            Require("query-lengths", lengths, "TND takes cu_seqlens_q, and BSND seqused_q."),
            Require("ratio", "not cmpKv or cmp_ratio in (4, 128)", "Pass 4 or 128."),
            Require("entry-table", "cmpBlockTable or not cmpKv", "Pass cmp_block_table."),
            Require("entry-list", f"cmpKv or not {_ENTRIES}", "Pass cmp_kv, or no list."),
            Require("slot-layout", f"not {_SLOTS} or layout_q == 'TND'", "Pack the queries."),
            Require("heads", "heads % 4 == 0", "Pad the heads."),
            Require("head-count", "head_num in (0, heads)", "Correct headNum."),
            Require("block-size", pages.format(""), "Use pages of 128."),
            Require("entry-block-size", pages.format("cmp_"), "Use pages of 128."),
            Require("slot-count", "slots % 128 == 0 and slots <= 2048", "Pad the lists with -1."),
        ]

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        window = "oriBlockTable" if _lists_slots(call) else _SLOTS
        return (window,) if "cmpKv" in call else (window, "cmpBlockTable")

    def _sources(self, call: Call, batch: Batch) -> list[Runs | Slots | Entries]:
        near, p = pool.Pool(call, "oriKv", "oriBlockTable"), batch.position
        sources: list[Runs | Slots | Entries]
        if _lists_slots(call):
            sources = [Slots(near, batch, _SLOTS)]
        else:
            left, right = self.ori_win_left, self.ori_win_right
            stop = np.minimum(p + right + 1, batch.keys[batch.owner]) * (p >= 0)
            sources = [Runs(near, batch, np.maximum(p - left, 0), stop, left + 1 + right)]
        if "cmpKv" not in call:
            return sources
        far, finished = pool.Pool(call, "cmpKv", "cmpBlockTable"), (p + 1).clip(0) // self.cmp_ratio
        if _ENTRIES in call:
            return [*sources, Entries(far, batch, _ENTRIES, finished)]
        return [*sources, Runs(far, batch, 0 * finished, finished)]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """Any error leaves the whole launch undefined."""
        yield from check_lengths(call, plan["tokens"])
        top_k = plan.get("top_k", 0) if "cmpKv" in call else None
        fields = dict(self.fields(lengths_of(call), plan["batch"], plan["heads"], top_k))
        if _lists_slots(call):  # The lists are the work, so engines plan with their lengths.
            del fields["seqused_kv"]
        implied = {"seqused_q": np.full(plan["batch"], plan["tokens"])}
        yield from RECORD.check(call, "metadata", fields, implied)
        if _SLOTS in call and _ENTRIES in call:
            yield IGNORED_SLOTS.found(call, f"{call.label(_SLOTS)}: is not read")
        for source in self._sources(call, Batch.of(call, plan["tokens"])):
            yield from source.check()

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        batch, heads = Batch.of(call, plan["tokens"]), plan["heads"]
        sources, q = self._sources(call, batch), call.data("q").reshape(-1, heads, WIDTH)
        shares = all(isinstance(source, Runs) for source in sources)
        groups = batch.groups(min(-(-_GROUP_HEADS // heads), _GROUP_TOKENS) if shares else 1)
        listers = [source.listed for source in sources]
        out, lse = attend(q, batch.row, groups, listers, call.data("sinks"), self.softmax_scale)
        if (idle := np.flatnonzero(batch.position < 0)).size:
            out, lse = put(out, idle, 0), put(lse, idle, 0)
        poison = row_taint(call, (len(q),), q=(len(q),))
        results = zip(self.outputs, (out, lse), strict=False)
        return {name: batch.write(data, len(q), poison) for name, data in results}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """For full windows and lists, as far as the tables reach: the host has no lengths."""
        reach = plan["table_width"] * plan["block_size"]
        window = self.ori_win_left + 1 + self.ori_win_right
        keys = min(plan["slots"] if _lists_slots(call) else window, reach)
        if "cmpKv" in call:
            entries = min(plan["cmp_table_width"] * plan["cmp_block_size"], reach // self.cmp_ratio)
            keys += min(entries, plan.get("top_k", entries))
        rows = math.prod(call["q"].shape[:-2])
        read = min(rows * keys * 2 * WIDTH, call["oriKv"].nbytes + call["cmpKv"].nbytes)
        return Cost(4 * keys * call["q"].numel, read + 2 * call["q"].nbytes)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = samples.draw(self, rng, dtype, size, self.head_num or 16, self.softmax_scale)
        return {name: arrays[name] for name in self.inputs if name in arrays}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return samples.reference(self, inputs, self.softmax_scale)[: len(self.outputs)]


def _lists_slots(call: Call) -> bool:
    return _SLOTS in call and _ENTRIES not in call
