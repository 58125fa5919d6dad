"""Setting the timing model beside measurements, and fitting it to them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from sim_npu.device.chips import Chip, find_chip
from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Demand
from sim_npu.device.timing.model import Curve, Timing
from sim_npu.files.measurements import NEEDS, NO_CURVE, Row

_FEWEST_ROWS, _FEWEST_GROUPS, _MOST_FOLDS = 3, 3, 16
_LOOSE, _FIRM = 0.01, 0.1
"""How hard a fit is drawn to a number of its first guess, if some row shows it and if none does."""
_GROUPED_BY = {
    "mla_decode": ("heads", "batch"),
    "attention_decode": ("heads", "kv_heads"),
    "attention_prefill": ("heads", "kv_heads"),
    "matmul": ("n", "k"),
    "grouped_matmul": ("n", "k"),
}
"""Rows that agree in these are too alike to test each other. Collectives go by `ranks`."""
_HALVES = {"": 2, "float16": 2, "bfloat16": 2}
_PRODUCTS = _HALVES | {"int8": 1, "float32": 4, "w4a8": 0.5, "int4": 0.5}
_LATENTS = _HALVES | {"int8": 1}
_ITEMSIZES: dict[str, Mapping[str, float]] = {
    "matmul": _PRODUCTS | {"w8a16": 1, "w4a16": 0.5},
    "grouped_matmul": _PRODUCTS,
    **dict.fromkeys(("mla_decode", "sparse_attention"), _LATENTS),
    **dict.fromkeys(("attention_decode", "attention_prefill", "indexer"), _HALVES),
    **dict.fromkeys(("moe_dispatch", "moe_combine"), _LATENTS | {"float32": 4}),
}
"""The dtypes that each kind can be estimated in. A collective takes any: it has `bytes`."""
_FITTED = {
    **dict.fromkeys(("matmul", "grouped_matmul"), (*_HALVES, "int8")),
    **dict.fromkeys(("mla_decode", "sparse_attention"), tuple(_HALVES)),
}
"""Where only some of those have curves. The others borrow one, and must not bend it."""


class Sample(NamedTuple):
    row: Row
    chip: Chip
    demand: Demand

    @property
    def op(self) -> str:
        """A profile's kernels are what a program gets when it names no implementation."""
        return "" if self.row["profiled"] else self.row["op"]


def _demand(row: Row, itemsize: float) -> Demand:
    kind, batch, queries, keys = row["kind"], row["batch"] or 1, row["q_len"] or 1, row["kv_len"]
    m, n, k, top_k, ranks = row["m"], row["n"], row["k"], row["top_k"], row["ranks"] or 1
    heads, latent = row["heads"], int(512 * itemsize) + 128
    match kind:
        case "matmul":
            if row["dtype"].endswith("a16"):  # Weights are widened, and multiplied as floats.
                one = work.matmul(m, k, n)
                one = one._replace(bytes=one.bytes - int(k * n * (2 - itemsize)))
            else:
                one = work.matmul(m, k, n, itemsize)
            parts = batch * one.parts if one.int8 else one.parts
            return one._replace(flops=batch * one.flops, bytes=batch * one.bytes, parts=parts)
        case "grouped_matmul":
            reached = work.experts_reached(m, top_k, row["experts"], row["experts"] / ranks)
            return work.experts(m * top_k / ranks, reached, k, n, itemsize)
        case "mla_decode":
            return work.latent_attention(kind, batch, queries, keys, heads, latent)
        case "sparse_attention":
            return work.latent_attention(kind, batch * queries, 1, min(keys, top_k), heads, latent)
        case "attention_decode" | "attention_prefill":
            sizes = batch, queries, keys, heads, row["kv_heads"] or heads, row["head_dim"]
            unmasked = any(word in row["includes"].lower() for word in ("no mask", "dense"))
            return work.attention(kind, *sizes, causal=not unmasked)
        case "indexer":
            return work.indexer(batch, queries, keys, heads, row["head_dim"])
        case "moe_dispatch" | "moe_combine":
            return work.token_exchange(kind, m, top_k, k, int(itemsize), ranks)
    return work.collective(kind, ranks, row["bytes"])


def sample_of(row: Row) -> Sample | str:
    """The row's chip and work, or else why it has no estimate."""
    kind, dtype = row["kind"], row["dtype"]
    if kind not in NEEDS:
        return NO_CURVE
    try:
        chip = find_chip(row["chip"].partition(" ")[0])
    except ValueError:
        return f"no chip is called {row['chip'][:40]!r}" if row["chip"] else "no chip is named"
    if missing := [size for size in NEEDS[kind] if not row[size]]:
        return f"no {' or '.join(missing)} is given"
    if kind in _ITEMSIZES and dtype not in _ITEMSIZES[kind]:
        return f"the model lacks this work in {dtype}"
    demand = _demand(row, _ITEMSIZES.get(kind, {}).get(dtype, 0))
    borrows = kind in _FITTED and dtype not in _FITTED[kind]
    return Sample(row, chip, demand._replace(other_dtype=dtype) if borrows else demand)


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


def _fit(samples: Sequence[Sample], prior: Curve | None) -> Curve:
    """Robust least squares on logarithms. What the rows leave open stays near a first guess."""
    (_, chip, demand), (*sizes, seconds) = samples[0], _columns(samples)
    peak = chip.peak_flops * (1 + demand.int8)
    least, most = [-30, -30, 0, 0, 0], np.log([1, 1, peak, 1e14, 8])
    guess, pull = np.log([1e-5, 1e-8, 0.7 * peak, 1e12, 2]), np.full(5, _LOOSE)
    if prior:
        own = find_chip(prior.chip)
        wider = chip.bandwidth / own.bandwidth if chip.bandwidth and own.bandwidth else 1
        quicker = peak / (own.peak_flops * (1 + prior.int8))
        rates = prior.flops_per_second * quicker, prior.bytes_per_second * wider
        guess = np.log([prior.fixed, prior.per_part, *rates, prior.p]).clip(least, most)
        overhead = prior.fixed + prior.per_part * sizes[2]
        longest = np.argmax([overhead, sizes[0] / rates[0], sizes[1] / rates[1]], axis=0)
        pull[:4] = np.where(np.isin([0, 0, 1, 2], longest), _LOOSE, _FIRM)

    def curve(logs: np.ndarray) -> Curve:
        return Curve(demand.kind, samples[0].op, chip.name, demand.int8, *np.exp(logs).tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log(curve(logs).seconds(*sizes) / seconds), pull * (logs - guess))

    bounds = least, most
    best = optimize.least_squares(residuals, guess, bounds=bounds, loss="soft_l1", f_scale=0.1)
    return curve(best.x)


def _validated(samples: Sequence[Sample], prior: Curve | None) -> Curve:
    curve, (*sizes, seconds) = _fit(samples, prior), _columns(samples)
    keys = [tuple(s.row[c] for c in _GROUPED_BY.get(curve.kind, ("ranks",))) for s in samples]
    groups = {key: index % _MOST_FOLDS for index, key in enumerate(dict.fromkeys(keys))}
    if len(groups) >= _FEWEST_GROUPS and len(samples) > len(groups):
        folds, ratios = np.array([groups[key] for key in keys]), np.empty(len(samples))
        for fold in set(groups.values()):
            others = _fit([s for s, own in zip(samples, folds, strict=True) if own != fold], prior)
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


def refit(rows: Iterable[Row], base: Timing) -> list[Curve]:
    """A curve for each kind, implementation, chip and dtype. `base` gives the first guesses.

    Rows whose chip has a remark, as in `A3 (new driver)`, are fitted apart.
    """
    series: dict[object, list[Sample]] = collections.defaultdict(list)
    for s in (sample_of(row) for row in rows if row["microseconds"]):
        if isinstance(s, Sample) and s.demand.kind and not s.demand.other_dtype:
            remark = s.row["chip"].partition(" ")[2]
            series[s.demand.kind, s.op, s.chip.name, remark, s.demand.int8].append(s)
    curves = [
        _validated(each, base.curve(each[0].demand, each[0].op, each[0].chip))
        for each in series.values()
        if len(each) >= _FEWEST_ROWS
    ]
    if not curves:
        raise ValueError(
            f"Nothing to fit: expected {_FEWEST_ROWS} measured rows or more that share their kind, "
            "op and chip, all in 16-bit floats or all in int8. In a profile each shape is one row."
        )
    return curves
