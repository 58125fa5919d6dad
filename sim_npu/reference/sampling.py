"""Filters over logits, by sorting."""

import numpy as np


def top_k_top_p(logits: np.ndarray, p: np.ndarray | None, k: np.ndarray | None) -> np.ndarray:
    result = logits.astype(float)
    for index, row in enumerate(result):
        order = np.argsort(row, kind="stable")
        if k is not None:
            row[row < row[order[-np.clip(k[index], 1, len(row))]]] = -np.inf
        if p is not None:
            running = np.cumsum(np.exp(row[order] - row.max()))
            row[order[:-1][running[:-1] / running[-1] <= 1 - float(p[index])]] = -np.inf
    return result
