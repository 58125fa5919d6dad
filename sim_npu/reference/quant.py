"""Quantising to int8."""

import itertools
import struct

import numpy as np

from sim_npu.reference.activation import clamped_glu


def dynamic_quant(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row in steps of its largest magnitude over 127, and that step."""
    x = x.astype(float)
    peak = np.linalg.norm(x, np.inf, axis=-1)
    return np.rint(127 * x / np.where(peak == 0, 1, peak)[..., None]), peak / 127


def group_rows(groups: np.ndarray | None, rows: int, *, totals: bool) -> list[slice]:
    """Each group's rows. Without a list there is one group."""
    if groups is None:
        return [slice(0, rows)]
    ends = groups.tolist() if totals else list(itertools.accumulate(groups.tolist()))
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def smoothed_quant(
    x: np.ndarray, smooth: np.ndarray | None = None, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    if smooth is None:
        return dynamic_quant(x)
    rows = x.reshape(-1, x.shape[-1])
    scaled, parts = np.zeros(rows.shape), group_rows(groups, len(rows), totals=True)
    for own, factors in zip(parts, np.atleast_2d(smooth), strict=True):
        scaled[own] = rows[own] * factors
    return dynamic_quant(scaled.reshape(x.shape))


def quantize(
    x: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    div_mode: bool,
    limits: tuple[int, int] = (-128, 127),
) -> np.ndarray:
    steps = x * scales ** (-1 if div_mode else 1) + (0 if zero_points is None else zero_points)
    return np.rint(steps).clip(*limits)


def quantize_along(
    x: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    div_mode: bool,
    limits: tuple[int, int],
    along: int,
) -> np.ndarray:
    zeros = None if zero_points is None else zero_points.ravel()
    y = quantize(x.swapaxes(along, -1), scales.ravel(), zeros, div_mode, limits)
    return y.swapaxes(along, -1)


def dequant_swiglu_quant(
    x: np.ndarray,
    weight_scale: np.ndarray | None,
    activation_scale: np.ndarray | None,
    quant_scale: np.ndarray | None,
    quant_offset: np.ndarray | None,
    counts: np.ndarray | None,
    activate_left: bool,
    interleaved: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[np.ndarray, np.ndarray]:
    rows, half = x.reshape(-1, x.shape[-1]), x.shape[-1] // 2
    y, scale = np.zeros((len(rows), half)), np.zeros(len(rows))
    channel = np.arange(2 * half)
    gate = channel % 2 == 0 if interleaved else (channel < half) == activate_left
    for g, own in enumerate(group_rows(counts, len(rows), totals=False)):
        weights, smooth, offset = (
            default if table is None else np.atleast_2d(table)[g]
            for table, default in ((weight_scale, 1.0), (quant_scale, 1.0), (quant_offset, 0.0))
        )
        values = rows[own] * (weights if x.dtype.kind == "i" else 1.0)
        if activation_scale is not None:
            values *= activation_scale.ravel()[own, None]
        options = (clamp_limit, glu_alpha, glu_bias) if swiglu_mode else (0.0,)
        active = clamped_glu(values[:, gate], values[:, ~gate], *options)
        if quant_mode:
            y[own], scale[own] = dynamic_quant(active * smooth)
        else:
            y[own] = np.rint(active / smooth + offset).clip(-128, 127)
    return y.reshape(*x.shape[:-1], half), scale.reshape(x.shape[:-1])


def pack_scale(scale: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    """With Python's integers, one element at a time."""

    def packed(value: float, shift: float) -> int:
        (bits,) = struct.unpack("<I", struct.pack("<f", value))
        return 2**46 + max(-256, min(round(shift), 255)) % 512 * 2**37 + bits - bits % 2**13

    return np.vectorize(packed, otypes=[np.int64])(scale, 0.0 if offset is None else offset)


def unpack_scale(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the offset."""
    scale = (packed % 2**32).astype("<u4").view("<f4").astype(float)
    return scale, (packed // 2**37 + 256) % 512 - 256
