"""The work of `sim-npu replay`: find what the dump lacks, ask for all of it at once, then rerun."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from absl import app

from sim_npu.cli import device_flags, host_memory
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.options import parse_options
from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.files.dump_layout import PARAM_FILE, OperationFolder
from sim_npu.files.text import read_json
from sim_npu.gate import Signature
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.runtime import Operation
from sim_npu.testing.replay import DumpedLaunch, Outcome

_MAX_ASKED = 12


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


def _scoped(arguments: Arguments, name: str) -> list[Scoped]:
    """Weakest first: those without a scope, and then as they were given."""
    given = [Scoped.parse(setting.value) for setting in arguments.by_precedence(name)]
    last_uses = reversed(dict.fromkeys(reversed(given)))
    return sorted(last_uses, key=lambda each: bool(each.scope))


def run(folders: Sequence[OperationFolder], arguments: Arguments) -> dict[str, Outcome]:
    planner = _Planner(arguments)
    jobs = {folder.label: planner.plan(folder) for folder in folders}
    planner.check_complete()
    with device_flags.findings_unlogged():
        return {label: job() if callable(job) else job for label, job in jobs.items()}


class _Planner:
    """Reads headers and parameters only, so that a mistake is reported before any long work."""

    def __init__(self, arguments: Arguments) -> None:
        self._config, self._plot = device_flags.from_flags(arguments.values), arguments.values.plot
        self._lengths = {flag: _parse_lengths(flag.text) for flag in _scoped(arguments, "host")}
        self._options, self._device = _scoped(arguments, "param"), self._config.create()
        self._unused = dict.fromkeys(self._lengths, "host") | dict.fromkeys(self._options, "param")
        self._wanted: list[str] = []

    def plan(self, folder: OperationFolder) -> Outcome | Callable[[], Outcome]:
        try:
            operator = registry.find(folder.name)
        except LaunchError:
            unknown = "is not an operator that sim-npu models, nor a graph with its nodes dumped"
            return Outcome("skipped", f"{folder.name} {unknown}.")
        if (params := self._params(folder, operator)) is None:
            keys = f"`sim-npu explain {operator.__name__}` lists the keys"
            self._want("param", folder, '{"KEY": VALUE, ...}', f"no {PARAM_FILE}; {keys}")
            return Outcome("skipped")
        try:
            signature = Operation(params, self._device).signature
        except (LaunchError, UnsupportedError) as error:
            self._unused = {f: k for f, k in self._unused.items() if not f.covers(folder.label)}
            return Outcome("refused" if isinstance(error, LaunchError) else "skipped", str(error))
        launch, host = DumpedLaunch(folder, signature), self._host(folder, signature)
        if absent := ", ".join(slot.name for slot in launch.lacking(host=False)):
            return Outcome("skipped", f"The dump has no values for {absent}.")
        for slot in launch.lacking(host=True):
            if slot.name not in host:
                self._want("host", folder, f"{slot.name}=N,N,...", slot.shape)
        host_memory.require(launch.nbytes)
        return partial(self._replay, launch, params, host)

    def _replay(
        self, launch: DumpedLaunch, params: Operator, host: dict[str, np.ndarray]
    ) -> Outcome:
        op = Operation(params, self._config.create())
        outcome = launch.replay(op, host, heat=self._plot is not None)
        if outcome.failed and host:
            hint = f"Check {', '.join(host)} from --host: lengths change from run to run."
            return replace(outcome, detail=f"{outcome.detail} {hint}".strip())
        return outcome

    def _params(self, folder: OperationFolder, operator: type[Operator]) -> Operator | None:
        flags = [flag for flag in self._options if flag.covers(folder.label)]
        try:
            if folder.param_file:
                return registry.from_json(operator.__name__, read_json(folder.param_file))
            options: dict[str, Any] = {}
            for flag in flags:
                self._unused.pop(flag, None)
                options |= parse_options("param", flag.text)
            return registry.from_options(operator.__name__, options) if flags else None
        except LaunchError as error:
            place = folder.param_file or f"--param, for {folder.label}"
            raise ValueError(f"{place}: {error.message}") from None

    def _host(self, folder: OperationFolder, signature: Signature) -> dict[str, np.ndarray]:
        host = {}
        for flag, (spelling, values) in self._lengths.items():
            name = signature.input_name(spelling)
            if name and signature.slots[name].host and flag.covers(folder.label):
                self._unused.pop(flag, None)
                host[name] = values
        return host

    def _want(self, flag: str, folder: OperationFolder, value: str, note: str) -> None:
        self._wanted.append(f"  --{flag} {shlex.quote(f'{folder.label}:{value}')}    # {note}")

    def check_complete(self) -> None:
        if self._wanted:
            lines = self._wanted[:_MAX_ASKED]
            if more := len(self._wanted) - len(lines):
                lines.append(f"  and {more:,} more")
            raise app.UsageError(
                "The dump lacks host lengths or parameters. Fill in and add:\n"
                + "\n".join(lines)
                + "\nShorten the part before the colon to cover more operations, such as a whole "
                "run, or leave it out to cover all: --host contextLens=300,129."
            )
        for flag, kind in self._unused.items():
            need = "has that host slot" if kind == "host" else f"lacks {PARAM_FILE}"
            raise app.UsageError(
                f"--{kind} {_spell(flag)}: no operation that it covers {need}. Correct or drop it."
            )


def _spell(flag: Scoped) -> str:
    return shlex.quote(f"{flag.scope}:{flag.text}".removeprefix(":")[:200])


def _parse_lengths(text: str) -> tuple[str, np.ndarray]:
    """Reads `contextLens=300,129` or `seqLen=1,1/300,129`. No values mean an empty tensor."""
    slot, equals, values = text.partition("=")
    rows = [re.findall(r"[^,\s]+", row.strip("[] ")) for row in values.split("/")]
    try:
        array = np.array([[int(word) for word in row] for row in rows], np.int32)
    except (ValueError, OverflowError):
        equals = ""
    if not equals:
        raise app.UsageError(
            f"--host: expected a slot and int32 values, as in contextLens=300,129, or rows of "
            f"equal length, as in seqLen=1,1/300,129; got {text[:80]!r}."
        )
    return slot.strip(), array[0] if len(rows) == 1 else array
