"""Among equal values a device may pick other positions than we do, and be just as right."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_DIMS = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median", "nanmedian"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "mode", "cummax", "cummin"), (1, -1)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
}
"""Where `dim` is among the arguments, and its default."""
_POOL = re.compile(r"\w*max_pool([123])d\w*")
_GATING = re.compile(r"\w*moe_gating_top_k\w*")


def settle(
    operator: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dumped: list[Any],
    ours: list[Any],
) -> None:
    """Changes `dumped` to our choice wherever its own is as good. Tensors are arrays here."""
    pool, gating = _POOL.fullmatch(operator), _GATING.fullmatch(operator)
    at = 0 if operator.startswith("arg") else 1
    if not (pool or gating or operator in _DIMS) or kwargs.get("stable") or len(ours) <= at:
        return
    source = next(x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray))
    if not source.ndim or any(x is None for x in (*dumped[: at + 1], *ours[: at + 1])):
        return
    position, default = _DIMS.get(operator, (len(args), -1))
    dim = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("axis", default))
    if operator == "topk" and not (args[4] if len(args) > 4 else kwargs.get("sorted", True)):
        for side in (dumped, ours):
            order = np.argsort(side[0].astype(float), dim)
            side[:] = (np.take_along_axis(each, order, dim) for each in side)
    theirs, mine = dumped[at], ours[at]
    if pool or dim is None:
        rows = source.shape[: -int(pool[1])] if pool else ()
        source, theirs, mine = (each.reshape(*rows, -1) for each in (source, theirs, mine))
        dim = -1
    elif mine.ndim < source.ndim:
        theirs, mine = np.expand_dims(theirs, dim), np.expand_dims(mine, dim)
    inside = theirs.clip(0, source.shape[dim] - 1), mine.clip(0, source.shape[dim] - 1)
    left, right = (np.take_along_axis(source, each, dim) for each in inside)
    is_tie = (inside[0] == theirs) & ((left == right) | ((left != left) & (right != right)))
    if not (pool or operator.startswith("cum")):  # No position may be given twice.
        is_tie &= np.diff(np.sort(theirs, dim), axis=dim).all(dim, keepdims=True)
    dumped[at] = np.where(is_tie, mine, theirs).reshape(dumped[at].shape)
