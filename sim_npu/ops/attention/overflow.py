"""Which rows the device loses because its prefill kernels keep float16 scores in float16."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention.dense_masks import TILE
from sim_npu.ops.define.poison import more

_SAFE = 65000.0
"""No rounding takes a smaller score beyond float16."""

Parts = tuple[np.ndarray, np.ndarray]
"""`[rows, heads, width]` each: the plain part and the rotary one."""


def overflow_check(name: str) -> Check:
    text = "A float16 score overflows. The device keeps scores in float16, so that row is NaN."
    return Check(name, "warning", text, "Scale the query down and qk_scale up, or use bfloat16.")


class Scores(NamedTuple):
    """Query `t` meets the keys from `start[t]` up to `stop[t]`, even those that a mask hides."""

    queries: Parts
    keys: Parts
    start: np.ndarray
    stop: np.ndarray
    scale: float

    def overflows(self) -> np.ndarray:
        """`[tokens, heads]`. Only queries whose norm allows an overflow are multiplied out."""
        heads, width = self.queries[0].shape[1], sum(x.shape[2] for x in self.queries)
        lost = np.zeros((len(self.start), heads), bool)
        if self.queries[0].dtype != np.float16 or not np.isfinite(self.scale):
            return lost
        limit = _SAFE / max(abs(self.scale), 1)  # The product is rounded before it is scaled.
        if _largest(self.queries) * _largest(self.keys) * width < limit:
            return lost
        for head in range(heads):
            queries = _head(self.queries, head)[: len(lost)]
            keys = _head(self.keys, head * self.keys[0].shape[1] // heads)
            bounds = np.linalg.norm(queries, axis=1) * np.linalg.norm(keys, axis=1).max()
            suspects, j = np.flatnonzero(bounds >= limit), np.arange(len(keys))
            for top in range(0, len(suspects), TILE):
                t = suspects[top : top + TILE]
                seen = (self.start[t, None] <= j) & (j < self.stop[t, None])
                with np.errstate(over="ignore", invalid="ignore"):
                    scores = (queries[t] @ keys.T).astype(np.float16) * np.float16(self.scale)
                    peaks = scores.max(axis=1, where=seen, initial=-np.inf)
                lost[t, head] = ~np.isfinite(peaks) & seen.any(axis=1)
        return lost

    def check(self, call: Call, check: Check) -> Iterator[Hazard]:
        if len(lost := np.argwhere(self.overflows())):
            problem = (
                f"token {lost[0, 0]}, head {lost[0, 1]} is NaN{more(len(lost), 'row')}, since its "
                "dot product with a key overflows: float16 ends at 65504"
            )
            yield check.found(call, f"{call.label('query')}: {problem}")


def _largest(parts: Parts) -> float:
    """The largest magnitude, from the bits, which is much faster."""
    return float(max((part.view(np.uint16) & 0x7FFF).max() for part in parts).view(np.float16))


def _head(parts: Parts, head: int) -> np.ndarray:
    """One head's parts side by side, in float32, with 0 for what is not finite."""
    joined = np.hstack([part[:, head] for part in parts], dtype=np.float32)
    return np.nan_to_num(joined, posinf=0, neginf=0)
