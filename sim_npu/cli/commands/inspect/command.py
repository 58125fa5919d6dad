"""Usage: sim-npu inspect PATH [FLAGS]

Shows each tensor of a .bin dump, or of a .pt, .npy, .npz or .safetensors file: its descriptor,
statistics of its finite values, how many are NaN or infinite, and the first few.

Of msProbe's dump, given as a folder or as one dump.json, it shows a summary and the first NaN and
infinity. For one step of one rank it also lists the calls.

Any other .json file is a saved graph, shown as a listing and a memory plan, or holds RawTensor
records: one, a list, or a PyPTO program dump.

Examples:
  sim-npu inspect dump/step0/rank0
  sim-npu inspect before/intensor0_query.bin
  sim-npu inspect step.safetensors --values=32
  sim-npu inspect layer.json --size T=8 --plot=memory.png
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from sim_npu._units import format_bytes
from sim_npu.cli import host_memory
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.inspect.msprobe_report import inspect_dumps
from sim_npu.cli.output import Console, Result
from sim_npu.files import msprobe
from sim_npu.files.dump import open_dump
from sim_npu.files.tensors import load_npy, load_tensors, loaded_bytes
from sim_npu.files.text import read_json
from sim_npu.files.torch_tensors import as_array, load_saved

_CHUNK = 1 << 20
_SUFFIXES = (".bin", ".pt", ".pth", ".npy", ".npz", ".safetensors", ".json")
# The planner's, repeated so that --help imports no JAX.
_ALLOCATORS = ("no-reuse", "first-fit", "best-fit", "split-and-merge")


def define_flags(values: flags.FlagValues) -> None:
    text = "How many of each tensor's values to show."
    flags.DEFINE_integer("values", 8, text, lower_bound=0, upper_bound=1 << 16, flag_values=values)
    text = "A graph's dynamic axes, such as T=8,N=64; repeatable. An axis that is not given is 16."
    flags.DEFINE_multi_string("size", None, text, flag_values=values)
    text = "How a graph's internal tensors are placed. The default is ATB's."
    flags.DEFINE_enum("allocator", "first-fit", _ALLOCATORS, text, flag_values=values)
    text = "Draw a graph's memory plan: .png, .svg or .pdf."
    flags.DEFINE_string("plot", None, text, flag_values=values)


def _dump(path: Path, shown: int) -> list[dict[str, Any]]:
    dump = open_dump(path)
    desc, data = dump.desc, dump.load().host
    row = {"name": path.name, "dtype": str(desc.dtype), "format": str(desc.format)}
    elsewhere = dump.source is not None and not dump.source.samefile(path)
    more = {"recorded": dump.statistics, "source": dump.source if elsewhere else None}
    if data is not None and data.dtype == "uint8" and str(desc.dtype) != "uint8":
        data = None  # Bytes of a type that NumPy lacks.
    described = {"shape": desc.shape, "bytes": desc.nbytes, **_contents(data, shown), **more}
    return [row | described]


def _row(name: str, array: np.ndarray, shown: int) -> dict[str, Any]:
    row = {"name": name, "dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes}
    return row | _contents(array, shown)


def _arrays(path: Path, shown: int) -> list[dict[str, Any]]:
    host_memory.require(loaded_bytes(path))
    return [_row(name, array, shown) for name, array in load_tensors(path).items()]


def _npy(path: Path, shown: int) -> list[dict[str, Any]]:
    host_memory.require(path.stat().st_size)
    array = load_npy(path)
    guess = {"note": "NumPy saves no name for this type, so it is taken for bfloat16."}
    return [_row(path.name, array, shown) | (guess if array.dtype.name == "bfloat16" else {})]


def _saved(path: Path, shown: int) -> list[dict[str, Any]]:
    host_memory.require(path.stat().st_size)
    return [
        _row(name or path.name, as_array(each.tensor), shown)
        | {"dtype": str(each.tensor.dtype).removeprefix("torch.")}
        for name, each in load_saved(path).items()
    ]


_READERS = {".bin": _dump, ".npy": _npy, ".pt": _saved, ".pth": _saved}


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"inspect takes one file, got {len(arguments.operands)}.")
    path = Path(arguments.operands[0]).expanduser()
    dumps = msprobe.find_dumps(path) if path.is_dir() else {}
    if path.is_dir() and not dumps:
        raise app.UsageError(
            f"{path} is a folder, and has no dump.json of msProbe's. Name a file in it, or use "
            "`sim-npu replay`."
        )
    suffix = "" if dumps else path.suffix.lower()
    if not dumps and suffix not in _SUFFIXES:
        raise app.UsageError(f"{path}: expected a name that ends in {', '.join(_SUFFIXES)}.")
    values = arguments.values
    graph_flag = next((name for name in ("size", "allocator", "plot") if values[name].present), "")
    document = read_json(path, limit=msprobe.MAX_BYTES) if suffix == ".json" else None
    if suffix == ".json" and not msprobe.is_dump(document):
        from sim_npu.cli.commands.inspect.graph_report import inspect_json

        return inspect_json(path, values, graph_flag)
    if graph_flag:
        raise app.UsageError(f"--{graph_flag} is for a saved graph, not for a file of tensors.")
    if dumps or document:
        return inspect_dumps(path, dumps or msprobe.find_dumps(path), document)
    rows = _READERS.get(suffix, _arrays)(path, values["values"].value)
    kind = "dump" if suffix == ".bin" else suffix[1:]
    return Result({"file": path, "kind": kind, "tensors": rows}, partial(_show, rows))


def _contents(array: np.ndarray | None, shown: int) -> dict[str, Any]:
    """Statistics in float64, a piece at a time, since a tensor may be a whole cache."""
    if array is None:
        return {"statistics": None, "values": None}
    flat = array.reshape(-1)
    low, high, total, squares, count, nan = math.inf, -math.inf, 0.0, 0.0, 0, 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            piece = flat[start : start + _CHUNK]
            piece = (abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
            finite = piece[np.isfinite(piece)]
            low, high = finite.min(initial=low), finite.max(initial=high)
            total, squares = total + finite.sum(), squares + np.square(finite).sum()
            count, nan = count + finite.size, nan + int(np.isnan(piece).sum())
        first = flat[:shown] if flat.dtype.kind in "biuc" else flat[:shown].astype(np.float64)
    moments = {"min": low, "max": high, "mean": total / max(count, 1), "l2norm": squares**0.5}
    statistics = {key: value if count else None for key, value in moments.items()}
    statistics |= {"nan": nan, "inf": flat.size - count - nan}
    return {"statistics": statistics, "values": first.tolist()}


def _spell(value: Any) -> str:
    return "N/A" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _show(rows: Sequence[Mapping[str, Any]], console: Console) -> None:
    for row in rows:
        kind = " ".join(row[key] for key in ("dtype", "format") if key in row)
        size = format_bytes(row["bytes"])
        console.line(f"{row['name']}: {kind} {list(row['shape'])}, {size}", "bold")
        for key in ("statistics", "recorded"):
            if row.get(key):
                pairs = (f"{name} {_spell(value)}" for name, value in row[key].items())
                console.line(f"  {key:<12}{', '.join(pairs)}")
        if row["values"] is None:
            console.line(f"  {'values':<12}none that can be shown")
        elif row["values"]:
            more = " ..." * (len(row["values"]) < math.prod(row["shape"]))
            console.line(f"  {'values':<12}{' '.join(map(_spell, row['values']))}{more}")
        if row.get("source"):
            console.line(f"  {'held in':<12}{row['source']}")
        if row.get("note"):
            console.line(f"  {'note':<12}{row['note']}")
    if not rows:
        console.line("No tensors.")
