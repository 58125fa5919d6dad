"""The call that makes attention's metadata, and what the two calls have in common."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.lengths import running_totals
from sim_npu.ops.attention.listed.batch import KEY_LENGTHS, OFFSETS, Q_LENGTHS, lengths_of
from sim_npu.ops.attention.metadata import METADATA, Fields, Record
from sim_npu.ops.define import Declared, Require, Rules, T, TorchCall, register
from sim_npu.ops.define.params import Bool, Int, Text, param
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices
from sim_npu.ops.define.protocol import Arrays, Writes
from sim_npu.ops.define.samples import lengths_array
from sim_npu.ops.define.unmodelled import later

WIDTH = 512
LENGTHS = (
    "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_ori_kv=None, Tensor? cu_seqlens_cmp_kv=None, "
    "Tensor? seqused_q=None, Tensor? seqused_kv=None"
)
OPTIONS = (
    "int ori_mask_mode=4, int cmp_mask_mode=3, int ori_win_left=128, int ori_win_right=0, "
    'str layout_q="BSND", str layout_kv="PA_ND"'
)
IGNORED = dict.fromkeys(("cu_seqlens_ori_kv", "cu_seqlens_cmp_kv"))
"""A paged cache has no use for these arguments."""
RECORD = Record(
    "npu_sparse_attn_sharedkv_metadata",
    weights=("ori_win_left", "ori_win_right", "has_cmp_kv", "cmp_ratio", "cmp_topk", "seqused_kv"),
)
"""The device never splits a row among cores, so how many keys it has only weighs the work."""


class SharedKey(Declared):
    cmp_ratio: int = param(0, Int(), "Tokens in an entry, 4 or 128. Without entries it is ignored.")
    ori_mask_mode: int = param(4, Int(), "4 is a window.")
    cmp_mask_mode: int = param(3, Int(), "Must be 3, which is causal.")
    ori_win_left: int = param(128, Int(), "How many tokens before its own a query sees.")
    ori_win_right: int = param(0, Int(), "How many tokens after its own a query sees.")
    layout_q: str = param("BSND", Text(), "BSND or TND.")
    layout_kv: str = param("PA_ND", Text(), "PA_ND, which is paged.")

    prefix = "shared-key"

    @property
    def rules(self) -> Rules:
        layouts = "layout_q in ('BSND', 'TND') and layout_kv == 'PA_ND'"
        return [
            *later(self.prefix, self, layout_kv=("BSND", "TND")),
            Require("layouts", layouts, "Pass the query's layout, and page the caches."),
            Require("entry-mask", "cmp_mask_mode == 3", "Leave it out."),
            Require("window", "min(ori_win_left, ori_win_right) >= 0", "Try 127 and 0."),
        ]

    def fields(self, lengths: Arrays, batch: int, heads: int, top_k: int | None) -> Fields:
        """For the record. `top_k` is 0 for entries without a list, and `None` without entries."""
        name, slot = (
            ("cu_seqlens_q", OFFSETS) if self.layout_q == "TND" else ("seqused_q", Q_LENGTHS)
        )
        return {
            "layout_q": self.layout_q,
            "the batch size": batch,
            "num_heads_q": heads,
            name: lengths.get(slot),
            "ori_win_left": self.ori_win_left,
            "ori_win_right": self.ori_win_right,
            "has_cmp_kv": top_k is not None,
            "cmp_ratio": None if top_k is None else self.cmp_ratio,
            "cmp_topk": top_k,
            "seqused_kv": lengths.get(KEY_LENGTHS),
        }

    def sample_lengths(self, size: SimpleNamespace) -> dict[str, np.ndarray]:
        keys = lengths_array(size.lengths, "lengths")
        queries = lengths_array(size.q_lengths, "q_lengths", len(keys))
        if self.layout_q == "TND":
            return {KEY_LENGTHS: keys, OFFSETS: running_totals(queries)}
        return {KEY_LENGTHS: keys, Q_LENGTHS: queries}


def _adapt(call: str, a: SimpleNamespace) -> Mapping[str, object]:
    given = {name: vars(a)[name] for name in ("cu_seqlens_q", "seqused_q", "seqused_kv")}
    empty = [name for name, tensor in given.items() if tensor is not None and 0 in tensor.shape]
    hints = "max_seqlen_q", "max_seqlen_kv", "ori_topk", "device"
    return IGNORED | dict.fromkeys((*empty, *hints))


@register
class SparseAttnSharedkvMetadata(SharedKey):
    """Makes the opaque `metadata` of SparseAttnSharedkv, from the same lengths and parameters.

    The main call reports metadata that was made for other query lengths, heads or layout as an
    error, and any other difference as a warning. In PyTorch, an empty tensor counts as absent.
    """

    cmp_ratio: int = param(4, Int(), "Tokens in an entry, 4 or 128. Without entries it is ignored.")
    num_heads_q: int = param(64, Int(), "The query's heads.")
    num_heads_kv: int = param(1, Int(), "Must be 1.")
    head_dim: int = param(WIDTH, Int(), "Must be 512.")
    batch_size: int = param(0, Int(), "The number of requests, if no lengths tell it.")
    cmp_topk: int = param(0, Int(), "The width of `cmpSparseIndices`, or 0 without it.")
    has_ori_kv: bool = param(True, Bool(), "Must be true.")
    has_cmp_kv: bool = param(True, Bool(), "Whether the main call gets `cmpKv`.")

    inputs = {
        KEY_LENGTHS: T("batch", "int32", optional=True, fix="Give each request one length."),
        OFFSETS: T("batch+1", "int32", optional=True),
        Q_LENGTHS: T("batch", "int32", optional=True),
    }
    outputs, checks = {"metadata": METADATA}, (POISONED_INDEX,)
    sizes = {"lengths": (300, 40), "q_lengths": 2}
    modes = {"packed": {"layout_q": "TND", "cmp_topk": 512}, "padded": {"has_cmp_kv": False}}
    torch = TorchCall(
        f"_C_ascend::{RECORD.maker}(int num_heads_q, int num_heads_kv, int head_dim, {LENGTHS}, "
        "int batch_size=0, int max_seqlen_q=0, int max_seqlen_kv=0, int ori_topk=0, "
        f"int cmp_topk=0, int cmp_ratio=4, {OPTIONS}, bool has_ori_kv=True, bool has_cmp_kv=True, "
        'str device="npu") -> (Tensor metadata)',
        adapt=_adapt,
    )

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            *later(self.prefix, self, has_ori_kv=(False,)),
            Require("planned-mask", "ori_mask_mode in (0, 4)", "Pass 4, or 0 for listed slots."),
            Require("planned-heads", "num_heads_q > 0 and num_heads_q % 4 == 0", "Pad the heads."),
            Require("key-row", "(num_heads_kv, head_dim) == (1, 512)", "Pass 1 and 512."),
            Require("top-k", "cmp_topk in (0, 512, 1024)", "Select 512 or 1024 entries."),
            Require("planned-ratio", "not has_cmp_kv or cmp_ratio in (4, 128)", "Pass 4 or 128."),
            Require("offsets", "cuSeqlensQ or layout_q != 'TND'", "Pass cu_seqlens_q."),
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        for slot in lengths_of(call):
            yield from check_indices(call, slot)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        return {"metadata": self._words(lengths_of(call))}

    def _words(self, lengths: Arrays) -> np.ndarray:
        counts = (len(values) - (slot == OFFSETS) for slot, values in lengths.items())
        batch, top_k = next(counts, self.batch_size), self.cmp_topk if self.has_cmp_kv else None
        return RECORD.words(self.fields(lengths, batch, self.num_heads_q, top_k))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return self.sample_lengths(size)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        """The words are opaque, so only the main call can judge them."""
        return [self._words(inputs)]
