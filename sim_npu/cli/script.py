"""Usage: sim-npu exec [FLAGS] SCRIPT [ARGS...]

Runs a Python script with the torch_npu stand-in installed, then summarises the findings on standard
error. Everything after SCRIPT is the script's, and so is the exit status. Under --json, what the
script prints goes to standard error.

Examples:
  sim-npu exec examples/torch_backend.py
  sim-npu exec --sanitize=strict --trace=step.json serve.py --batch 4
"""

import contextlib
import logging
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from absl import app, flags
from absl.logging import get_absl_handler

from sim_npu.cli import device_flags, failures, tracing
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.device_flags import DeviceConfig
from sim_npu.cli.output import Console, Result
from sim_npu.errors import NpuError

FLAGS_FIRST = True


def define_flags(values: flags.FlagValues) -> None:
    device_flags.define_flags(values)
    tracing.define_flags(values)


@dataclass(frozen=True)
class ScriptConfig:
    argv: tuple[str, ...]
    device: DeviceConfig
    trace: Path | None
    json: bool

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        if not arguments.operands:
            raise app.UsageError("exec takes a Python script, as in sim-npu exec script.py.")
        script, trace = Path(arguments.operands[0]), tracing.destination(arguments)
        script.open("rb").close()
        tracing.spare(script, trace)
        device = device_flags.from_flags(arguments.values)
        # The script may change the working directory.
        return cls(arguments.operands, device, trace and trace.absolute(), arguments.values.json)


def main(arguments: Arguments) -> Result:
    config = ScriptConfig.from_arguments(arguments)
    from sim_npu.torch_backend.session import session

    with (
        session(config.device.create()) as running,
        tracing.traced(running.device, config.trace) as trace,
        device_flags.findings_unlogged(),
        _output_to_stderr() if config.json else contextlib.nullcontext(),
    ):
        status, error = _run(config.argv)
        if trace is not None and error is not None:
            trace.failed(error)
    try:
        running.check()
    except NpuError as replaced:
        failures.report(replaced, as_json=False)
        status, error = status or failures.FAILED, replaced
    findings = running.device.findings
    report = {"ok": not status, "status": status, "findings": list(map(asdict, findings))}
    if error is not None:
        described = {"type": type(error).__name__, "message": str(error)}
        report["error"] = failures.as_dict(error) if isinstance(error, NpuError) else described

    def show(console: Console) -> None:
        console.line(f"sim-npu: {len(findings) or 'no'} finding{'s' * (len(findings) != 1)}")
        for finding in findings:
            console.line(f"  {finding}", "red" if finding.severity == "error" else "yellow")

    result = tracing.summarised(Result(report, show, status=status), trace, config.trace)
    return replace(result, show=lambda _: result.show(Console(stderr=True)))


def _run(argv: Sequence[str]) -> tuple[int, Exception | None]:
    """Runs a script as the interpreter would. Returns its exit status, and what it died of."""
    try:
        with _as_main(argv):
            runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return int(request.code or 0), None
        print(request.code, file=sys.stderr)
        return failures.FAILED, None
    except BrokenPipeError:
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return failures.FAILED, error
    return 0, None


@contextlib.contextmanager
def _as_main(argv: Sequence[str]) -> Iterator[None]:
    """The script's own arguments and import path, and logging that is still its to configure."""
    before = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    logging.root.removeHandler(get_absl_handler())
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """For child processes and C libraries too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        os.dup2(saved, 1)
        os.close(saved)
