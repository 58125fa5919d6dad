"""The gated delta rule over prompts, with the heads of Qwen3.5."""

import importlib
from functools import partial
from typing import Any

from sim_npu.bench import machine
from sim_npu.bench.harness import Bench, Launcher, Workload
from sim_npu.bench.peers import to_torch
from sim_npu.bench.report import Figure, Measurement
from sim_npu.ops.linear_attention.prefill import ChunkGatedDeltaRuleFwd

_RULE = ChunkGatedDeltaRuleFwd(layout="BSND", output_final_state=True, use_qk_l2norm_in_kernel=True)
_SHORT, _LONG = 1 << 12, 1 << 15
_SLACK = 1.25
"""How far above proportion the long prompt may come out."""


def _launcher(bench: Bench, tokens: int) -> Launcher:
    return bench.launcher(_RULE, lengths=[tokens], key_heads=16, heads=32)


def _in_pytorch(chunk: int, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    """One request in float32, a chunk at a time, which keeps what it works on in the CPU's cache.

    Heads lead, and those that share a key share its products too.
    """
    torch = importlib.import_module("torch")
    state, out, shared = state[0].clone(), torch.empty_like(v), v.shape[2] // k.shape[2]
    unseen = torch.ones(chunk, chunk, dtype=torch.bool).triu(1)
    for start in range(0, v.shape[1], chunk):
        rows = slice(start, start + chunk)
        queries, keys, values, gates, betas = (
            x[0, rows].transpose(0, 1).float().contiguous() for x in (q, k, v, g, beta)
        )
        queries, keys = (
            (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(q.dtype).float()
            for x in (queries, keys)
        )
        total, betas = gates.cumsum(-1)[..., None], betas[..., None]
        decay = (total - total.mT).masked_fill_(unseen, -torch.inf).exp_()
        scores, overlaps = ((x @ keys.mT).repeat_interleave(shared, 0) for x in (queries, keys))
        queries, keys = (x.repeat_interleave(shared, 0) for x in (queries, keys))
        since, last = total.exp(), total[:, -1:]
        errors = values.baddbmm_(keys * since, state, alpha=-1).mul_(betas)
        lower = overlaps.mul_(decay).mul_(betas)
        writes = torch.linalg.solve_triangular(lower, errors, upper=False, unitriangular=True)
        result = (queries.mul_(since) @ state).baddbmm_(scores.mul_(decay), writes)
        out[0, rows] = result.mul_(_RULE.scale).transpose(0, 1)
        state.mul_(last.exp()).baddbmm_(keys.mul_((last - total).exp()).mT, writes)
    return out


def _race(bench: Bench) -> Measurement:
    ours = _launcher(bench, _SHORT)
    inputs = [to_torch(x) for x in ours.inputs.values() if x.dtype.kind != "i"]
    peers = {f"PyTorch, chunks of {n}": partial(_in_pytorch, n, *inputs) for n in (32, 64)}
    return bench.race(ours, peers)


def _growth(bench: Bench) -> Measurement:
    short, long = _launcher(bench, _SHORT), _launcher(bench, _LONG)
    seconds, most = bench.time(short=short, long=long), _SLACK * _LONG / _SHORT
    figures = [Figure(f"time / at {_SHORT}", seconds["long"] / seconds["short"], "<=", most)]
    for few, many in zip(machine.extra_memory(short), machine.extra_memory(long), strict=True):
        growth = _peak(long, many) / _peak(short, few)
        figures += [Figure(f"peak memory / at {_SHORT}", growth, "<=", most), many]
    return long.measured(seconds["long"], *figures)


def _peak(launcher: Launcher, extra: Figure) -> float:
    """The MiB that a launch takes, with its output, which is as large as its values."""
    return extra.value + launcher.inputs["value"].nbytes / 2**20


WORKLOADS = (
    Workload("delta-rule", f"16 + 32 heads x 128 x {_SHORT} tokens", _race, needs_torch=True),
    Workload("delta-rule-long", f"16 + 32 heads x 128 x {_LONG} tokens", _growth),
)
