"""The lightning indexer: which positions each query will attend to."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.attention.sparse_gradients import of_index_scores
from sim_npu.ops.attention.sparse.gradients import as_launched, pulled_back
from sim_npu.ops.attention.sparse.layouts import CHECKS, WINDOW, Windowed
from sim_npu.ops.attention.sparse.ranking import HEADS, Indexer
from sim_npu.ops.attention.sparse.requests import PAGED
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.protocol import Arrays, Writes
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.buffer import bucket

HUGE_COUNT = Check(
    "indexer.count",
    "error",
    "sparseCount is above 8192, which the device lets through.",
    "Lower it.",
)
_OPERANDS = ("query", "key", "weights")
_LENGTHS = (
    "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, "
    "Tensor? block_table=None"
)
_LAYOUTS = "str layout_query='BSND', str layout_key='BSND', int sparse_count=2048"


class _ByToken(Indexer, Windowed):
    sparse_count: int = param(2048, Int(), "How many positions each query keeps.")

    checks = (*CHECKS, HUGE_COUNT)

    @property
    def outputs(self) -> Tensors:
        return {"sparseIndices": T(f"{self._rows} 1 sparse_count", "int32")}

    @property
    def rules(self) -> Rules:
        counts = "sparse_count > 0 and (sparse_count <= 2048 or sparse_count % 1024 == 0)"
        return [
            *super().rules,
            Require("count-steps", counts, "Above 2048, use a multiple of 1024."),
            HEADS,
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if self.sparse_count > 8192:
            yield HUGE_COUNT.found(call, f"has sparseCount {self.sparse_count}")
        yield from super().sanitize(call, plan)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        requests = self.requests(call, plan)
        return self._results(requests, self._rank(requests, self.sparse_count))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        results = reference.indexer(inputs, self.sparse_count, causal=self._causal)
        return results[: len(self.outputs)]


@register
class LightningIndexer(_ByToken):
    """Scores each visible key as the sum over heads of `weights * max(0, query . key)`.

    It gives the best positions in falling order of score, and then -1. Positions count from the
    request's first token, and ties go to the lower. Lengths are read from the device as it runs,
    so a replay sees new ones. `TND` rows after the last total are unwritten.

    In `torch_npu`'s call, the scores have a gradient unless the keys are paged.
    """

    return_value: bool = param(False, Bool(), "Whether to give the scores too, padded with -inf.")

    modes = {
        "paged": PAGED | {"sparse_count": 128},
        "batched": {"sparse_count": 64, "sparse_mode": 0, "return_value": True},
        "packed": {"sparse_count": 64, "layout_query": "TND", "layout_key": "TND"},
    }
    torch = TorchCall(
        *(
            f"{space}::npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, "
            f"{_LENGTHS}, {_LAYOUTS}, {WINDOW}, bool return_value=False) -> (Tensor, Tensor)"
            for space in ("npu", "_C_ascend")
        ),
        returns=("sparseIndices", "sparseValues"),
        gradient=_OPERANDS,
    )

    @property
    def inputs(self) -> Tensors:
        return {**self._operands(int8=False), **self._lengths()}

    @property
    def outputs(self) -> Tensors:
        values = {"sparseValues": T(f"{self._rows} 1 sparse_count")} if self.return_value else {}
        return {**super().outputs, **values}

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[Any]) -> Arrays:
        """The keys are ranked again, as the forward step ranked them."""
        requests = self.requests(as_launched(call, arrays), self.axes(call))
        width = min(self.sparse_count, bucket(requests.visible.max(initial=0), 128, 2))
        chosen = self._rank(requests, width).chosen
        slots = np.where(chosen < 0, -1, requests.slots(requests.owner[:, None], chosen))
        query, key, weights = map(arrays.__getitem__, _OPERANDS)
        grad = grads[1][..., 0, :width]
        found = pulled_back(of_index_scores, requests, [query, weights], [key], slots, grad)
        return dict(zip(("query", "weights", "key"), found, strict=True))


@register
class QuantLightningIndexer(_ByToken):
    """LightningIndexer for int8 queries and keys.

    A key's score is its scale times the sum over heads of `float16(weights * queryDequantScale)`
    times `float16(max(0, query . key) / 1024)`.
    """

    query_quant_mode: int = param(0, Int(), "Must be 0: a scale for each token and head.")
    key_quant_mode: int = param(0, Int(), "Must be 0.")

    modes = {"paged": PAGED | {"sparse_count": 128}}
    torch = TorchCall(
        "npu::npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, "
        "Tensor query_dequant_scale, Tensor key_dequant_scale, int query_quant_mode, "
        f"int key_quant_mode, *, {_LENGTHS}, {_LAYOUTS}, {WINDOW}, int? query_dtype=None, "
        "int? key_dtype=None) -> Tensor",
        "_C_ascend::npu_lightning_indexer_quant(Tensor query, Tensor key, Tensor weights, "
        f"Tensor query_dequant_scale, Tensor key_dequant_scale, *, {_LENGTHS}, "
        f"int query_quant_mode=0, int key_quant_mode=0, {_LAYOUTS}, int sparse_mode=3) -> Tensor",
    )

    @property
    def inputs(self) -> Tensors:
        return {**self._operands(int8=True), **self._lengths()}

    @property
    def rules(self) -> Rules:
        modes = Require("quant-modes", "query_quant_mode == key_quant_mode == 0", "Pass 0.")
        return [*super().rules, modes]
