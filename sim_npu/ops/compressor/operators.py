"""DeepSeek-V4's compressor and GLM-5.3-Flash's key pool."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import compressor as kernels
from sim_npu.ops.compressor.pooling import STATE, TABLE, Pooling
from sim_npu.ops.define import ANY, Require, Rules, T, Tensors, TorchCall, register
from sim_npu.ops.define.indexing import take
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.protocol import Arrays, Rows, Taint
from sim_npu.ops.define.rows import map_rows, row_taint
from sim_npu.ops.define.samples import GAINS, draw, rotations
from sim_npu.reference import compressor as reference
from sim_npu.tensor.buffer import Data

_STYLES = {1: "half", 2: "interleave"}
_TABLE = T("table_rows table_width", "int32")
_TOTALS, _EACH = (T(axis, "int32", optional=True) for axis in ("batch+1", "batch"))


def _as_packed(inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and their totals, as the references take them."""
    x = inputs["x"]
    return x.reshape(-1, x.shape[-1]), inputs.get("cuSeqlens", np.arange(len(x) + 1) * x.shape[1])


def _result_rows(inputs: Arrays, sizes: Sizes) -> np.ndarray:
    """Where the entries go that the references give packed."""
    counts = inputs.get("seqused", np.diff(_as_packed(inputs)[1]))
    starts, ratio = inputs.get("startPos", 0 * counts), sizes["cmp_ratio"]
    entries = reference.finished_entries(starts, counts, ratio)
    if "cuSeqlens" in inputs:
        return np.arange(len(entries))
    return np.array([b * sizes["entries"][1] + g - starts[b] // ratio for b, g in entries], int)


def _padded(entries: np.ndarray, rows: np.ndarray, sizes: Sizes) -> np.ndarray:
    whole = np.zeros((*sizes["entries"], entries.shape[1]))
    whole.reshape(-1, entries.shape[1])[rows] = entries
    return whole


@register
class Compressor(Pooling):
    """Pools each `cmpRatio` tokens into one entry, which is then normed and partly rotated.

    A token's state is `x @ wkv.T`, and then the scores `x @ wgate.T + ape[position % cmpRatio]`. It
    is stored through the table, unless its page is 0. Each channel of an entry has its own softmax
    over the tokens. With a `coff` of 2 those give their second half of the channels, and the run
    before them its first. Finished entries are packed in request order, or by request for an `x` of
    rank 3. The other rows stay unwritten. The rotary tables have a row for each row of the result.
    """

    rope_head_dim: int = param(64, Int(), "Must be 64.")
    coff: int = param(1, Int(), "1, or 2 if an entry pools the run before its own too.")
    rotary_mode: int = param(2, Int(), "1 pairs the halves, and 2 neighbouring channels.")
    cache_mode: int = param(1, Int(), "Must be 1: the states are paged.")

    state_weights = ("wkv", "wgate", "ape")
    modes = {"overlapped": {"coff": 2}, "plain": {"cmp_ratio": 128, "rotary_mode": 1}}
    torch = TorchCall(
        "_C_ascend::compressor(Tensor x, Tensor wkv, Tensor wgate, Tensor(a!) state_cache, "
        "Tensor ape, Tensor norm_weight, Tensor rope_sin, Tensor rope_cos, "
        "Tensor? state_block_table, Tensor? cu_seqlens, Tensor? seqused, Tensor? start_pos, "
        "int rope_head_dim, int cmp_ratio, int coff, float norm_eps, int rotary_mode, "
        "int cache_mode) -> Tensor"
    )

    @property
    def _runs(self) -> int:
        return self.coff

    @property
    def inputs(self) -> Tensors:
        fix = "Give packed tables min(tokens, tokens // cmp_ratio + requests) rows."
        angles = T("*entries rope_head_dim", "float", shape_rule="rotary-tables", fix=fix)
        return {
            **self._operands,
            "normWeight": T("width/coff", "float"),
            "ropeSin": angles,
            "ropeCos": angles,
            TABLE: T(_TABLE.axes, "int32", optional=True),
            "cuSeqlens": _TOTALS,
            "seqused": _EACH,
            "startPos": _EACH,
        }

    @property
    def rules(self) -> Rules:
        hidden = "hidden % 512 == 0 and 1024 <= hidden <= 10240"
        return [
            Require("coff", "coff in (1, 2)", "Pass 2 for entries that overlap."),
            Require("rotary-width", "rope_head_dim == 64", "Pass 64."),
            Require("rotary-mode", "rotary_mode in (1, 2)", "Pass 2 to pair neighbours."),
            Require("cache-mode", "cache_mode == 1", "Pass 1, and a block table."),
            Require("block-table", f"{TABLE} is not None", "The states are always paged."),
            *super().rules,
            Require("hidden-size", hidden, "Pad x and both weights with zeros."),
            "rotary-tables",
        ]

    def _states(self, call: Call, x: Data, positions: np.ndarray) -> Data:
        weights = map(call.bits, self.state_weights)
        return map_rows(kernels.biased_states, [x, positions % self.cmp_ratio], *weights)[0]

    def _entries(self, call: Call, windows: Data, rows: np.ndarray) -> Rows:
        cos, sin = (call.data(x).reshape(-1, self.rope_head_dim) for x in ("ropeCos", "ropeSin"))
        style, dtype, grid = _STYLES[self.rotary_mode], call["x"].dtype.numpy, (len(cos),)
        kernel = partial(kernels.compress, style=style, dtype=dtype)
        shared = call.bits("normWeight"), np.float32(self.norm_eps)
        (entries,) = map_rows(kernel, [windows, take(cos, rows), take(sin, rows)], *shared)
        poison = row_taint(call, grid, normWeight=(), ropeCos=grid, ropeSin=grid)
        return Rows(rows, entries, poison and Taint(poison.rows[rows], poison.origin))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = dict(self._sample(rng, dtype, size))
        rows = self.known_axes({name: x.shape for name, x in arrays.items()})["entries"]
        arrays["ropeCos"], arrays["ropeSin"] = rotations(rng, rows, np.dtype(np.float32)).values()
        arrays["normWeight"] = draw(rng, (size.head_dim,), np.float32, GAINS)
        return {name: arrays[name] for name in self.inputs if name in arrays}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        sizes = self._bound({name: array.shape for name, array in inputs.items()})
        (x, totals), rows = _as_packed(inputs), _result_rows(inputs, sizes)
        wkv, wgate, cache, ape, gain = (
            inputs[n] for n in ("wkv", "wgate", STATE, "ape", "normWeight")
        )
        sin, cos = (inputs[n].reshape(-1, self.rope_head_dim)[rows] for n in ("ropeSin", "ropeCos"))
        lengths = totals, inputs.get("startPos", 0 * totals[1:]), inputs.get("seqused")
        entries, cache = reference.compressor(
            *(x, wkv, wgate, cache, ape, gain, sin, cos, inputs[TABLE]),
            *lengths,
            epsilon=self.norm_eps,
            rotary_mode=_STYLES[self.rotary_mode],
        )
        return _padded(entries, rows, sizes), cache


@register
class KeyPool(Pooling):
    """Compressor with a `coff` of 1, whose entries are neither normed nor rotated.

    Instead each token's key gets a layer norm, if there are a weight and a bias. The stored scores
    are without `ape`, which is added as they are pooled. The device's limits on the hidden size
    are unknown, so none is checked.
    """

    state_weights = ("wkv", "wgate", "normWeight", "normBias")
    torch = TorchCall(
        "cann_ops_transformer::key_pool(Tensor hidden_states, Tensor wk, Tensor gate_weight, "
        "Tensor ape, Tensor(a!) state_cache, Tensor cache_block_table, Tensor start_pos, *, "
        "Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? cos=None, Tensor? sin=None, "
        "Tensor? cu_seqlens=None, Tensor? seqused=None, int cmp_ratio=4, float norm_eps=1e-06, "
        "int rotary_mode=1) -> Tensor",
        names={
            "hidden_states": "x",
            "wk": "wkv",
            "gate_weight": "wgate",
            "cache_block_table": TABLE,
        },
    )

    @property
    def inputs(self) -> Tensors:
        norm, reserved = T("width", "float", optional=True), T(dtype=ANY, optional=True)
        return {
            **self._operands,
            TABLE: _TABLE,
            "startPos": T("batch", "int32"),
            "normWeight": norm,
            "normBias": norm,
            "cuSeqlens": _TOTALS,
            **dict.fromkeys(("cos", "sin", "seqused"), reserved),
        }

    @property
    def rules(self) -> Rules:
        pair = "(normWeight is None) == (normBias is None)"
        return [
            Require("norm-pair", pair, "Pass both, or neither."),
            Require("reserved", "cos is sin is seqused is None", "Leave them out."),
            *super().rules,
        ]

    def _states(self, call: Call, x: Data, positions: np.ndarray) -> Data:
        weights = (call.bits(slot) if slot in call else None for slot in self.state_weights)
        return map_rows(kernels.normed_states, [x], *weights, np.float32(self.norm_eps))[0]

    def _entries(self, call: Call, windows: Data, rows: np.ndarray) -> Rows:
        kernel = partial(kernels.pool_keys, dtype=call["x"].dtype.numpy)
        (entries,) = map_rows(kernel, [windows], call.bits("ape"))
        return Rows(rows, entries, row_taint(call, rows.shape, ape=()))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = dict(self._sample(rng, dtype, size))
        if np.ptp(arrays.pop("seqused", 0)):
            raise ValueError("Unless they are packed, all requests bring as many tokens.")
        arrays["normWeight"] = draw(rng, (size.head_dim,), np.float32, GAINS)
        arrays["normBias"] = draw(rng, (size.head_dim,), np.float32)
        return {name: arrays[name] for name in self.inputs if name in arrays}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        sizes = self._bound({name: array.shape for name, array in inputs.items()})
        x, totals = _as_packed(inputs)
        wk, wgate, ape, cache, table = (inputs[n] for n in ("wkv", "wgate", "ape", STATE, TABLE))
        entries, cache = reference.key_pool(
            *(x, wk, wgate, ape, cache, table, totals, inputs["startPos"]),
            *(inputs.get("normWeight"), inputs.get("normBias")),
            epsilon=self.norm_eps,
        )
        return _padded(entries, _result_rows(inputs, sizes), sizes), cache
