"""Sparse attention over a half-precision cache, and over an int8 one."""

from functools import partial

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels.attention.sparse import dequantise_tiles
from sim_npu.ops.attention.sparse.attention import LATENT, ROPE, ROW_BYTES, SelectedAttention
from sim_npu.ops.attention.sparse.requests import KEY_LENGTHS, PAGED, WINDOW, Requests
from sim_npu.ops.define import Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.rows import map_rows
from sim_npu.ops.define.samples import draw
from sim_npu.ops.define.torch_call import is_fork

TILE = 128
_MODE = PAGED | {"head_num": 16, "scale_value": 192**-0.5}
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value"
_LENGTHS = (
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
    "Tensor? actual_seq_lengths_kv=None"
)
_LAYOUTS = f"int sparse_block_size=1, str layout_query='BSND', str layout_kv='BSND', {WINDOW}"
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
    LightningIndexer. The log-sum-exp is `softmaxMax + log(softmaxSum)`.
    """

    modes = {
        "paged": _MODE,
        "blocks": _MODE | {"layout_key": "TND", "sparse_block_size": 8, "sparse_mode": 0},
        "statistics": {"scale_value": 192**-0.5, "return_softmax_lse": True},
    }
    torch = _torch_call(
        *(
            f"{space}::npu_sparse_flash_attention({_OPERANDS}, *, {_LENGTHS}, "
            f"Tensor? query_rope=None, Tensor? key_rope=None, {_LAYOUTS}, "
            f"int attention_mode={mode}, bool return_softmax_lse=False{tail}) "
            "-> (Tensor, Tensor, Tensor)"
            for space, mode, tail in (("npu", 0, ", Tensor? sinks=None"), ("_C_ascend", 2, ""))
        ),
    )

    @property
    def inputs(self) -> Tensors:
        latents = T(f"{self._keys} 1 {LATENT}")
        return {
            "query": T(f"{self._rows} heads {LATENT}", fix="Pass the rotary parts apart."),
            **dict.fromkeys(("key", "value"), latents),
            "sparseIndices": T(f"{self._rows} 1 count", "int32"),
            "queryRope": T(f"{self._rows} heads {ROPE}"),
            "keyRope": T(f"{self._keys} 1 {ROPE}"),
            **self._lengths,
        }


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

    modes = {"paged": _MODE | {"sparse_block_size": 2}}
    torch = _torch_call(
        f"npu::npu_kv_quant_sparse_flash_attention({_OPERANDS}, int key_quant_mode, "
        "int value_quant_mode, *, Tensor? key_dequant_scale=None, "
        f"Tensor? value_dequant_scale=None, {_LENGTHS}, {_LAYOUTS}, int attention_mode=0, "
        "int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, "
        "int? key_dtype=None, int? value_dtype=None, Tensor? sinks=None) -> Tensor",
        f"_C_ascend::npu_kv_quant_sparse_flash_attention({_OPERANDS}, *, int key_quant_mode=1, "
        "int value_quant_mode=1, Tensor? key_dequant_scale=None, "
        f"Tensor? value_dequant_scale=None, {_LENGTHS}, {_LAYOUTS}, int attention_mode=2, "
        "int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, "
        "bool return_softmax_lse=False) -> (Tensor, Tensor, Tensor)",
    )

    @property
    def inputs(self) -> Tensors:
        row = f"{self._keys} 1 {ROW_BYTES}"
        return {
            "query": T(f"{self._rows} heads {LATENT + ROPE}"),
            "key": T(row, "int8"),
            "value": T(f"{row} | {self._keys} 1 {LATENT}", "int8"),
            "sparseIndices": T(f"{self._rows} 1 count", "int32"),
            **self._lengths,
        }

    @property
    def rules(self) -> Rules:
        rows = "(quant_scale_repo_mode, tile_size, rope_head_dim) == (1, 128, 64)"
        return [
            *super().rules,
            Require("quant-modes", "key_quant_mode == value_quant_mode == 2", "Pass 2 for both."),
            Require("row-layout", rows, "Leave them out."),
            Require("int8-entry-size", "sparse_block_size <= 16", "Select smaller blocks."),
        ]

    @property
    def _reads_value(self) -> bool:
        return False

    def _gather(self, requests: Requests, slots: np.ndarray) -> list[np.ndarray]:
        half = requests.call["query"].dtype.numpy
        codes, rope, scales = np.hsplit(requests.read("key", slots), [LATENT, LATENT + 2 * ROPE])
        kernel = partial(dequantise_tiles, dtype=half)
        return [*map_rows(kernel, [codes, scales.view(np.float32)]), rope.view(half)]

    def _query(self, call: Call) -> list[np.ndarray]:
        return np.split(call.array("query"), [LATENT], axis=-1)

    def _operands(
        self, rng: np.random.Generator, query: np.ndarray, rows: tuple[int, ...]
    ) -> Arrays:
        parts = (
            draw(rng, (*rows, LATENT), np.int8),
            draw(rng, (*rows, ROPE), query.dtype),
            draw(rng, (*rows, LATENT // TILE), np.float32, (0.01, 0.02)),
        )
        key = np.concatenate([part.view(np.int8) for part in parts], axis=-1)
        return {"query": query, "key": key, "value": key}
