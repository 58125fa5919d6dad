"""The flags of `sim-npu replay`, and the configuration that they make."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from absl import flags

from sim_npu.cli import accepting, device_flags, plots
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.device_flags import DeviceConfig

_ACCEPTABLE = ("skipped",)


def define_flags(values: flags.FlagValues) -> None:
    text = partial(flags.DEFINE_string, default=None, flag_values=values)
    lengths = "[SCOPE:]SLOT=300,129, with / between rows"
    text("host", help=f"Host lengths, which dumps from hardware lack, as {lengths}; repeatable.")
    options = "[SCOPE:]JSON or [SCOPE:]key=value,..."
    text("param", help=f"Parameters where op_param.json is missing, as {options}; repeatable.")
    text("plot", help="Draw an error heat map in this .png, .svg or .pdf file.")
    accepting.define_flags(values, _ACCEPTABLE)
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
    accept: frozenset[str]

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        def scoped(name: str) -> tuple[Scoped, ...]:
            given = (Scoped.parse(setting.value) for setting in arguments.by_precedence(name))
            return tuple(sorted(given, key=lambda each: bool(each.scope)))

        device, plot = device_flags.from_flags(arguments.values), arguments.values.plot
        accept = accepting.from_flags(arguments.values, _ACCEPTABLE)
        return cls(device, scoped("host"), scoped("param"), plots.plot_path(plot), accept)
