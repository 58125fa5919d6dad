"""One rank's share of the operators that communicate. Tokens are those of all ranks, in order."""

import numpy as np

from sim_npu.reference.quant import dynamic_quant

Optional = np.ndarray | None


def biased_product(x1: np.ndarray, x2: np.ndarray, bias: Optional, x3: Optional) -> np.ndarray:
    return x1 @ x2 + sum(term for term in (bias, x3) if term is not None)


def scaled_product(
    x1: np.ndarray, x2: np.ndarray, by_row: Optional = None, by_column: Optional = None
) -> np.ndarray:
    left = x1 * (1.0 if by_row is None else by_row)
    return left @ (x2 * (1.0 if by_column is None else by_column))


def _arrivals(ids: np.ndarray, mask: Optional, own: int, rank: int) -> list[tuple[int, int, int]]:
    """The local expert, token and choice of each row that a rank receives."""
    return [
        (local, t, k)
        for local in range(own)
        for (t, k), expert in np.ndenumerate(ids)
        if expert == rank * own + local and (mask is None or mask[(t, k)[: mask.ndim]])
    ]


def assist(ids: np.ndarray, mask: Optional, own: int, rank: int, held: int) -> np.ndarray:
    info = np.zeros(128 * held)
    for row, (local, t, k) in enumerate(_arrivals(ids, mask, own, rank)):
        info[128 * row : 128 * row + 2] = t * ids.shape[1] + k + 1, local + 1
    return info


def dispatch(
    x: np.ndarray,
    ids: np.ndarray,
    mask: Optional,
    smooth: Optional,
    own: int,
    held: int,
    tokens: int,
    ep_rank_id: int,
    quant_mode: int,
    expert_token_nums_type: int,
) -> list[np.ndarray]:
    rows, scales = np.zeros((held, x.shape[1])), np.zeros(held)
    sent = np.zeros((own, len(x) // tokens), int)
    for row, (local, t, k) in enumerate(_arrivals(ids, mask, own, ep_rank_id)):
        value = x[t] * (1 if smooth is None else smooth[ids[t, k]])
        rows[row], scales[row] = dynamic_quant(value) if quant_mode else (value, 0)
        sent[local, t // tokens] += 1
    counts = sent.sum(axis=1) if expert_token_nums_type else sent.cumsum(axis=0).sum(axis=1)
    return [rows, scales, assist(ids, mask, own, ep_rank_id, held), counts, sent.cumsum()]


def combine(
    rows: np.ndarray,
    _: np.ndarray,
    weights: np.ndarray,
    ids: np.ndarray,
    mask: Optional,
    own: int,
    ep_rank_id: int,
) -> np.ndarray:
    out = np.zeros((len(ids), rows.shape[1]))
    for row, (__, t, k) in enumerate(_arrivals(ids, mask, own, ep_rank_id)):
        out[t] += weights[t, k] * rows[row]
    return out
