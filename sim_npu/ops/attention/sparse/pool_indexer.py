"""GLM-5.3-Flash's indexer, which scores pools of tokens and gives the tokens of the best."""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes, Stage
from sim_npu.ops.attention.lengths import check_between
from sim_npu.ops.attention.sparse.layouts import (
    BAD_LENGTH,
    CHECKS,
    KEY_LENGTHS,
    Q_LENGTHS,
    Masked,
)
from sim_npu.ops.attention.sparse.ranking import HEADS, WIDTH, Indexer, Ranking
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.protocol import Arrays, Taint, Writes
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.shadow import Mark

NO_POOL = Check(
    "indexer.no-pool",
    "error",
    "On Atlas A3, a TND call in which no query sees a pool writes beyond its result.",
    "Add a last request of one query and one pool, and drop its row.",
)
_TAIL, _INTEGERS = "poolTailK", ("int64", "int32")
_MODE = {"topk": 256, "pool_size": 4}


@register
class PoolKeyIndexer(Indexer, Masked):
    """LightningIndexer over pools of `poolSize` tokens, with scores divided by the root of 128.

    The key lengths count pools, and `poolTailK` the tokens left over. A query sees a pool once all
    its tokens have come. A row has the tokens of the best `topk / poolSize` pools, and then -1.
    Its last `poolSize - 1` columns have the request's leftover tokens, and then -1.

    Callers lend a request without a pool any one, and drop its rows. So if a request's only pool is
    uninitialised, its rows are too, and that is no finding.
    """

    topk: int = param(2048, Int(), "How many tokens each query keeps, beside those left over.")
    pool_size: int = param(16, Int(), "The tokens of a pool.")
    quant_mode: int = param(-1, Int(), "-1 for half precision, and 2 for int8 with scales.")
    return_value: bool = param(False, Bool(), "Whether to give the pools' scores too.")

    checks = (*CHECKS, NO_POOL)
    modes = {
        "paged": _MODE,
        "batched": _MODE | {"layout_q": "BSND", "layout_k": "BSND", "return_value": True},
        "int8": _MODE | {"layout_k": "TND", "quant_mode": 2, "mask_mode": 0},
    }
    torch = TorchCall(
        "cann_ops_transformer::pool_key_indexer(Tensor query, Tensor pool_key, Tensor weights, "
        "Tensor pool_tail_k, *, Tensor? actual_seq_q=None, Tensor? actual_seq_k=None, "
        "Tensor? block_table=None, Tensor? q_descale=None, Tensor? k_descale=None, "
        "str layout_q='BSND', str layout_k='BSND', int topk=2048, int pool_size=16, "
        "int mask_mode=3, int quant_mode=-1, bool return_value=False) -> (Tensor, Tensor)",
        names={
            "pool_key": "key",
            "actual_seq_q": Q_LENGTHS,
            "actual_seq_k": KEY_LENGTHS,
            "q_descale": "queryDequantScale",
            "k_descale": "keyDequantScale",
        },
        returns=("sparseIndices", "sparseValues"),
    )

    @property
    def inputs(self) -> Tensors:
        operands = self._operands(int8=self.quant_mode == 2)
        return {**operands, _TAIL: T("batch", _INTEGERS), **self._lengths(_INTEGERS)}

    @property
    def outputs(self) -> Tensors:
        values = {"sparseValues": T(f"{self._rows} topk/pool_size", "float")}
        indices = {"sparseIndices": T(f"{self._rows} topk+pool_size-1", "int32")}
        return indices | values if self.return_value else indices

    @property
    def rules(self) -> Rules:
        pools = "1 <= pool_size <= 128 and topk > 0 and topk % pool_size == 0"
        int8_scores = self.return_value and self.quant_mode == 2
        return [
            *super().rules,
            Require("pool-size", pools, "Keep a whole number of pools."),
            Require("pool-quant-mode", "quant_mode in (-1, 2)", "These chips have no float8."),
            only(
                "indexer.modelled-int8-scores",
                "without return_value for int8 keys, since the scale of those scores is unknown",
                lambda _: int8_scores and "return_value=True",
                Stage.CREATE,
            ),
            HEADS,
        ]

    def requests(self, call: Call, plan: Sizes) -> Requests:
        return super().requests(call, plan).pooled(self.pool_size, _TAIL)

    def _check_lengths(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super()._check_lengths(call, plan)
        yield from check_between(call, BAD_LENGTH, _TAIL, 0, self.pool_size - 1)

    def _needs_keys(self, requests: Requests) -> np.ndarray:
        return super()._needs_keys(requests) & (requests.keys[requests.owner] > 1)

    def _poison(self, requests: Requests) -> Taint | None:
        call, poison = requests.call, super()._poison(requests)
        lone = (requests.keys[requests.owner] == 1) & (requests.visible > 0)
        for slot in requests.suspect(*self.spaced):
            rows, owners = np.zeros(query_rows(call), bool), requests.owner[lone]
            rows[requests.rows[lone]] = requests.marks(slot, owners, 0 * owners) & Mark.POISON
            poison = poison.join(rows) if poison else Taint(rows, call.buffer(slot).shadow.origin)
        return poison

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        yield from super().sanitize(call, plan)
        on_a3 = call.chip.name.startswith("Ascend910_93")
        if on_a3 and self._packed and not self.requests(call, plan).visible.any():
            yield NO_POOL.found(call, f"{call.label(KEY_LENGTHS)}: no query sees a pool")

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        requests, size = self.requests(call, plan), self.pool_size
        pools, scores = self._rank(requests, self.topk // size)
        steps, xp = np.arange(size, dtype=np.int32), pools.__array_namespace__()
        tokens = xp.where(pools[..., None] < 0, -1, pools[..., None] * size + steps)
        is_left = steps[:-1] < call.array(_TAIL)[:, None]
        left = np.where(is_left, requests.keys[:, None] * size + steps[:-1], -1).astype(np.int32)
        chosen = xp.hstack([tokens.reshape(len(pools), self.topk), left[requests.owner]])
        scores = None if scores is None else scores / np.float32(WIDTH**0.5)
        return self._results(requests, Ranking(chosen, scores))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """`lengths` count pools."""
        arrays = super().draw(rng, dtype, size)
        lengths = {slot: arrays[slot].astype(np.int64) for slot in (Q_LENGTHS, KEY_LENGTHS)}
        tails = draw(rng, lengths[Q_LENGTHS].shape, np.int64, (0, self.pool_size - 1))
        return self._drawn({**arrays, **lengths, _TAIL: tails})

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        results = reference.pool_indexer(inputs, self.topk, self.pool_size, causal=self._causal)
        return results[: len(self.outputs)]
