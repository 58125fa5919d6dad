"""The work of `sim-npu replay`: find what the dump lacks, ask for all of it at once, then rerun."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from absl import app

from sim_npu.cli import host_memory
from sim_npu.cli.commands.replay.config import ReplayConfig, Scoped
from sim_npu.cli.commands.replay.report import report
from sim_npu.cli.device_flags import findings_unlogged
from sim_npu.cli.options import parse_options
from sim_npu.cli.output import Result
from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.files.dump_layout import PARAM_FILE, OperationFolder
from sim_npu.files.text import read_json
from sim_npu.gate import Signature
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.runtime import Operation
from sim_npu.testing.replay import DumpedLaunch, Outcome

_MAX_ASKED = 12


def run(folders: Sequence[OperationFolder], config: ReplayConfig) -> Result:
    planner = _Planner(config)
    jobs = {folder.label: planner.plan(folder) for folder in folders}
    planner.check_complete()
    with findings_unlogged():
        outcomes = {label: job() if callable(job) else job for label, job in jobs.items()}
    return report(outcomes, config.plot, config.accept)


class _Planner:
    """Reads headers and parameters only, so that a mistake is reported before any long work."""

    def __init__(self, config: ReplayConfig) -> None:
        self._config, self._device = config, config.device.create()
        self._lengths = {flag: _parse_lengths(flag.text) for flag in config.host}
        self._unused = dict.fromkeys(config.host, "host")
        self._unused |= dict.fromkeys(config.params, "param")
        self._wanted: list[str] = []

    def plan(self, folder: OperationFolder) -> Outcome | Callable[[], Outcome]:
        try:
            operator = registry.find(folder.name)
        except LaunchError:
            return Outcome(
                "skipped",
                f"{folder.name} is not an operator that sim-npu models, "
                "nor a graph with its nodes dumped.",
            )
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
        op = Operation(params, self._config.device.create())
        outcome = launch.replay(op, host, heat=self._config.plot is not None)
        if outcome.failed and host:
            hint = f"Check {', '.join(host)} from --host: lengths change from run to run."
            return replace(outcome, detail=f"{outcome.detail} {hint}".strip())
        return outcome

    def _params(self, folder: OperationFolder, operator: type[Operator]) -> Operator | None:
        flags = [flag for flag in self._config.params if flag.covers(folder.label)]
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
        for flag in self._config.host:
            spelling, values = self._lengths[flag]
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
