"""Usage: sim-npu cases [FILE_OR_DIR...] [FLAGS]

Runs ATB's case tables, or with no operand the ones that ship with sim-npu. Each row must end
with the status that it expects, and rows that execute must match a float64 reference.

Examples:
  sim-npu cases --name='ok_decode_*'
  sim-npu cases my_tables/ --status_only --op=MultiLatentAttention --output=results.csv
  sim-npu cases mla.csv --rows=7,20-25 --verbose
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib import resources
from pathlib import Path

from absl import app, flags

from sim_npu._atomic import check_writable
from sim_npu.cli import accepting, device_flags, tracing
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.cases.report import SkippedFile, report, write_results
from sim_npu.cli.output import Result, track
from sim_npu.files.case_table import ACCEPTABLE, NotACaseTable, Row, find_tables, read_table

_FILTERS = {
    "op": "OpName",
    "name": "CaseName",
    "level": "TestLevel",
    "model": "FromModel",
    "type": "TestType",
}
_MEMORY_PER_BYTE = 16
"""A tensor is drawn as float32, held twice, and widened to float64 by the reference."""


def define_flags(values: flags.FlagValues) -> None:
    switch = partial(flags.DEFINE_bool, default=False, flag_values=values)
    count = partial(flags.DEFINE_integer, lower_bound=0, upper_bound=2**63, flag_values=values)
    switch("status_only", help="Judge statuses alone, with no device data and no numerics.")
    switch("ignore_tensor_files", help="Generate the inputs that InTensorFile names dumps for.")
    switch("verbose", help="List every row, not only those that need attention.")
    for name, column in _FILTERS.items():
        text = f"Only rows whose {column} matches one of these patterns; * is a wildcard."
        flags.DEFINE_list(name, [], text, flag_values=values)
    flags.DEFINE_list("rows", [], "Only these rows of each table: 7,20-25.", flag_values=values)
    flags.DEFINE_string("output", None, "Write a result table to this file.", flag_values=values)
    count("seed", 0, "Of generated inputs.")
    count("max_mib", 512, "Leave a row with more MiB of tensors unchecked.")
    count("max_gflop", 100, "Leave a row with more arithmetic unchecked.")
    accepting.define_flags(values, ACCEPTABLE)
    device_flags.define_flags(values, sanitize="warn")
    tracing.define_flags(values)


def _selection(values: flags.FlagValues) -> Callable[[Row], bool]:
    """A row must lie in one of the spans, and match one pattern of each filter."""
    spans = list(map(_span, values.rows))
    filters = {
        column: [pattern.replace(" ", "").lower() for pattern in values[name].value]
        for name, column in _FILTERS.items()
        if values[name].value
    }

    def selects(row: Row) -> bool:
        return (not spans or any(row.number in span for span in spans)) and all(
            any(fnmatchcase(text.lower(), p) for text in _texts(row, column) for p in patterns)
            for column, patterns in filters.items()
        )

    return selects


def _span(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise app.UsageError(f"--rows: expected positions from 1, as in 7,20-25, got {text!r}.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _texts(row: Row, column: str) -> Sequence[str]:
    """What a filter on the column may match."""
    if column == "OpName":
        return row[column], row.operator, row.operator.removesuffix("Operation")
    if column == "TestType":
        return [row[column] or "Function"]
    return row[column], *row[column].split(",")


def _read(
    named: Sequence[Path], output: Path | None, trace: Path | None
) -> tuple[list[Row], list[SkippedFile]]:
    """A file that was named must be readable. One that was found in a folder is only reported."""
    rows, skipped = [], []
    found = (find_tables(path) if path.is_dir() else [path] for path in named)
    for path in dict.fromkeys(path for paths in found for path in paths):
        tracing.spare(path, trace)
        if output and output.exists() and output.samefile(path):
            raise app.UsageError(
                f"--output would replace the input {path}. Write elsewhere, or to a name that "
                "folders are not searched for, such as all_csvopstest_result.csv."
            )
        try:
            rows += read_table(path)
        except NotACaseTable as error:
            skipped.append(SkippedFile(path, str(error), unreadable=False))
        except (ValueError, OSError) as error:
            if path in named:
                raise
            skipped.append(SkippedFile(path, str(error), unreadable=True))
    if not rows:
        places = ", ".join(map(str, named))
        reasons = [file.reason for file in skipped]
        raise ValueError("\n".join([*reasons, f"Found no cases in {places}."]))
    return rows, skipped


def main(arguments: Arguments) -> Result:
    values, operands = arguments.values, arguments.operands
    config, selects = device_flags.from_flags(values), _selection(values)
    accept, trace_path = accepting.from_flags(values, ACCEPTABLE), tracing.destination(arguments)
    if output := None if values.output is None else Path(values.output).expanduser():
        check_writable(output)
    shipped = Path(str(resources.files("sim_npu.configs") / "cases"))
    paths = [Path(operand).expanduser() for operand in operands] or [shipped]
    every_row, skipped = _read(paths, output, trace_path)
    if not (rows := list(filter(selects, every_row))):
        raise app.UsageError(f"The filters match none of the {len(every_row)} rows. Loosen them.")

    from sim_npu.cli.host_memory import capacity
    from sim_npu.testing.cases import Options, judge  # It imports JAX, which --help must not.

    device = config.create()
    options = Options(
        status_only=values.status_only,
        ignore_tensor_files=values.ignore_tensor_files,
        seed=values.seed,
        max_bytes=min(values.max_mib << 20, capacity() / _MEMORY_PER_BYTE),
        max_flops=values.max_gflop * 10**9,
        accept=accept,
    )
    with device_flags.findings_unlogged(), tracing.traced(device, trace_path) as trace:
        results = [judge(row, device, options) for row in track(rows, "Cases")]
    if output:
        write_results(output, results)
    result = report(results, skipped, chip=device.chip.name, verbose=values.verbose)
    return tracing.summarised(result, trace, trace_path)
