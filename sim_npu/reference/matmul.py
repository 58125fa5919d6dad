"""Matrix products, one at a time."""

from collections.abc import Mapping

import numpy as np

from sim_npu.reference import int4
from sim_npu.reference._layout import from_nz
from sim_npu.reference.quant import pack_scale, unpack_scale


def linear(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = True,
    per_head: bool = False,
) -> np.ndarray:
    """`x @ weight + bias`, without the output's own rounding.

    A weight of rank 4 is NZ; any other holds plain matrices. With `per_head`, x and the result
    have the batch as their middle axis. A bias of x's type is added to the product as that type
    holds it, which shows wherever the two cancel.
    """
    if weight.ndim == 4:
        weight = from_nz(weight)
    lefts = list(x.swapaxes(0, 1)) if per_head else list(x) if x.ndim == 3 else [x]
    rights = list(weight) if weight.ndim == 3 else [weight]
    results = []
    for index, left in enumerate(lefts):
        own = index if len(rights) > 1 else 0
        a, b = left.astype(np.float64), rights[own].astype(np.float64)
        product = (a.T if transpose_a else a) @ (b.T if transpose_b else b)
        if bias is not None:
            if bias.dtype == x.dtype:
                product = product.astype(x.dtype).astype(np.float64)
            product += np.atleast_2d(bias)[own].astype(np.float64)
        results.append(product)
    return np.stack(results, axis=int(per_head)) if x.ndim == 3 else results[0]


def transpose_batch_matmul(
    x: np.ndarray, weight: np.ndarray, perm: tuple[int, ...], split: int
) -> np.ndarray:
    heads = zip(x.transpose(perm).astype(float), weight.astype(float), strict=True)
    products = [rows @ matrix for rows, matrix in heads]
    if split == 1:
        return np.stack(products, axis=1)
    return np.stack(np.hsplit(np.hstack(products), split))


def batch_matmul_transpose(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return transpose_batch_matmul(a, from_nz(b) if b.ndim == 4 else b, (1, 0, 2), 1)


def matmul_add(x: np.ndarray, weight: np.ndarray, total: np.ndarray) -> np.ndarray:
    return total + np.einsum("km,kn->mn", x.astype(float), weight.astype(float))


def quant_matmul(inputs: Mapping[str, np.ndarray], dtype: np.dtype, *, packs: bool) -> np.ndarray:
    """For inputs under the operator's slot names. `packs` says that a float32 scale loses bits."""
    sums, bias = inputs["x1"].astype(float) @ inputs["x2"].astype(float), inputs.get("bias")
    if bias is not None and bias.dtype == np.int32:
        sums, bias = sums + bias, None
    if dtype == np.int32:
        return sums
    scale, offset = inputs["scale"], np.zeros(1)
    if packs:
        scale, offset = unpack_scale(scale if scale.dtype == np.int64 else pack_scale(scale, None))
    y = sums * scale.astype(float) * inputs.get("pertokenScale", np.ones(1))[..., None]
    if dtype == np.int8:
        return np.rint(y + inputs.get("offset", offset)).clip(-128, 127)
    return y if bias is None else y + bias.astype(float)


def weight_quant_matmul(
    x: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    offset: np.ndarray | None,
    bias: np.ndarray | None,
    dtype: np.dtype,
    antiquant_group_size: int = 0,
    transpose_weight: bool = False,
) -> np.ndarray:
    """An int32 weight is int4."""
    packed = weight.dtype == np.int32
    weight = int4.unpack(weight) if packed else weight
    weight = weight.T if transpose_weight else weight
    run = np.arange(len(weight)) // (antiquant_group_size or len(weight))
    shifted = weight + (0.0 if offset is None else np.atleast_2d(offset)[run])
    if dtype == np.float16 or not packed:
        shifted = shifted.astype(dtype).astype(float)
    values = shifted * np.atleast_2d(scale)[run]
    return x @ values.astype(dtype).astype(float) + (0 if bias is None else bias)
