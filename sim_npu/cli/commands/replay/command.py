"""Usage: sim-npu replay DIR [FLAGS]

Reruns each operator of a dump on its dumped inputs, compares with its dumped outputs, and reports
the first that diverges. DIR is any level of the dump. A SCOPE is a part of an operation's path, as
this command prints it: a run such as 3, a folder, an operator's name, or 3/0_RingMLAOperation.

Examples:
  sim-npu replay msit_dump_20250101_120000 --host contextLens=300,129 --plot=errors.png
  sim-npu replay dump --host 0:contextLens=300,129 --host 1:contextLens=301,130
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from absl import app, flags

from sim_npu.cli import device_flags, plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.device_flags import DeviceConfig
from sim_npu.cli.output import Result
from sim_npu.files.dump_layout import find_operations


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "host",
        None,
        "Host lengths, which dumps from hardware lack, as [SCOPE:]SLOT=300,129, with / between "
        "rows; repeatable.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "param",
        None,
        "Parameters where op_param.json is missing, as [SCOPE:]JSON or [SCOPE:]key=value,...; "
        "repeatable.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "plot", None, "Draw an error heat map in this .png, .svg or .pdf file.", flag_values=values
    )
    device_flags.define_flags(values, sanitize="warn")


class Scoped(NamedTuple):
    """A flag's value, for the operations whose path has `scope` in it."""

    scope: str
    text: str

    @classmethod
    def parse(cls, value: str) -> Self:
        match = re.fullmatch(r"([^:={]*):(.*)", value, re.DOTALL)
        return cls(match[1].strip("/"), match[2]) if match else cls("", value)

    def covers(self, label: str) -> bool:
        unnumbered = re.sub(r"(^|/)[0-9]+_(?=[^0-9])", r"\1", label)
        paths = label, unnumbered, unnumbered.removesuffix("Operation")
        return not self.scope or any(f"/{self.scope}/" in f"/{path}/" for path in paths)


@dataclass(frozen=True)
class ReplayConfig:
    device: DeviceConfig
    host: tuple[Scoped, ...]
    """Weakest first: those without a scope, and then as they were given. Likewise `params`."""
    params: tuple[Scoped, ...]
    plot: Path | None

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        def scoped(name: str) -> tuple[Scoped, ...]:
            given = (Scoped.parse(setting.value) for setting in arguments.by_precedence(name))
            return tuple(sorted(given, key=lambda each: bool(each.scope)))

        device, plot = device_flags.from_flags(arguments.values), arguments.values.plot
        return cls(device, scoped("host"), scoped("param"), plots.plot_path(plot))


def main(arguments: Arguments) -> Result:
    if len(arguments.operands) != 1:
        raise app.UsageError(f"replay takes one dump folder, got {len(arguments.operands)}.")
    config = ReplayConfig.from_arguments(arguments)
    folders = find_operations(Path(arguments.operands[0]).expanduser())
    from sim_npu.cli.commands.replay.replaying import (
        run,  # It imports JAX, which --help must not wait for.
    )

    return run(folders, config)
