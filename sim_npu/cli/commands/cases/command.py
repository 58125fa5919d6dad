"""Usage: sim-npu cases [FILE_OR_DIR...] [FLAGS]

Runs ATB's case tables, or with no operand the ones that ship with sim-npu. Each row must end
with the status that it expects, and rows that execute must match a float64 reference.

Examples:
  sim-npu cases --name='ok_decode_*'
  sim-npu cases my_tables/ --status_only --op=MultiLatentAttention --output=results.csv
  sim-npu cases mla.csv --rows=7,20-25 --verbose
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Self

from absl import app, flags

from sim_npu._atomic import check_writable
from sim_npu.cli import accepting, device_flags, tracing
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.cases.report import SkippedFile, report, write_results
from sim_npu.cli.device_flags import DeviceConfig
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


@dataclass(frozen=True, kw_only=True)
class CasesConfig:
    device: DeviceConfig
    paths: tuple[Path, ...]
    patterns: tuple[tuple[str, tuple[str, ...]], ...]
    """Columns, each with the lower-case patterns of which it must match one."""
    rows: tuple[range, ...]
    output: Path | None
    status_only: bool
    ignore_tensor_files: bool
    verbose: bool
    seed: int
    max_bytes: int
    max_flops: int
    accept: frozenset[str]
    trace: Path | None

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        values = arguments.values
        operands = arguments.operands or [str(resources.files("sim_npu.configs") / "cases")]
        return cls(
            device=device_flags.from_flags(values),
            paths=tuple(Path(operand).expanduser() for operand in operands),
            patterns=tuple(
                (column, tuple(pattern.replace(" ", "").lower() for pattern in values[name].value))
                for name, column in _FILTERS.items()
                if values[name].value
            ),
            rows=tuple(map(_span, values.rows)),
            output=None if values.output is None else Path(values.output).expanduser(),
            status_only=values.status_only,
            ignore_tensor_files=values.ignore_tensor_files,
            verbose=values.verbose,
            seed=values.seed,
            max_bytes=values.max_mib << 20,
            max_flops=values.max_gflop * 10**9,
            accept=accepting.from_flags(values, ACCEPTABLE),
            trace=tracing.destination(arguments),
        )

    def selects(self, row: Row) -> bool:
        if self.rows and not any(row.number in span for span in self.rows):
            return False
        return all(
            any(
                fnmatch.fnmatchcase(text.lower(), p) for text in _texts(row, column) for p in any_of
            )
            for column, any_of in self.patterns
        )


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


def _read(config: CasesConfig) -> tuple[list[Row], list[SkippedFile]]:
    """A file that was named must be readable. One that was found in a folder is only reported."""
    rows, skipped = [], []
    found = (find_tables(path) if path.is_dir() else [path] for path in config.paths)
    for path in dict.fromkeys(path for paths in found for path in paths):
        tracing.spare(path, config.trace)
        if config.output and config.output.exists() and config.output.samefile(path):
            raise app.UsageError(
                f"--output would replace the input {path}. Write elsewhere, or to a name that "
                "folders are not searched for, such as all_csvopstest_result.csv."
            )
        try:
            rows += read_table(path)
        except NotACaseTable as error:
            skipped.append(SkippedFile(path, str(error), unreadable=False))
        except (ValueError, OSError) as error:
            if path in config.paths:
                raise
            skipped.append(SkippedFile(path, str(error), unreadable=True))
    if not rows:
        places = ", ".join(map(str, config.paths))
        reasons = [file.reason for file in skipped]
        raise ValueError("\n".join([*reasons, f"Found no cases in {places}."]))
    return rows, skipped


def main(arguments: Arguments) -> Result:
    config = CasesConfig.from_arguments(arguments)
    if config.output:
        check_writable(config.output)
    every_row, skipped = _read(config)
    if not (rows := list(filter(config.selects, every_row))):
        raise app.UsageError(f"The filters match none of the {len(every_row)} rows. Loosen them.")

    from sim_npu.cli.host_memory import capacity
    from sim_npu.testing.cases import Options, judge  # It imports JAX, which --help must not.

    device = config.device.create()
    options = Options(
        status_only=config.status_only,
        ignore_tensor_files=config.ignore_tensor_files,
        seed=config.seed,
        max_bytes=min(config.max_bytes, capacity() / _MEMORY_PER_BYTE),
        max_flops=config.max_flops,
        accept=config.accept,
    )
    with device_flags.findings_unlogged(), tracing.traced(device, config.trace) as trace:
        results = [judge(row, device, options) for row in track(rows, "Cases")]
    if config.output:
        write_results(config.output, results)
    result = report(results, skipped, chip=device.chip.name, verbose=config.verbose)
    return tracing.summarised(result, trace, config.trace)
