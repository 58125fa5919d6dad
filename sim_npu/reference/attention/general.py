"""ATB's general attention operators, one query at a time, and ACL's merge of their results."""

from collections.abc import Mapping, Sequence

import numpy as np

from sim_npu.reference._numbers import softmax, wide


def paged(inputs: Mapping[str, np.ndarray], scale: float, value_width: int) -> np.ndarray:
    """Decode over caches [pages, S, key heads, width]. Without values, the keys start with them.

    Requests that have keys take the rows of the query [T, H, D] in turn. Other rows come out zero.
    """
    query, keys, *_, table, lengths = inputs.values()
    values = inputs.get("valueCache", keys[..., :value_width])
    out, size = np.zeros((*query.shape[:2], values.shape[3])), keys.shape[1]
    heads = np.arange(query.shape[1]).reshape(keys.shape[2], -1)
    for row, b in enumerate(b for b, length in enumerate(lengths) if length):
        j = np.arange(lengths[b])
        k, v = (cache[table[b, j // size], j % size].astype(float) for cache in (keys, values))
        for g, own in enumerate(heads):
            out[row, own] = softmax(scale * wide(query[row, own]) @ k[:, g].T)[0] @ v[:, g]
    return out


def masked_self(inputs: Mapping[str, np.ndarray], scale: float) -> np.ndarray:
    """Each packed sequence attends to itself, under the top left corner of its mask.

    A float16 mask is added to the scores, and a bfloat16 one is multiplied by -3e38 first.
    """
    query, key, value, *_, lengths = inputs.values()
    mask = inputs["mask"] if "mask" in inputs else np.zeros([max(lengths)] * 2)
    factor = 1.0 if mask.dtype == np.float16 else -3e38
    masks = np.broadcast_to(mask.reshape(-1, *mask.shape[-2:]), (len(lengths), *mask.shape[-2:]))
    key, value = (x.astype(float).repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
    out, first = np.zeros((*query.shape[:2], value.shape[2])), 0
    for length, bias in zip(lengths.tolist(), masks, strict=True):
        own = slice(first, first + length)
        for i in range(length):
            scores = scale * np.einsum("hd,jhd->hj", query[first + i].astype(float), key[own])
            weights, _ = softmax(scores + factor * bias[i, :length].astype(float))
            out[first + i] = np.einsum("hj,jhd->hd", weights, value[own])
        first += length
    return out


def prefixed(inputs: Mapping[str, np.ndarray], scale: float) -> np.ndarray:
    """Each sequence's last tokens attend to its keys in caches [pages, S, key heads, width].

    The new tokens are cut into runs as long as the mask's side. A run sees all keys before it, and
    its own under the mask, which counts as in `masked_self`.
    """
    query, keys, values, table, mask, news, totals = inputs.values()
    bias, side = wide(mask) * (1.0 if mask.dtype == np.float16 else -3e38), len(mask)
    out, row, size = np.zeros((*query.shape[:2], values.shape[3])), 0, keys.shape[1]
    for pages, new, total in zip(table, news.tolist(), totals.tolist(), strict=False):
        for before in range(total - new, total, side):
            count = min(side, total - before)
            j, own = np.arange(before + count), slice(row, row + count)
            k, v = (wide(cache[pages[j // size], j % size]) for cache in (keys, values))
            for head in range(query.shape[1]):
                shared = head * keys.shape[2] // query.shape[1]
                scores = scale * wide(query[own, head]) @ k[:, shared].T
                scores[:, before:] += bias[:count, :count]
                out[own, head] = softmax(scores)[0] @ v[:, shared]
            row += count
    return out


def attention_update(
    lses: Sequence[np.ndarray], outs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Merges parts `[rows]` and `[rows, width]`. A part with an infinite lse saw no key."""
    logs = np.array([np.where(np.isinf(lse), -np.inf, lse) for lse in lses], np.float64)
    with np.errstate(invalid="ignore"):
        total = np.logaddexp.reduce(logs, axis=0)
        values = np.where(np.isinf(logs)[..., None], 0, wide(np.array(outs)))
        return (values * np.exp(logs - total)[..., None]).sum(axis=0), total
