"""Sparse attention over a half-precision cache, and over an int8 one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels.attention.sparse import TILE, dequantise_tiles
from sim_npu.kernels.attention.sparse_gradients import of_attention
from sim_npu.ops.attention.sparse.attention import LATENT, ROPE, SelectedAttention, no_rope
from sim_npu.ops.attention.sparse.gradients import as_launched, pulled_back
from sim_npu.ops.attention.sparse.layouts import KEY_LENGTHS, WINDOW
from sim_npu.ops.attention.sparse.requests import PAGED, Requests
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Bool, Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.rows import map_rows
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.torch_call import is_fork
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference.attention import sparse as reference
from sim_npu.tensor.buffer import Data

_MODE = PAGED | {"head_num": 16, "scale_value": 192**-0.5}
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value"
_LENGTHS = (
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
    "Tensor? actual_seq_lengths_kv=None"
)
_LAYOUTS = f"int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', {WINDOW}"
_ROWS = "int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64"
_FORKED_INT8 = (
    f"{_OPERANDS}, *, int key_quant_mode=1, int value_quant_mode=1, "
    f"Tensor? key_dequant_scale=None, Tensor? value_dequant_scale=None, {_LENGTHS}, {_LAYOUTS}, "
    f"int attention_mode=2, {_ROWS}, bool return_softmax_lse=False"
)
_torch_call = partial(
    TorchCall,
    names={"layout_kv": "layout_key", "actual_seq_lengths_kv": KEY_LENGTHS},
    returns=("attentionOut", "softmaxMax", "softmaxSum"),
    adapt=lambda call, _: {"fork": is_fork(call)},
)


@register
class SparseFlashAttention(SelectedAttention):
    """Absorbed MLA in which each query attends to the positions that its list selects.

    A list ends at its first -1, and no more entries are read than the query can see. A position
    that it cannot see is dropped, and a repeated one counts twice. A row without a position gives
    0. `value` is read only if an entry selects more than 4 positions. Lengths are as for
    LightningIndexer. The log-sum-exp is `softmaxMax + log(softmaxSum)`. With `fork`, both rotary
    inputs may be left out.

    In `torch_npu`'s call, the output has a gradient unless the keys are paged. A `value` that
    equals the key gets the values' share of it, whether or not it is read.
    """

    modes = {
        "paged": _MODE,
        "blocks": _MODE | {"layout_key": "TND", "sparse_block_size": 8, "sparse_mode": 0},
        "statistics": {"scale_value": 192**-0.5, "return_softmax_lse": True},
    }
    torch = _torch_call(
        *(
            f"{space}::npu_sparse_flash_attention({operands}, *, {_LENGTHS}, "
            f"Tensor? query_rope=None, Tensor? key_rope=None, {_LAYOUTS}, "
            f"int attention_mode={mode}, bool return_softmax_lse=False{tail}) "
            "-> (Tensor, Tensor, Tensor)"
            for space, operands, mode, tail in (
                (
                    "npu",
                    _OPERANDS.replace("Tensor value", "Tensor? value"),
                    0,
                    ", Tensor? sinks=None",
                ),
                ("_C_ascend", _OPERANDS, 2, ""),
            )
        ),
        gradient=("query", "key", "value", "query_rope", "key_rope"),
    )

    @property
    def inputs(self) -> Tensors:
        latents = f"{self._keys} 1 {LATENT}"
        return {
            "query": T(f"{self._rows} heads {LATENT}", fix="Pass the rotary parts apart."),
            "key": T(latents),
            "value": T(latents, optional=True),
            "sparseIndices": T(f"{self._rows} 1 count", "int32"),
            "queryRope": T(f"{self._rows} heads {ROPE}", optional=True),
            "keyRope": T(f"{self._keys} 1 {ROPE}", optional=True),
            **self._lengths(),
        }

    @property
    def rules(self) -> Rules:
        both = "(queryRope is None) == (keyRope is None)"
        forked = "Only vLLM-Ascend's version does without them. Pass zeros."
        return [
            *super().rules,
            Require("rotary-pair", both, "Pass both, or neither."),
            Require("rotary-inputs", "fork or queryRope is not None", forked),
            only(
                f"{self.prefix}.modelled-value",
                "with a value where entries are large enough to read it",
                lambda call: self._reads_value and "value" not in call and "none",
            ),
        ]

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[Any]) -> Arrays:
        requests = self.requests(as_launched(call, arrays), self.axes(call))
        slots, key = self._selected(requests), arrays["key"]
        value = arrays.get("value", key)
        used = np.zeros(key.shape[:-1], bool)
        np.put(used, slots[slots >= 0], True)
        serves = self._reads_value or ("value" in call and np.array_equal(key[used], value[used]))
        queries = arrays["query"], arrays["queryRope"]
        keys = key, arrays["keyRope"], value if serves else key
        kernel = partial(of_attention, scale=np.float32(self.scale_value))
        parts = pulled_back(kernel, requests, queries, keys, slots, grads[0])
        found = dict(zip(("query", "queryRope", "key", "keyRope", "value"), parts, strict=True))
        if not serves:
            found |= {"key": found["key"] + found["value"], "value": np.zeros_like(parts[-1])}
        return found


@register
class KvQuantSparseFlashAttention(SelectedAttention):
    """SparseFlashAttention over an int8 cache, with the query's rotary part at its end.

    A row of 656 bytes has 512 codes, 64 rotary values in the query's dtype, and a float32 scale
    for each 128 codes. It serves as the value too. With entries of more than 4 positions, a `value`
    that differs from it raises `UnsupportedError`.
    """

    key_quant_mode: int = param(2, Int(), "Must be 2.")
    value_quant_mode: int = param(2, Int(), "Must be 2.")
    quant_scale_repo_mode: int = param(1, Int(), "Must be 1: the scales are in the rows.")
    tile_size: int = param(TILE, Int(), "Must be 128.")
    rope_head_dim: int = param(ROPE, Int(), "Must be 64.")

    rope_widths = "rope_head_dim == 64"
    modes = {"paged": _MODE | {"sparse_block_size": 2}}
    torch = _torch_call(
        f"npu::npu_kv_quant_sparse_flash_attention({_OPERANDS}, int key_quant_mode, "
        "int value_quant_mode, *, Tensor? key_dequant_scale=None, "
        f"Tensor? value_dequant_scale=None, {_LENGTHS}, {_LAYOUTS}, int attention_mode=0, "
        f"{_ROWS}, int? key_dtype=None, int? value_dtype=None) -> Tensor",
        f"_C_ascend::npu_kv_quant_sparse_flash_attention({_FORKED_INT8}) "
        "-> (Tensor, Tensor, Tensor)",
    )

    @property
    def inputs(self) -> Tensors:
        row = f"{self._keys} 1 {LATENT + 2 * self.rope_head_dim + 4 * LATENT // TILE}"
        return {
            "query": T(f"{self._rows} heads {LATENT + self.rope_head_dim}"),
            "key": T(row, "int8"),
            "value": T(f"{row} | {self._keys} 1 {LATENT}", "int8"),
            "sparseIndices": T(f"{self._rows} 1 count", "int32"),
            **self._lengths(),
        }

    @property
    def rules(self) -> Rules:
        rows = f"(quant_scale_repo_mode, tile_size) == (1, 128) and {self.rope_widths}"
        return [
            *super().rules,
            Require("quant-modes", "key_quant_mode == value_quant_mode == 2", "Pass 2 for both."),
            Require("row-layout", rows, "Leave them out."),
            Require("int8-entry-size", "sparse_block_size <= 16", "Select smaller blocks."),
        ]

    @property
    def _reads_value(self) -> bool:
        return False

    def _gather(self, requests: Requests, slots: np.ndarray) -> list[Data]:
        half, end = requests.call["query"].dtype.numpy, LATENT + 2 * self.rope_head_dim
        rows = requests.read("key", slots)
        codes, rope, scales = rows[:, :LATENT], rows[:, LATENT:end], rows[:, end:]
        (key,) = map_rows(partial(dequantise_tiles, dtype=half), [codes, scales.view(np.float32)])
        return [key, rope.view(half) if self.rope_head_dim else no_rope(key)]

    def _query(self, call: Call) -> list[Data]:
        query = call.data("query")
        return [query[..., :LATENT], query[..., LATENT:] if self.rope_head_dim else no_rope(query)]

    def _operands(
        self, rng: np.random.Generator, query: np.ndarray, rows: tuple[int, ...]
    ) -> Arrays:
        parts = (
            draw(rng, (*rows, LATENT), np.int8),
            draw(rng, (*rows, ROPE), query.dtype)[..., : self.rope_head_dim],
            draw(rng, (*rows, LATENT // TILE), np.float32, (0.01, 0.02)),
        )
        key = np.concatenate([part.view(np.int8) for part in parts], axis=-1)
        query = query[..., : LATENT + self.rope_head_dim].copy()
        return {"query": query, "key": key, "value": key}


@register
class KvQuantSparseFlashAttentionVllm(KvQuantSparseFlashAttention):
    """vLLM-Ascend's later version of KvQuantSparseFlashAttention, which takes up to 128 heads.

    With a `ropeHeadDim` of 0 the query is 512 wide and a row has 528 bytes. `TND` rows that no
    request owns are 0. A row that sees keys and selects none has the sum of as many weights of 1
    as it could have selected.
    """

    rope_head_dim: int = param(ROPE, Int(), "64 or 0.")
    fork: bool = param(True, Bool(), "Whether this is vLLM-Ascend's version.")

    head_counts, rope_widths = "heads <= 128", "rope_head_dim in (0, 64)"
    modes = {"paged": _MODE, "plain": _MODE | {"rope_head_dim": 0, "return_softmax_lse": True}}
    torch = _torch_call(
        f"_C_ascend::npu_kv_quant_sparse_flash_attention_vllm({_FORKED_INT8}) "
        "-> (Tensor attention_out, Tensor softmax_max, Tensor softmax_sum)"
    )

    @property
    def _fills_spare_rows(self) -> bool:
        return True

    def _empty_sum(self, entries: int, visible: int) -> int:
        return min(entries * self.sparse_block_size, visible)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        options = self.scale_value, self.sparse_block_size
        results = reference.attention(inputs, *options, causal=self._causal, counts_unselected=True)
        return results[: len(self.outputs)]
