"""`--trace`, for every command that launches: checked before the work, summarised after it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from absl import app, flags

from sim_npu._atomic import check_writable
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Console, Result

if TYPE_CHECKING:
    from sim_npu.device import Device, Trace


_FILE_FLAGS = ("inputs", "output", "model_config")


def define_flags(values: flags.FlagValues) -> None:
    text = "Write a trace that Perfetto opens to this JSON file, and print its summary."
    flags.DEFINE_string("trace", None, text, flag_values=values)


def destination(arguments: Arguments) -> Path | None:
    """Where the trace goes, if anywhere. It may be none of the command's other files."""
    values = arguments.values
    if values.trace is None:
        return None
    path = Path(values.trace).expanduser()
    check_writable(path)
    named = [values[name].value for name in _FILE_FLAGS if name in values]
    for other in filter(None, [*named, *(file for _, _, file in arguments.settings)]):
        spare(Path(other).expanduser(), path)
    return path


def spare(other: Path, trace: Path | None) -> None:
    """Refuses a trace that would replace `other`."""
    if trace is not None and os.path.realpath(trace) == os.path.realpath(other):
        raise app.UsageError(f"--trace would replace {other}. Choose another name.")


@contextlib.contextmanager
def traced(device: "Device", path: Path | None) -> Iterator["Trace | None"]:
    with contextlib.nullcontext() if path is None else device.trace(path) as trace:
        yield trace


def summarised(result: Result, trace: "Trace | None", path: Path | None) -> Result:
    """`result` with the summary after its text, and under "trace" in its JSON."""
    if trace is None:
        return result
    summary = trace.summary()

    def show(console: Console) -> None:
        result.show(console)
        console.line(f"\n{summary}")
        console.line(f"Wrote {path}; open it at ui.perfetto.dev")

    fields = {"trace": {"file": path, **summary.to_json()}}
    return replace(result, json=result.json | fields, show=show)
