"""What `inspect` shows of JSON: a saved graph with its memory plan, or RawTensor records."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

from sim_npu._units import format_bytes
from sim_npu.cli import plots
from sim_npu.cli.output import Console, Result, printable
from sim_npu.device import Device
from sim_npu.files.graphs import MAX_BYTES
from sim_npu.files.text import read_json
from sim_npu.graph import Graph, MemoryPlan, serialise
from sim_npu.graph.analysis import listing
from sim_npu.graph.execution import Instance
from sim_npu.graph.raw_tensor import DYNAMIC_BYTES, RawTensor

_DEFAULT_SIZE = 16


def inspect_json(path: Path, values: flags.FlagValues, graph_flag: str) -> Result:
    """`graph_flag` names a flag that was given and is only for graphs, if there is one."""
    plot = plots.plot_path(values["plot"].value)
    document = read_json(path, limit=MAX_BYTES)
    is_graph = isinstance(document, dict) and (
        isinstance(document.get("format"), str) or "graph" in document
    )
    try:
        if not is_graph:
            rows = [_record_row(*each) for each in _records(document)]
        else:
            graph = serialise.from_dict(document)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if is_graph:
        return _graph(path, graph, values["size"].value or (), values["allocator"].value, plot)
    if graph_flag:
        raise app.UsageError(f"--{graph_flag} is for a saved graph; {path} has RawTensor records.")
    return Result({"file": path, "kind": "rawtensors", "tensors": rows}, partial(_show_rows, rows))


def _sizes(graph: Graph, texts: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in (part for each in texts for part in each.split(",")):
        if not (match := re.fullmatch(r"\s*(.+?)\s*=\s*([1-9][0-9]{0,11})\s*", text)):
            raise app.UsageError(f"--size takes an axis and a size above 0, as T=8, got {text!r}.")
        if match[1] not in graph.dynamic_axes:
            axes = ", ".join(graph.dynamic_axes) or "none"
            raise app.UsageError(f"{graph.name} has no dynamic axis {match[1]!r}; it has {axes}.")
        sizes[match[1]] = int(match[2])
    return sizes


def _graph(
    path: Path, graph: Graph, texts: Sequence[str], allocator: str, plot: Path | None
) -> Result:
    given = _sizes(graph, texts)
    sizes = dict.fromkeys(graph.dynamic_axes, _DEFAULT_SIZE) | given
    instance = Instance(graph, Device(), graph)
    plan = instance.memory_plan(instance.resolve(graph.input_descs(**sizes)), allocator)
    bound = [
        f"{axis}={size}{'' if axis in given else ' (default)'}" for axis, size in sizes.items()
    ]
    title = ", ".join([f"Memory of {graph.name}", allocator, *bound])
    if plot:
        plots.save(_draw(plan, title), plot)
    tensors = [
        {"name": p.tensor.symbol, "type": p.tensor.type_string(), "offset": p.offset}
        | {"bytes": p.size, "first": p.first, "last": p.last}
        for p in plan.placements
    ]
    report = {
        "file": path,
        "kind": "graph",
        "name": graph.name,
        "listing": listing(graph),
        "sizes": sizes,
        "allocator": allocator,
        "steps": plan.steps,
        "tensors": tensors,
        "scratch_bytes": plan.scratch_bytes,
        "intermediate_bytes": plan.intermediate_bytes,
        "workspace_bytes": plan.workspace_bytes,
    }
    return Result(report, partial(_show_graph, report, title))


def _show_graph(report: Mapping[str, Any], title: str, console: Console) -> None:
    console.line(f"{report['listing']}\n")
    console.line(title, "bold")
    steps = [f"{index} {label}" for index, label in enumerate(report["steps"])]
    rows = [
        (t["name"], t["type"], t["offset"], t["bytes"], steps[t["first"]], steps[t["last"]])
        for t in report["tensors"]
    ]
    if rows:
        console.table(("tensor", "type", "offset", "bytes", "from step", "to step"), rows)
    scratch, internal, total = (
        report[f"{key}_bytes"] for key in ("scratch", "intermediate", "workspace")
    )
    console.line(
        f"Workspace: {total:,} bytes ({format_bytes(total)}): {scratch:,} of scratch, "
        f"then {internal:,} of internal tensors."
    )


def _draw(plan: MemoryPlan, title: str) -> Any:
    """One box for each internal tensor: its lifetime across, and its addresses upwards."""
    figure = plots.new_figure(min(6 + 0.4 * len(plan.steps), 24), 5.5)
    axes = figure.subplots()
    for index, each in enumerate(plan.placements):
        left, width = each.first - 0.45, each.last - each.first + 0.9
        bottom, height = each.offset / 1024, each.size / 1024
        axes.bar(left, height, width, bottom, align="edge", color=f"C{index % 10}", alpha=0.5)
        if each.size * 40 >= plan.intermediate_bytes:  # Tall enough for a line of text.
            middle = left + width / 2, bottom + height / 2
            name = printable(each.tensor.symbol)
            axes.text(*middle, name, ha="center", va="center", size=8, parse_math=False)
    if len(plan.steps) <= 64:
        labels = [printable(step)[-32:] for step in plan.steps]
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", parse_math=False)
    axes.set(xlabel="step", ylabel="offset after the scratch (KiB)")
    axes.set_title(printable(title), parse_math=False)
    return figure


def _records(document: Any) -> Iterator[tuple[str, Any]]:
    """Each record with its place: one alone, a list, or those in a PyPTO program dump."""
    if isinstance(document, list):
        yield from ((f"[{index}]", record) for index, record in enumerate(document))
    elif isinstance(document, dict) and {"rawmagic", "rawshape", "datatype"} & set(document):
        yield "", document
    elif (found := _dumped(document)) or (isinstance(document, dict) and "functions" in document):
        yield from found
    else:
        raise ValueError(
            "expected a saved graph, a RawTensor record, a list of records or a PyPTO program "
            f"dump, got {reprlib.repr(document)}."
        )


def _dumped(document: Any) -> list[tuple[str, Any]]:
    """Functions list their records, and views may hold one inline: each is kept once a function."""
    found: dict[tuple[str, str], tuple[str, Any]] = {}
    pending = [("", "", "", document)]
    while pending:
        function, place, key, value = pending.pop()
        if key == "rawtensors[]" or (key == "rawtensor" and isinstance(value, dict)):
            found.setdefault((function, repr(value)), (place, value))
        elif isinstance(value, dict):
            function = place if key == "functions[]" else function
            for name, item in reversed(value.items()):
                pending.append((function, f"{place}.{name[:64]}".lstrip("."), name, item))
        elif isinstance(value, list):
            for index in reversed(range(len(value))):
                if key == "rawtensors" or isinstance(value[index], dict | list):
                    pending.append((function, f"{place}[{index}]", f"{key}[]", value[index]))
    return list(found.values())


def _record_row(place: str, record: Any) -> dict[str, Any]:
    try:
        tensor = RawTensor.from_json(record)
        size = None if tensor.nbytes == DYNAMIC_BYTES else tensor.nbytes
        return {"place": place, "ssa": str(tensor), "bytes": size, "record": tensor.to_json()}
    except ValueError as error:
        raise ValueError(f"{place or 'top level'}: {error}") from error


def _show_rows(rows: Sequence[Mapping[str, Any]], console: Console) -> None:
    for row in rows:
        size = "dynamic" if row["bytes"] is None else format_bytes(row["bytes"])
        alias = f", id {row['record']['rawmagic']}" * ("actual_rawmagic" in row["record"])
        console.line(f"{row['place']}  {row['ssa']}  {size}{alias}".lstrip())
    if not rows:
        console.line("No tensors.")
