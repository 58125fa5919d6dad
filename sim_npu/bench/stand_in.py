"""The workloads that go through the `torch_npu` stand-in."""

import importlib
from typing import Any

import numpy as np

from sim_npu import torch_backend
from sim_npu.bench.harness import SCALE, Bench, Launcher, Workload, mla
from sim_npu.bench.report import Figure, Measurement
from sim_npu.testing import assert_close

_BLOCK_SIZE, _WIDTHS = 128, (512, 64)
_SMALL_POOL, _LARGE_POOL = 16 << 20, 2 << 30


class _Client:
    """A native launch's inputs as `npu` tensors, and the calls that a back end makes on them."""

    def __init__(self, bench: Bench, native: Launcher) -> None:
        torch_backend.install(bench.device)
        self.torch, self.npu = map(importlib.import_module, ("torch", "torch_npu"))
        *arrays, lengths = native.inputs.values()
        self.q, self.q_rope, self.kv, self.kv_rope, self.table = map(self._upload, arrays)
        self.lengths, self.heads = lengths.tolist(), self.q.shape[1]

    def _upload(self, array: np.ndarray) -> Any:
        bits = self.torch.from_numpy(array.view(np.uint8))
        return bits.view(getattr(self.torch, array.dtype.name)).npu()

    def atb(self) -> Any:
        out = self.npu.atb.npu_multi_head_latent_attention(
            *(self.q, self.q_rope, self.kv, self.kv_rope, self.table, self.lengths),
            *(self.heads, SCALE, 1),
        )
        self.torch.npu.synchronize()
        return out

    def fused(self) -> Any:
        kv, kv_rope = (c.view(len(c), 1, _BLOCK_SIZE, -1) for c in (self.kv, self.kv_rope))
        out, _ = self.npu.npu_fused_infer_attention_score_v2(
            *(self.q.unsqueeze(2), kv, kv),
            query_rope=self.q_rope.unsqueeze(2),
            key_rope=kv_rope,
            num_query_heads=self.heads,
            num_key_value_heads=1,
            input_layout="BNSD_NBSD",
            softmax_scale=SCALE,
            block_table=self.table,
            block_size=_BLOCK_SIZE,
            actual_seq_kvlen=self.lengths,
        )
        self.torch.npu.synchronize()
        return out.squeeze(2).transpose(0, 1)


class _Stepper(_Client):
    """Writes each sequence's last token and attends, in a pool that is otherwise uninitialised."""

    def __init__(self, bench: Bench, native: Launcher, pool_bytes: int) -> None:
        super().__init__(bench, native)
        blocks, used = pool_bytes // (2 * _BLOCK_SIZE * sum(_WIDTHS)), len(self.kv)
        pools = [cache.new_empty(blocks, *cache.shape[1:]) for cache in (self.kv, self.kv_rope)]
        pools[0][-used:], pools[1][-used:] = self.kv, self.kv_rope
        self.kv, self.kv_rope = pools
        self.table += blocks - used
        page, row = np.divmod(np.array(self.lengths) - 1, _BLOCK_SIZE)
        batch = len(self.lengths)
        pages = self.table.cpu().numpy()[np.arange(batch), page]
        self.slots = self._upload(pages.astype(np.int64) * _BLOCK_SIZE + row)
        self.token = self.q.new_empty(batch, 1, 1, sum(_WIDTHS)).normal_()
        self.gamma, self.cos = self.q.new_ones(_WIDTHS[0]), self.q.new_ones(batch, 1, 1, _WIDTHS[1])
        self.sin = self.cos * 0

    def __call__(self) -> Any:
        self.npu.npu_kv_rmsnorm_rope_cache(
            *(self.token, self.gamma, self.cos, self.sin, self.slots, self.kv_rope, self.kv),
            cache_mode="PA",
        )
        return self.fused()


def _decode(bench: Bench) -> Measurement:
    native = bench.launcher(mla(128), lengths=[4096] * 8)
    client = _Client(bench, native)
    calls = {"fused attention": client.fused, "ATB": client.atb}
    for call in calls.values():
        assert_close(native()[0], call().cpu().float().numpy())
    seconds = bench.time(native=native, **calls)
    ratios = (
        Figure(f"{name} time / native", seconds[name] / seconds["native"], "<=", 1.1)
        for name in calls
    )
    return native.measured(seconds["fused attention"], *ratios)


def _step(bench: Bench) -> Measurement:
    native = bench.launcher(mla(16), lengths=[1024] * 8, blocks=64)
    native()  # For its cost.
    small, large = (_Stepper(bench, native, size) for size in (_SMALL_POOL, _LARGE_POOL))
    seconds = bench.time(small=small, large=large)
    ratio = Figure("time / 16 MiB pool", seconds["large"] / seconds["small"], "<=", 1.2)
    return native.measured(seconds["large"], ratio)


WORKLOADS = (
    Workload("torch-decode", "8 x 128 heads x 4096, through torch_npu", _decode, needs_torch=True),
    Workload("torch-step", "torch_npu write and decode in a 2 GiB pool", _step, needs_torch=True),
)
