"""A whole layer of experts that lie on several ranks, one token and one choice at a time."""

from collections.abc import Mapping, Sequence

import numpy as np

from sim_npu.reference._numbers import wide
from sim_npu.reference.activation import clamped_glu
from sim_npu.reference.int4 import w4a8_grouped
from sim_npu.reference.quant import dynamic_quant, unpack_scale

Rank = Mapping[str, np.ndarray]
"""One rank's inputs by slot, with its experts' weights stacked."""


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


def dispatch_ffn_combine(
    ranks: Sequence[Rank], capacity: int, limit: float
) -> list[list[np.ndarray]]:
    """Each rank's result, the rows that each of its experts was sent, and its ids afterwards.

    A rank computes its first `capacity` rows, by expert, sender, token and choice.
    """
    held, quantised = len(ranks[0]["weight1"]), _is_quantised(ranks[0])
    outs = [np.zeros(rank["x"].shape) for rank in ranks]
    ids = [rank["expertIdx"].copy() for rank in ranks]
    for rank, out, chosen in zip(ranks, outs, ids, strict=True):
        if quantised and "activeMask" in rank:
            out[~rank["activeMask"]], chosen[~rank["activeMask"]] = np.nan, held * len(ranks)
    counts = np.zeros((len(ranks), held), int)
    for expert in range(held * len(ranks)):
        owner, local = divmod(expert, held)
        for sender, rank in enumerate(ranks):
            for token, choice in np.argwhere(ids[sender] == expert):
                counts[owner, local] += 1
                if counts[owner].sum() <= capacity:
                    gate, up = np.split(_product(wide(rank["x"][token]), ranks[owner], 1, local), 2)
                    hidden = clamped_glu(gate, up, limit if quantised and limit > 0 else 0)
                    result = _product(hidden, ranks[owner], 2, local)
                    outs[sender][token] += rank["probs"][token, choice] * result
    return [list(each) for each in zip(outs, counts, ids, strict=True)]
