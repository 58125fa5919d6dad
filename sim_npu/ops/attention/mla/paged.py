"""The paged modes: the device's two paths, translated into arguments for one kernel."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits, Int8
from sim_npu.ops.attention.mla.masks import paged_mask
from sim_npu.ops.attention.mla.paged_signature import takes_per_token_path
from sim_npu.ops.attention.mla.params import MaskType, MlaParams, Mode
from sim_npu.ops.attention.paged import attend_paged
from sim_npu.ops.attention.sequences import written_rows
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.protocol import Cost, Write
from sim_npu.tensor import mask_use_status
from sim_npu.tensor.buffer import Data


@dataclass(frozen=True)
class Plan:
    """What setup read on the host. Arrays have one entry a sequence, and no value is checked."""

    mode: Mode
    keys: np.ndarray
    queries: np.ndarray
    status: np.ndarray
    """maskUseStatus; empty if there is none."""
    per_token: bool

    @property
    def causal(self) -> np.ndarray:
        """Which sequences the kernel makes causal by itself."""
        if self.per_token and self.status.size:
            return self.status != 0
        return np.full(len(self.keys), self.per_token)

    @property
    def reads_mask(self) -> bool:
        return not (self.per_token or self.mode.int8)

    @property
    def unread(self) -> Collection[str]:
        if self.per_token:
            return ("mask",)
        return ("maskUseStatus",) if self.reads_mask else ("mask", "maskUseStatus")

    def cost(self, call: Call) -> Cost:
        keys, queries = (np.maximum(each, 0).astype(float) for each in (self.keys, self.queries))
        hidden = self.causal * queries * (queries - 1) / 2
        pairs = np.maximum(keys * queries - hidden, 0).sum()
        (_, heads, latent), rope = call["query"].shape, call.dim("queryRope", 2)
        per_key = (
            latent * call["kvCache"].dtype.atb_size + rope * call["kvCacheRope"].dtype.atb_size
        )
        moved = sum(call[name].nbytes for name in ("query", "queryRope", "attenOut"))
        return Cost(int(2 * heads * (2 * latent + rope) * pairs), int(per_key * keys.sum()) + moved)


def plan(p: MlaParams, call: Call) -> Plan:
    mode = p.mode
    keys = call.host("contextLens").astype(np.int64)
    counted = mode.spec and p.mask_type != MaskType.CAUSAL_MASK
    queries = call.host("qSeqlen").astype(np.int64) if counted else np.ones(len(keys), np.int64)
    per_token = takes_per_token_path(p, queries.max() if counted else 1)
    status = np.empty(0, np.int32)
    if "maskUseStatus" in call:
        tensor = call.tensors["maskUseStatus"]
        # The table path makes no use of the values, so only those really given matter there.
        count = len(keys) if per_token else min(len(keys), tensor.desc.numel)
        status = mask_use_status([tensor], 0, count, findings=call.findings)
        call.host_data["maskUseStatus"] = status
    return Plan(mode, keys, queries, status, per_token)


def compute(p: MlaParams, call: Call, plan: Plan, spoiled: Collection[int]) -> dict[str, Write]:
    keys, counts = plan.keys, plan.queries
    if spoiled:
        keys = np.where(np.isin(np.arange(len(keys)), list(spoiled)), 0, keys)
    visible = keys
    if plan.mode.spec:
        behind = np.repeat(counts - 1, counts) - ranks_within(counts)
        visible = np.maximum(np.repeat(keys, counts) - behind * np.repeat(plan.causal, counts), 0)
    biases = quant = None
    if "mask" in call and plan.reads_mask:
        live = np.flatnonzero(np.logical_and(keys, counts)).tolist()
        biases = paged_mask(p.mask_type, call, plan.keys, counts, live).biases()
    if plan.mode.int8:
        qk, pv = (call.data(name, (p.head_num,)) for name in ("qkDescale", "pvDescale"))
        quant = Int8(qk, pv, tile=512 if plan.per_token else 128)
    q, q_rope, kv, kv_rope = map(call.bits, ("query", "queryRope", "kvCache", "kvCacheRope"))
    table, layout = call.array("blockTables"), "nz" if plan.mode.nz else "nd"
    options: dict[str, Any] = {"scale": p.qk_scale, "layout": layout, "quant": quant}
    stays = call.on_card
    out, lse = attend_paged(
        q, q_rope, kv, kv_rope, table, counts, visible, stays=stays, biases=biases, **options
    )
    results: dict[str, Data | Bits] = {"attenOut": out}
    if plan.mode.ring:
        lse = lse if stays else np.asarray(lse)
        with np.errstate(over="ignore"):
            results["lseOut"] = lse.astype(call["lseOut"].dtype.numpy)
    return {
        slot: written_rows(call, result, counts, plan.keys != 0, spoiled)
        for slot, result in results.items()
    }
