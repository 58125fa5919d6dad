"""What the backward passes of the indexer and of sparse attention share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.rows import padded, to_numpy
from sim_npu.tensor import Tensor
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.buffer import bucket

_FEWEST_QUERIES, _FEWEST_KEYS = 16, 128


def as_launched(call: Call, arrays: Arrays) -> Call:
    """The forward step's call, on these values. A paged one has no backward pass."""
    if "blockTable" in call:
        raise UnsupportedError(
            f"{call.signature.name}: no gradient is modelled for a paged cache, since the device "
            "is not known to have one. Pass keys in the query's layout, or use torch.no_grad()."
        )
    stored = {name: x.astype(call[name].dtype.numpy, copy=False) for name, x in arrays.items()}
    return call.replacing({n: Tensor(call[n], BorrowedBuffer.of(x)) for n, x in stored.items()})


def pulled_back(
    kernel: Callable[..., Any],
    requests: Requests,
    queries: Sequence[np.ndarray],
    keys: Sequence[np.ndarray],
    slots: np.ndarray,
    grad: np.ndarray,
) -> list[np.ndarray]:
    """The gradients of `queries` and then of `keys`, by one of `sparse_gradients`' kernels.

    `slots` has a row for each query that a request owns. `grad` has the query's leading axes.
    """
    lead, total = requests.call["query"].rank - 2, query_rows(requests.call)
    live = (slots >= 0).any(axis=1)
    rows, size = requests.rows[live], bucket(int(live.sum()), _FEWEST_QUERIES, 2)
    *own, grad = (_padded(x.reshape(total, *x.shape[lead:])[rows], size) for x in (*queries, grad))
    pools = [x.reshape(-1, x.shape[-1]) for x in keys]
    count = len(pools[0])
    pools = [_padded(x, bucket(count, _FEWEST_KEYS, 2)) for x in pools]
    of_queries, of_keys = kernel(own, pools, _padded(slots[live], size), grad, len(rows))
    results = [np.zeros(x.shape, np.float32) for x in queries]
    for result, part in zip(results, of_queries, strict=True):
        result.reshape(total, *part.shape[1:])[rows] = np.asarray(part)[: len(rows)]
    return results + [np.asarray(part)[:count] for part in of_keys]


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    return to_numpy(padded(array, rows))
