"""What `inspect` shows of msProbe's dump. It opens no tensor, and so needs no PyTorch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sim_npu._units import format_bytes
from sim_npu.cli.output import Console, Result
from sim_npu.files.msprobe import Dump, Entry, Named, Recorded

_NONFINITE = {"nan": "NaN", "inf": "infinity"}
_INPUTS = {True: ", whose inputs have some", False: ", whose inputs have none", None: ""}


def inspect_dumps(path: Path, dumps: Mapping[Path, str], document: Any = None) -> Result:
    """`document` is the one dump's JSON, if that has been read."""
    rows = [_summary(Dump(*each, document), len(dumps) == 1) for each in dumps.items()]
    return Result({"file": path, "kind": "msprobe", "dumps": rows}, partial(_show, rows))


def _summary(dump: Dump, lists_calls: bool) -> dict[str, Any]:
    tensors = [x for entry in dump.entries for x in entry.tensors_in + entry.tensors_out]
    files = [file for each in tensors if (file := dump.file(each))]
    row: dict[str, Any] = {
        "file": dump.path,
        "label": dump.label.rstrip("/"),
        "task": dump.task,
        "level": dump.level,
        "counts": Counter(map(_kind, dump.entries)),
        "tensors": len(tensors),
        "with_values": len(files),
        "bytes": sum(file.stat().st_size for file in files),
    }
    for kind in _NONFINITE:
        row[f"first_{kind}"] = None
        if first := dump.first_with(kind):
            place = dump.place(first[0].name)._asdict()
            row[f"first_{kind}"] = {"name": first[0].name, "in_inputs": first[1], **place}
    for warning in dump.warnings:
        Console(stderr=True).line(f"sim-npu: warning: {warning}", "yellow")
    return row | {"calls": [*map(_call, dump.entries)] if lists_calls else None}


def _kind(entry: Entry) -> str:
    return "modules" if entry.is_module else "forward" if entry.is_forward else "backward"


def _call(entry: Entry) -> dict[str, Any]:
    def rows(tensors: Sequence[Recorded]) -> list[dict[str, Any]]:
        return [vars(each) for each in tensors]

    arguments = [*map(_spell, entry.args or ())]
    arguments += [f"{key}={_spell(value)}" for key, value in entry.kwargs.items()]
    results = "not dumped" if entry.outputs is None else ", ".join(map(_spell, entry.outputs))
    return {
        "name": entry.name,
        "signature": f"({', '.join(arguments)}) -> {results}",
        "inputs": rows(entry.tensors_in),
        "outputs": rows(entry.tensors_out),
    }


def _spell(value: Any) -> str:
    match value:
        case Recorded():
            return str(value)
        case Named():
            return value.value or "?"
        case list():
            return f"[{', '.join(map(_spell, value))}]"
        case dict():
            return "{" + ", ".join(f"{key}: {_spell(x)}" for key, x in value.items()) + "}"
    return repr(value)


def _statistics(tensor: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key.lower()} {format(value, '.6g' if isinstance(value, float) else '')}"
        for key, value in tensor["statistics"].items()
    )


def _show(rows: Sequence[Mapping[str, Any]], console: Console) -> None:
    for row in rows:
        for call in row["calls"] or ():
            known = "; ".join(filter(None, map(_statistics, call["outputs"])))
            console.line(f"{call['name']}{call['signature']}" + f"  ({known})" * bool(known))
        if row["calls"]:
            console.line()
        console.line(
            f"{row['label'] or row['file']}: task {row['task']}, level {row['level']}", "bold"
        )
        counts = ", ".join(f"{count:,} {kind}" for kind, count in row["counts"].items())
        console.line(f"  {'entries':<16}{counts or 'none'}")
        values = f"{row['with_values']:,} with values ({format_bytes(row['bytes'])})"
        console.line(f"  {'tensors':<16}{row['tensors']:,}, of which {values}")
        for kind, word in _NONFINITE.items():
            text = "none in the outputs' statistics"
            if first := row[f"first_{kind}"]:
                text = first["name"] + _INPUTS[first["in_inputs"]]
            console.line(f"  {f'first {word}':<16}{text}")
            for key, start in (("module", "in"), ("line", "at")):
                if first and first[key]:
                    console.line(f"  {'':<16}{start} {first[key]}")
