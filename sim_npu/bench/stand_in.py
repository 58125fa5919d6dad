"""The workloads that go through the `torch_npu` stand-in."""

import copy
import importlib
import time
from functools import partial
from typing import Any

import numpy as np

from sim_npu.bench.harness import SCALE, Bench, Launcher, Workload, mla
from sim_npu.bench.peers import to_torch
from sim_npu.bench.report import Figure, Measurement
from sim_npu.testing import assert_close

_BLOCK_SIZE, _WIDTHS = 128, (512, 64)
_SMALL_POOL, _LARGE_POOL = 16 << 20, 2 << 30
_HEADS, _HALF, _PROGRAMS = 12, 32, 48
_SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
_SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
_SMOLLM2 |= {"tie_word_embeddings": True}


class _Client:
    """A native launch's inputs as `npu` tensors, and the calls that a back end makes on them."""

    def __init__(self, bench: Bench, native: Launcher) -> None:
        self.torch, self.npu, _ = bench.installed()
        *arrays, lengths = native.inputs.values()
        self.q, self.q_rope, self.kv, self.kv_rope, self.table = (to_torch(x).npu() for x in arrays)
        self.lengths, self.heads = lengths.tolist(), self.q.shape[1]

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
        self.slots = to_torch(pages.astype(np.int64) * _BLOCK_SIZE + row).npu()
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
    return bench.race(large, within={"16 MiB pool": (small, 1.2)}, work=native.op.cost())


def _model(bench: Bench) -> Measurement:
    (torch, _, dtype), transformers = bench.installed(), importlib.import_module("transformers")
    config = transformers.LlamaConfig(**_SMOLLM2)
    host = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model, sanitizer = copy.deepcopy(host).npu(), bench.device.sanitizer

    def generate(model: Any, mode: str = sanitizer.mode) -> Any:
        before, sanitizer.mode = sanitizer.mode, mode
        prompt = torch.arange(3, 23, device=model.device)[None]
        tokens = model.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
        sanitizer.mode = before
        return tokens

    others = {"cpu": (partial(generate, host), 2.5)}
    others["no sanitizer"] = partial(generate, model, "off"), 1.2
    work = 2 * 27 * host.num_parameters(), 2 * 8 * host.num_parameters()
    return bench.race(partial(generate, model), within=others, work=work)


def _streams(bench: Bench) -> Measurement:
    torch, seconds = bench.installed()[0], []
    x, main = torch.ones(4, device="npu"), torch.npu.current_stream()
    for _ in range(50_000):
        # PyTorch's own would come round again after 32.
        start, side = time.perf_counter(), torch.npu.Stream.of(bench.device.stream(), 0)
        side.wait_stream(main)
        with side:
            x.add_(1)
        main.wait_stream(side)
        seconds.append(time.perf_counter() - start)
    first, last = (float(np.median(part)) for part in (seconds[:5000], seconds[-5000:]))
    return Measurement(last, 4, 32, [Figure("last steps / first", last / first, "<=", 1.2)])


def _rotary(tokens: int, most: float | None, bench: Bench) -> Measurement:
    torch, _, dtype = bench.installed()
    from sim_npu.bench.rotary import rotate

    angles = 2 * torch.pi * torch.rand(128, _HALF)
    table = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    x, positions = torch.randn(tokens, _HEADS, 2 * _HALF).to(dtype), torch.randperm(128)[:tokens]
    tensors = [each.npu() for each in (x, table, positions)]

    def ours() -> None:
        rotate[(min(tokens, _PROGRAMS),)](*tensors, tokens, _HEADS, _HALF)
        torch.npu.synchronize()

    def cpu() -> None:
        """The fastest way found to write it. The products are exact, so the results are equal."""
        first, second = x.float().chunk(2, -1)
        cos, sin = table.index_select(0, positions)[:, None].float().chunk(2, -1)
        x[..., :_HALF] = (first * cos).addcmul_(second, sin, value=-1)
        x[..., _HALF:] = (second * cos).addcmul_(first, sin)

    ours()
    cpu()
    assert torch.equal(tensors[0].cpu(), x), "The Triton kernel and PyTorch disagree."
    seconds = bench.time(ours=ours, cpu=cpu)
    figure = Figure("time / cpu", seconds["ours"] / seconds["cpu"], "<=", most)
    moved = 2 * x.nbytes + table[positions].nbytes
    return Measurement(seconds["ours"], 3 * x.numel(), moved, [figure], {"cpu": seconds["cpu"]})


WORKLOADS = (
    Workload(
        "torch-model", "8 tokens from a model of SmolLM2-135M's shape", _model, needs_torch=True
    ),
    Workload("torch-streams", "50,000 steps, each on a new stream", _streams, needs_torch=True),
    Workload("torch-decode", "8 x 128 heads x 4096, through torch_npu", _decode, needs_torch=True),
    Workload("torch-step", "torch_npu write and decode in a 2 GiB pool", _step, needs_torch=True),
    *(
        Workload(
            f"triton-{tokens}",
            f"a rotary Triton kernel, {tokens} x {_HEADS} heads x {2 * _HALF}",
            partial(_rotary, tokens, most),
            needs_torch=True,
            needs_triton=True,
        )
        for tokens, most in ((1, None), (128, 5.0))
    ),
)
