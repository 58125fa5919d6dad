"""A whole layer of experts that lie on several ranks, one token and one choice at a time."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sim_npu.reference._numbers import wide
from sim_npu.reference.activation import clamped_glu, situ_glu
from sim_npu.reference.int4 import w4a8_grouped
from sim_npu.reference.quant import dynamic_quant, unpack_scale

Rank = Mapping[str, np.ndarray]
"""One rank's inputs by slot, with its experts' weights stacked."""
Activation = Callable[[np.ndarray], np.ndarray]


def _is_quantised(rank: Rank) -> bool:
    return rank["weight1"].dtype.kind == "i"


def _product(row: np.ndarray, rank: Rank, layer: int, expert: int) -> np.ndarray:
    def own(name: str) -> np.ndarray:
        return rank[f"{name}{layer}"].reshape(len(weights), 1, -1)[expert]

    weights = rank[f"weight{layer}"]
    if not _is_quantised(rank):
        return row @ wide(weights[expert])
    levels, step = dynamic_quant(row[None])
    if weights.dtype == np.int8:
        return (levels @ wide(weights[expert]) * unpack_scale(own("scale"))[0] * step)[0]
    tables = own("scale"), wide(own("bias")), step, np.ones(1, int)
    return w4a8_grouped(levels, weights[expert, None], *tables, totals=True)[0]


def swiglu(limit: float = 0, alpha: float = 1, bias: float = 0) -> Activation:
    return lambda row: clamped_glu(row[: len(row) // 2], row[len(row) // 2 :], limit, alpha, bias)


def situ(beta: float, linear_beta: float = 0) -> Activation:
    return lambda row: situ_glu(row, beta, linear_beta)


def _expert(row: np.ndarray, rank: Rank, expert: int, activation: Activation) -> np.ndarray:
    return _product(activation(_product(wide(row), rank, 1, expert)), rank, 2, expert)


def _routed(
    ranks: Sequence[Rank], capacity: int, activation: Activation, *, masks: bool
) -> list[list[np.ndarray]]:
    """Each rank's result, the rows that each of its experts was sent, and its ids afterwards.

    A rank computes its first `capacity` rows, by expert, sender, token and choice.
    """
    held = len(ranks[0]["weight1"])
    outs = [np.zeros(rank["x"].shape) for rank in ranks]
    ids = [rank["expertIdx"].copy() for rank in ranks]
    for rank, out, chosen in zip(ranks, outs, ids, strict=True):
        if masks and "activeMask" in rank:
            out[~rank["activeMask"]], chosen[~rank["activeMask"]] = np.nan, held * len(ranks)
    counts = np.zeros((len(ranks), held), int)
    for expert in range(held * len(ranks)):
        owner, local = divmod(expert, held)
        for sender, rank in enumerate(ranks):
            for token, choice in np.argwhere(ids[sender] == expert):
                counts[owner, local] += 1
                if counts[owner].sum() <= capacity:
                    result = _expert(rank["x"][token], ranks[owner], local, activation)
                    outs[sender][token] += rank["probs"][token, choice] * result
    return [list(each) for each in zip(outs, counts, ids, strict=True)]


def dispatch_ffn_combine(
    ranks: Sequence[Rank], capacity: int, limit: float
) -> list[list[np.ndarray]]:
    """Float weights ignore the mask and the limit."""
    quantised = _is_quantised(ranks[0])
    return _routed(ranks, capacity, swiglu(max(limit, 0) * quantised), masks=quantised)


def mega_moe(
    ranks: Sequence[Rank], capacity: int, activation: Activation, shared: Rank | None = None
) -> list[list[np.ndarray]]:
    """Each rank's result and counts. Every token also goes through the one expert in `shared`."""
    ranks = [
        {**rank, "activeMask": rank.get("activeMask", np.ones(len(rank["x"]))) != 0}
        for rank in ranks
    ]
    results = _routed(ranks, capacity, activation, masks=True)
    for rank, (out, *_) in zip(ranks, results, strict=True):
        if shared:
            out += [_expert(row, shared, 0, activation) for row in rank["x"]]
    return [each[:2] for each in results]
