"""What a table of measured device times becomes, whichever program wrote it."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
"""By column. Sizes and `microseconds` are numbers, or `None` where the cell is empty.

A row that is `profiled` stands for `count` kernels of one shape, and has their median time.
"""

WORDS = ("source", "chip", "kind", "op", "dtype", "includes")
SIZES = (
    *("batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "top_k"),
    *("m", "n", "k", "experts", "ranks", "bytes"),
)
_SEQUENCES = ("batch", "kv_len", "heads")
NEEDS = {
    "matmul": ("m", "n", "k"),
    "grouped_matmul": ("m", "n", "k", "experts", "top_k"),
    "mla_decode": _SEQUENCES,
    "sparse_attention": (*_SEQUENCES, "top_k"),
    **dict.fromkeys(
        ("attention_decode", "attention_prefill", "indexer"), (*_SEQUENCES, "head_dim")
    ),
    **dict.fromkeys(("all_reduce", "all_gather", "reduce_scatter", "all_to_all"), ("bytes",)),
    **dict.fromkeys(("moe_dispatch", "moe_combine"), ("m", "k", "top_k")),
}
"""Each kind of work that the timing model knows, and the sizes that it cannot do without."""
NO_CURVE = "the model has no curve for this work"
MOST_ROWS, LARGEST = 200_000, 2**50

_SPELLINGS = {
    "float16": "fp16|f16|half",
    "bfloat16": "bf16",
    "float32": "fp32|f32|float",
    "float64": "fp64|f64|double",
    "float8": r"(fp8|float8)(_?e\dm\d\w*)?|hifloat8|hif8",
    "int8": "i8|w8a8(_dynamic)?",
    "int4": "i4|w4a4(_dynamic)?",
    "w4a8": "w4a8_dynamic",
    **{name: name for name in ("w8a16", "w4a16", "int16", "int32", "int64", "uint8", "bool")},
}
DTYPES = tuple(_SPELLINGS)


class Unused(NamedTuple):
    """The kernels of one type that made no row, for one reason."""

    reason: str
    type: str
    rows: int
    microseconds: float


class Measurements(NamedTuple):
    path: Path
    rows: list[Row]
    unused: list[Unused]


def new_row(**given: Any) -> Row:
    blank = dict.fromkeys(WORDS, "") | dict.fromkeys((*SIZES, "microseconds"))
    return blank | {"profiled": False, "count": 1, "total_microseconds": None} | given


def dtype_named(spelling: str) -> str | None:
    """One of `DTYPES`, from its name here, in PyTorch or in the profiler, in any case."""
    short = re.sub(r"^(torch\.|dt_|acl_)", "", spelling.strip().lower())
    found = (name for name, more in _SPELLINGS.items() if re.fullmatch(f"{name}|{more}", short))
    return next(found, None)


def number(name: str, cell: str) -> float:
    """The value of a size or a time, which is above 0."""
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    whole = name in SIZES
    if not 0 < value < LARGEST or (whole and value % 1):
        kind = "a whole number above 0" if whole else "a number above 0, with a decimal point"
        raise ValueError(f"expected {name} to be {kind}, got {cell[:40]!r}.")
    return int(value) if whole else value
