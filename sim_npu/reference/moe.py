"""Mixture of experts, one token or one expert at a time. Ties go to the lower index."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from sim_npu.reference._numbers import rounded
from sim_npu.reference.activation import clamped_glu, situ_glu
from sim_npu.reference.matmul import weight_quant_matmul
from sim_npu.reference.quant import dynamic_quant, group_rows, unpack_scale

Inputs = Mapping[str, np.ndarray]


def _best(scores: Sequence[float], count: int, among: Iterable[int]) -> list[int]:
    return sorted(among, key=lambda at: (-scores[at], at))[:count]


def gate(
    x: np.ndarray,
    bias: np.ndarray | None,
    k: int,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 0.0,
) -> list[np.ndarray]:
    p = np.exp(x - (np.logaddexp(0, x) if norm_type else np.logaddexp.reduce(x, 1, keepdims=True)))
    size, chosen = x.shape[1] // group_count, []
    for rank in (p + (0 if bias is None else bias)).tolist():
        groups = (sorted(rank[g * size : (g + 1) * size]) for g in range(group_count))
        scores = [sum(group[-1 - group_select_mode :]) for group in groups]
        kept = _best(scores, k_group, range(group_count))
        chosen.append(_best(rank, k, (e for e in range(len(rank)) if e // size in kept)))
    y = np.array([row[experts] for row, experts in zip(p, chosen, strict=True)])
    total = y.sum(axis=1, keepdims=True) + eps if norm_type or renorm else 1
    return [routed_scaling_factor * y / total, np.array(chosen), p * out_flag]


def gate_by_hash(
    x: np.ndarray,
    bias: np.ndarray | None,
    ids: np.ndarray | None,
    table: np.ndarray | None,
    image_bias: np.ndarray | None,
    replicas: np.ndarray | None,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    image_sentinel_lo: int,
    image_sentinel_count: int,
) -> list[np.ndarray]:
    """The device rounds `1 + exp(x)` to float32, which no tolerance covers for a very low x."""
    if norm_type == 2:
        s = np.sqrt(np.log(rounded(1 + np.exp(x), np.float32)))
        ranks = s if bias is None else s + bias
        chosen = np.array([_best(rank, k, range(len(rank))) for rank in ranks.tolist()])
    else:
        _, chosen, s = gate(x, bias, k, k_group, group_count, group_select_mode, 0, norm_type, True)
    for t, token in enumerate([] if ids is None else ids.tolist()):
        token = 0 if token == -1 else token
        if image_bias is not None and token - image_sentinel_lo in range(image_sentinel_count):
            chosen[t] = _best(s[t] + image_bias, k, range(x.shape[1]))
        elif table is not None and k_group == group_count:
            chosen[t] = table.flat[token * k : token * k + k]
    y = np.array([row[experts] for row, experts in zip(s, chosen, strict=True)])
    total = y.sum(axis=1, keepdims=True) + eps if norm_type or renorm else 1
    if replicas is not None:
        chosen = np.array([replicas[t % len(replicas), row] for t, row in enumerate(chosen)])
    return [routed_scaling_factor * y / total, chosen, s * out_flag]


def gate_softmax(x: np.ndarray, finished: np.ndarray | None, k: int) -> list[np.ndarray]:
    y, experts, _ = gate(x.reshape(-1, x.shape[-1]), None, k)
    if finished is not None:
        experts[finished.ravel()] = x.shape[-1]
    rows = np.array([[j * len(y) + t for j in range(k)] for t in range(len(y))])
    return [each.reshape(*x.shape[:-1], k) for each in (y, experts, rows)]


def dequant_situ_quant(
    x: np.ndarray,
    weight_scale: np.ndarray,
    token_scale: np.ndarray,
    beta: float,
    linear_beta: float,
) -> tuple[np.ndarray, np.ndarray]:
    return dynamic_quant(situ_glu(x * np.outer(token_scale, weight_scale), beta, linear_beta))


def route(
    x: np.ndarray,
    expert_idx: np.ndarray,
    scale: np.ndarray | None,
    offset: np.ndarray | None,
    kept: int,
    low: int,
    high: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    row_idx_type: int,
) -> list[np.ndarray]:
    ids, choices = expert_idx.ravel().tolist(), expert_idx.shape[1]
    pairs = sorted(range(len(ids)), key=lambda pair: (ids[pair] < low, ids[pair]))
    routed = [pair for pair in pairs if low <= ids[pair] < high]
    rows, scales, row_of = np.zeros((kept, x.shape[1])), np.zeros(kept), np.full(len(ids), -1)
    row_of[routed] = range(len(routed))
    for row, pair in enumerate(routed[:kept]):
        token = x[pair // choices]
        if quant_mode == 1:
            smooth = 1 if scale is None else scale[(ids[pair] - low) % len(scale)]
            rows[row], scales[row] = dynamic_quant(token * smooth)
        elif quant_mode == 0 and scale is not None and offset is not None:
            rows[row] = np.rint(token * scale + offset).clip(-128, 127)
        else:
            rows[row], scales[row] = token, 0 if scale is None else scale[pair // choices]
    counts = [ids.count(expert) for expert in range(low, high)]
    listed = [(low + at, count) for at, count in enumerate(counts) if count]
    tokens = np.cumsum(counts), counts, listed + [(0, 0)] * (expert_num - len(listed))
    flagged = np.array(tokens[expert_tokens_num_type]) * expert_tokens_num_flag
    return [rows, np.array(pairs) if row_idx_type else row_of, flagged, scales]


def permute(tokens: np.ndarray, indices: np.ndarray, kept: int) -> list[np.ndarray]:
    pairs = [pair for _, pair in sorted((e, pair) for pair, e in enumerate(indices.flat))]
    rows = [tokens[pair * len(tokens) // len(pairs)] for pair in pairs[:kept]]
    return [np.array(rows), np.array([pairs.index(pair) for pair in range(len(pairs))])]


def unpermute(rows: np.ndarray, indices: np.ndarray, probs: np.ndarray | None) -> np.ndarray:
    weights = np.ones((len(indices), 1)) if probs is None else probs
    out = np.zeros((len(weights), rows.shape[1]))
    for ((token, _), weight), row in zip(np.ndenumerate(weights), indices, strict=True):
        if weight and row < len(rows):
            out[token] += weight * rows[row]
    return out


def finalize(
    rows: np.ndarray,
    indices: np.ndarray,
    scales: np.ndarray | None,
    skip1: np.ndarray | None,
    skip2: np.ndarray | None,
    bias: np.ndarray | None,
    experts: np.ndarray | None,
    drop_pad_mode: int,
) -> np.ndarray:
    weights = np.ones((len(indices), 1)) if scales is None else scales
    (tokens, choices), rows = weights.shape, rows.reshape(-1, rows.shape[-1])
    out = np.zeros((tokens, rows.shape[1])) + sum(x for x in (skip1, skip2) if x is not None)
    for (t, k), weight in np.ndenumerate(weights):
        row = indices[k * tokens + t if drop_pad_mode < 2 else t * choices + k]
        out[t] += 0 if row == -1 else weight * rows[row]
        out[t] += 0 if bias is None or experts is None else weight * bias[experts[t, k]]
    return out


def grouped_matmul(inputs: Inputs, *, totals: bool, transposed: bool = False) -> np.ndarray:
    """For inputs under the operator's slot names, with the weights stacked. int32 ones are int4."""
    x, weights = inputs["x"], inputs["weight"]
    per_element = 8 if weights.dtype == np.int32 else 1
    columns = weights.shape[1] if transposed else weights.shape[2] * per_element
    out = np.zeros((len(x), columns))
    for e, own in enumerate(group_rows(inputs.get("groupList"), len(x), totals=totals)):
        rows = x[own].astype(float)
        bias = inputs["bias"][e].astype(float) if "bias" in inputs else 0
        if "antiquantScale" in inputs:
            scale, offset = (inputs[f"antiquant{s}"][e].astype(float) for s in ("Scale", "Offset"))
            run = x.shape[1] * columns // scale.size
            y = weight_quant_matmul(rows, weights[e], scale, offset, None, x.dtype, run, transposed)
            y += bias
        else:
            y = rows @ (weights[e].T if transposed else weights[e]).astype(float) + bias
        if "scale" in inputs and inputs["scale"].dtype == np.int64:
            scale, offset = unpack_scale(inputs["scale"][e])
            y = np.rint(y * scale + offset).clip(-128, 127)
        elif "scale" in inputs:
            y *= inputs["scale"][e].astype(float)
        out[own] = y * inputs["perTokenScale"][own, None] if "perTokenScale" in inputs else y
    return out


def grouped_matmul_split_k(
    x: np.ndarray, weight: np.ndarray, groups: np.ndarray, group_list_type: int
) -> np.ndarray:
    runs = group_rows(groups, len(x), totals=not group_list_type)
    return np.stack([x[own].T @ weight[own] for own in runs])


def grouped_swiglu_quant(inputs: Inputs, limit: float) -> tuple[np.ndarray, np.ndarray]:
    weight = inputs["weight"]
    if weight.ndim == 5:
        k, n = np.ogrid[: inputs["x"].shape[1], : inputs["weightScale"].shape[1]]
        weight = weight[:, n // 32, k // 16, k % 16, n % 32]
    scales = {"scale": inputs["weightScale"], "perTokenScale": inputs["xScale"]}
    y = grouped_matmul({**inputs, **scales, "weight": weight}, totals=True)
    a, b = np.hsplit(y, 2)
    return dynamic_quant(clamped_glu(a, b, limit))
