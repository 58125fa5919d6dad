"""The sizes of a profiled kernel's work, where the shapes of its operands settle them.

A profile has no attributes, such as transposition, a layout or a mask's mode, and no values, such
as lengths. So every reading of the shapes is tried, and what they leave open is never guessed.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sim_npu.files.measurements import LARGEST, NO_CURVE, dtype_named

Shape = tuple[int, ...]
Sizes = dict[str, Any]

_PRODUCT = re.compile(r"((weightquant|quant|transpose)?(batch)?matmul|gemm)(v\d+)?")
_ATTENTION = re.compile(r"((flash|fusedinfer)attentionscore|(prompt|incre)flashattention)(v\d+)?")
_NO_SHAPES = "no shapes were recorded; profile with ProfilerLevel.Level1"
_NO_PRODUCT = "its shapes are not those of a product"
_OPEN = "its lengths or its mask are not in the shapes"
_OTHERS = {
    r"hcom|hccl|allreduce|allgather|reducescatter|alltoall|moedistribute": (
        "it communicates, and the table has no ranks"
    ),
    r"grad": NO_CURVE,
    r"groupedmatmul": "the experts' loads are not in the shapes",
    r"attention|indexer": _OPEN,
    r"^$": _NO_SHAPES,
}
_HALVES = {"float16", "bfloat16"}
_MIXED = {
    ("int8", "int4"): "w4a8",
    **{(half, f"int{bits}"): f"w{bits}a16" for half in _HALVES for bits in (4, 8)},
}
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, (8, 16, 32, 64)


class _Matrices(NamedTuple):
    """An axis is the range of sizes that it could have, since FRACTAL_NZ pads it."""

    batch: Shape
    rows: range
    columns: range


def sizes_of(
    name: str, inputs: str, dtypes: str, formats: str, outputs: str, output_formats: str
) -> tuple[tuple[str, Any], ...] | str:
    """From the cells of a kernel's row: the columns of our own, or else why there are none.

    `name` is its type, in small letters and digits alone.
    """
    if not (_PRODUCT.fullmatch(name) or _ATTENTION.fullmatch(name)):
        return next((why for words, why in _OTHERS.items() if re.search(words, name)), NO_CURVE)
    if not any(_items(inputs)) or not any(_items(outputs)):
        return _NO_SHAPES
    given, results = _shapes(inputs), _shapes(outputs)
    if given is None or results is None:
        return "its shapes are empty, dynamic or unreadable"
    spelt = [*_items(dtypes), "", ""][:2]
    left, right = map(dtype_named, spelt)
    dtype = left if left == right else _MIXED.get((left or "", right or ""))
    if not dtype:
        return f"the model lacks this work in {' by '.join(x[:40] or 'N/A' for x in spelt)}"
    if _ATTENTION.fullmatch(name):
        found = _attention(given, results, with_statistics=name.startswith("flash"))
    else:
        layouts = [*_items(formats), "", ""][:2] + _items(output_formats)[:1]
        found = _product([*given[:2], results[0]], layouts, permuted=name.startswith("transpose"))
    return found if isinstance(found, str) else (("dtype", dtype), *found.items())


def _items(cell: str) -> list[str]:
    """One for each operand. It is empty for an optional one that was left out."""
    items = (item.strip() for item in cell.strip('" ').split(";"))
    return ["" if item == "N/A" else item for item in items]


def _shapes(cell: str) -> list[Shape] | None:
    items = _items(cell)
    if not all(re.fullmatch(r"([0-9]{1,15}(\s*,\s*[0-9]{1,15}){0,9})?", item) for item in items):
        return None
    shapes = [tuple(map(int, item.split(","))) if item else () for item in items]
    if not all(shapes[0]) or any(math.prod(shape) >= LARGEST for shape in shapes):
        return None
    return [shape if all(shape) else () for shape in shapes]


def _product(shapes: Sequence[Shape], formats: Sequence[str], *, permuted: bool) -> Sizes | str:
    """`shapes` are those of both operands and the result. A bias or a scale adds little work."""
    if len(shapes) < 3 or min(map(len, shapes)) < 2:
        return _NO_PRODUCT
    if any(not format and _is_blocked(x) for x, format in zip(shapes, formats, strict=True)):
        return "no formats were recorded, and its shapes may be FRACTAL_NZ"
    if permuted and len(shapes[0]) == len(shapes[2]) == 3:  # The result is [m, batch, n].
        first, second, (m, batch, n) = shapes
        first = (batch, m, first[2]) if first[:2] == (m, batch) else first
        shapes = first, second, (batch, m, n)
    a, b, out = map(_matrices, shapes, formats)
    pairs = list(itertools.zip_longest(a.batch[::-1], b.batch[::-1], fillvalue=1))
    batch = math.prod(map(max, pairs))
    if batch != math.prod(out.batch) or any(x != y and min(x, y) > 1 for x, y in pairs):
        return _NO_PRODUCT
    for (rows, left), (right, columns) in itertools.product((a[1:], a[:0:-1]), (b[1:], b[:0:-1])):
        m, n, k = _shared(rows, out.rows), _shared(columns, out.columns), _shared(left, right)
        if m and n and k:
            if math.prod(b.batch) == 1:  # All the rows meet the same weights.
                return {"kind": "matmul", "m": batch * m, "n": n, "k": k}
            return {"kind": "matmul", "batch": batch, "m": m, "n": n, "k": k}
    return _NO_PRODUCT


def _is_blocked(shape: Shape) -> bool:
    return len(shape) >= 4 and shape[-2] == _BLOCK_ROWS and shape[-1] in _BLOCK_COLUMNS


def _matrices(shape: Shape, format: str) -> _Matrices:
    def axis(size: int, block: int = 1) -> range:
        return range(size - block + 1, size + 1)

    if "NZ" in format.upper() and _is_blocked(shape):
        *batch, across, down, height, width = shape
        return _Matrices(tuple(batch), axis(down * height, height), axis(across * width, width))
    return _Matrices(shape[:-2], axis(shape[-2]), axis(shape[-1]))


def _shared(one: range, other: range) -> int:
    """The largest size that both allow, or 0."""
    size = min(one[-1], other[-1])
    return size if size in one and size in other else 0


def _attention(
    inputs: Sequence[Shape], outputs: Sequence[Shape], *, with_statistics: bool
) -> Sizes | str:
    """A mask may spare any share of the work, and so may lengths or a block table."""
    if len(inputs) < 3 or any(inputs[3:]):
        return _OPEN
    query, key, value = inputs[:3]
    if key != value:
        return "the model lacks values that are not shaped as the keys"
    statistics = outputs[0] if with_statistics and len(outputs[0]) == 4 else None
    if len(readings := set(_readings(query, key, statistics))) != 1:
        return "its layout is not in the shapes"
    names = "batch", "heads", "q_len", "kv_heads", "kv_len", "head_dim"
    sizes = dict(zip(names, readings.pop(), strict=True))
    kind = "attention_decode" if sizes["q_len"] == 1 else "attention_prefill"
    return {"kind": kind, "includes": "no mask", **sizes}


def _readings(query: Shape, key: Shape, statistics: Shape | None) -> Iterator[Shape]:
    """`statistics` are the softmax's, `[batch, heads, queries, 8]` whatever the layout."""
    for layout in ("BNSD", "BSND", "BSH", "SBH"):
        if not len(query) == len(key) == len(layout):
            continue
        q, k = (dict(zip(layout, shape, strict=True)) for shape in (query, key))
        if "H" in layout:
            if not statistics or q["H"] % statistics[1] or k["H"] % (q["H"] // statistics[1]):
                continue
            width = q["H"] // statistics[1]
            q, k = (x | {"N": x["H"] // width, "D": width} for x in (q, k))
        queries = q["B"], q["N"], q["S"]
        agree = (q["B"], q["D"], q["N"] % k["N"]) == (k["B"], k["D"], 0)
        if agree and (not statistics or statistics[:3] == queries):
            yield *queries, k["N"], k["S"], q["D"]
