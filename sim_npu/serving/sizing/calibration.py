"""Setting the timing model beside measurements, and fitting it to them."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from sim_npu.device.chips import Chip, find_chip
from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Demand
from sim_npu.device.timing.model import Curve, Timing
from sim_npu.files.timings import Row

_FEWEST_ROWS, _FEWEST_GROUPS, _MOST_FOLDS = 3, 3, 16
_GROUPED_BY = {
    "mla_decode": ("heads", "batch"),
    "attention_decode": ("heads", "kv_heads"),
    "attention_prefill": ("heads", "kv_heads"),
    "matmul": ("n", "k"),
    "grouped_matmul": ("n", "k"),
}
"""Rows that agree in these are too alike to test each other. Collectives go by `ranks`."""


class Sample(NamedTuple):
    row: Row
    chip: Chip
    demand: Demand


def _demand(row: Row) -> Demand | None:
    kind, itemsize = row["kind"], {"int8": 1, "float32": 4}.get(row["dtype"], 2)
    batch, queries, heads = row["batch"], row["q_len"] or 1, row["heads"]
    keys = batch and row["kv_len"]
    m, n, k, top_k, ranks = row["m"], row["n"], row["k"], row["top_k"], row["ranks"] or 1
    match kind:
        case "matmul" if m and n and k:
            return work.matmul(m, k, n, itemsize)
        case "grouped_matmul" if m and n and k and top_k and (total := row["experts"]):
            reached = work.experts_reached(m, top_k, total, total / ranks)
            return work.experts(m * top_k / ranks, reached, k, n, itemsize)
        case "mla_decode" if keys and heads:
            return work.latent_attention(kind, batch, queries, keys, heads)
        case "sparse_attention" if keys and heads and top_k:
            return work.latent_attention(kind, batch * queries, 1, min(keys, top_k), heads)
        case "attention_decode" | "attention_prefill" if keys and heads and row["head_dim"]:
            sizes = batch, queries, keys, heads, row["kv_heads"] or heads, row["head_dim"]
            unmasked = "no mask" in row["includes"] or "dense" in row["includes"]
            return work.attention(kind, *sizes, causal=not unmasked)
        case "indexer" if keys and heads and row["head_dim"]:
            return work.indexer(batch, queries, keys, heads, row["head_dim"])
        case "all_reduce" | "all_gather" | "reduce_scatter" | "all_to_all" if row["bytes"]:
            return work.collective(kind, ranks, row["bytes"])
        case "moe_dispatch" | "moe_combine" if m and k and top_k:
            return work.token_exchange(kind, m, top_k, k, itemsize, ranks)
    return None


def sample_of(row: Row) -> Sample | None:
    """`None` unless the row names a chip that has a profile, and work with all its sizes."""
    try:
        chip = find_chip(row["chip"].partition(" ")[0])
    except ValueError:
        return None
    return Sample(row, chip, demand) if (demand := _demand(row)) else None


def errors(ratios: Iterable[float]) -> tuple[float, float]:
    """The median and 90th percentile of the relative error, from estimated over measured times."""
    median, high = np.percentile(np.abs(np.fromiter(ratios, float) - 1), [50, 90])
    return round(float(median), 3), round(float(high), 3)


def _columns(samples: Sequence[Sample]) -> tuple[np.ndarray, ...]:
    rows = [
        (s.demand.flops, s.demand.bytes, s.demand.parts, s.row["microseconds"] / 1e6)
        for s in samples
    ]
    return tuple(np.array(rows, float).T)


def _fit(samples: Sequence[Sample]) -> Curve:
    """Robust least squares on logarithms. What the rows leave open stays near a first guess."""
    (row, chip, demand), (*sizes, seconds) = samples[0], _columns(samples)
    peak = chip.peak_flops * (1 + demand.int8)
    guess = np.log([1e-5, 1e-8, 0.7 * peak, 1e12, 2])
    most = np.log([1, 1, peak, 1e14, 8])

    def curve(logs: np.ndarray) -> Curve:
        return Curve(demand.kind, row["op"], chip.name, demand.int8, *np.exp(logs).tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log(curve(logs).seconds(*sizes) / seconds), 0.01 * (logs - guess))

    bounds = [-30, -30, 0, 0, 0], most
    best = optimize.least_squares(residuals, guess, bounds=bounds, loss="soft_l1", f_scale=0.1)
    return curve(best.x)


def _validated(samples: Sequence[Sample]) -> Curve:
    curve, (*sizes, seconds) = _fit(samples), _columns(samples)
    keys = [tuple(s.row[c] for c in _GROUPED_BY.get(curve.kind, ("ranks",))) for s in samples]
    groups = {key: index % _MOST_FOLDS for index, key in enumerate(dict.fromkeys(keys))}
    if len(groups) >= _FEWEST_GROUPS and len(samples) > len(groups):
        folds, ratios = np.array([groups[key] for key in keys]), np.empty(len(samples))
        for fold in set(groups.values()):
            others = _fit([s for s, own in zip(samples, folds, strict=True) if own != fold])
            ratios[folds == fold] = (others.seconds(*sizes) / seconds)[folds == fold]
        low, high = np.percentile(1 / ratios, [5, 95]).round(2).tolist()
        spread = min(low, 1), max(high, 1)
        curve = replace(curve, spread=spread, held_out_errors=errors(ratios))
    flops, nbytes, parts = ((int(each.min()), int(each.max())) for each in sizes)
    sources = sorted({s.row["source"].partition(" ")[0] for s in samples})
    rounded: dict[str, Any] = {
        name: float(f"{x:.4g}") for name, x in vars(curve).items() if isinstance(x, float)
    }
    return replace(
        curve, **rounded, rows=len(samples), flops=flops, bytes=nbytes, parts=parts, sources=sources
    )


def refit(rows: Iterable[Row], base: Sequence[Curve] = ()) -> Timing:
    """A curve for each kind, implementation, chip and dtype, and `base` for the other kinds."""
    series: dict[object, list[Sample]] = collections.defaultdict(list)
    for sample in filter(None, map(sample_of, rows)):
        if sample.row["microseconds"] and (demand := sample.demand).kind:
            series[demand.kind, sample.row["op"], sample.row["chip"], demand.int8].append(sample)
    curves = [_validated(each) for each in series.values() if len(each) >= _FEWEST_ROWS]
    if not curves:
        raise ValueError(
            f"Nothing to fit: expected {_FEWEST_ROWS} measured rows or more that share their kind, "
            "op, chip and dtype."
        )
    covered = {(curve.kind, curve.int8) for curve in curves}
    return Timing([*curves, *(c for c in base if (c.kind, c.int8) not in covered)])
