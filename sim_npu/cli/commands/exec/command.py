"""Usage: sim-npu exec [FLAGS] (SCRIPT | -m MODULE | COMMAND) [ARGS...]

Runs a program with the torch_npu stand-in installed in it and in all its child processes, then
summarises the findings on standard error. Everything after the program's name is the program's,
and so is the exit status, but for 1 if it succeeds although a finding was raised in a child. Under
--json, what the program prints goes to standard error.

Examples:
  sim-npu exec examples/torch_backend.py
  sim-npu exec --sanitize=strict --trace=step.json serve.py --batch 4
  sim-npu exec --memory=8GiB vllm serve ./model
  sim-npu exec --devices=4 torchrun --nproc-per-node=4 train.py
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from absl import flags

from sim_npu._config import DEVICES_HELP
from sim_npu.cli import device_flags, failures, tracing
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.exec.programs import Program
from sim_npu.cli.device_flags import DeviceConfig
from sim_npu.cli.output import Console, Result
from sim_npu.errors import NpuError

FLAGS_FIRST = True


def define_flags(values: flags.FlagValues) -> None:
    device_flags.define_flags(values)
    tracing.define_flags(values)
    flags.DEFINE_integer("devices", None, DEVICES_HELP, flag_values=values)


@dataclass(frozen=True)
class ScriptConfig:
    program: Program
    device: DeviceConfig
    trace: Path | None
    json: bool

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        program, trace = Program.from_operands(arguments.operands), tracing.destination(arguments)
        tracing.spare(Path(program.argv[0]), trace)
        device = replace(
            device_flags.from_flags(arguments.values), devices=arguments.values.devices
        )
        # The script may change the working directory.
        return cls(program, device, trace and trace.absolute(), arguments.values.json)


def main(arguments: Arguments) -> Result:
    config = ScriptConfig.from_arguments(arguments)
    from sim_npu.torch_backend.processes.children import children
    from sim_npu.torch_backend.session import session

    with contextlib.ExitStack() as stack:
        if config.program.kind == "command":  # This process only waits, so it needs no torch.
            running, device = None, config.device.create()
            below = stack.enter_context(children(config.device))
        else:
            running = stack.enter_context(session(config.device))
            device, below = running.device, running.children
        trace = stack.enter_context(below.traced(device, config.trace)) if config.trace else None
        stack.enter_context(device_flags.findings_unlogged())
        if config.json:
            stack.enter_context(_output_to_stderr())
        status, error, pid = config.program.run(last=arguments.own_process)
        if trace is not None and error is not None:
            trace.failed(error)
        theirs = below.findings
    try:
        if running:
            running.check()
    except NpuError as replaced:
        failures.report(replaced, as_json=False)
        status, error = status or failures.FAILED, replaced
    if any(each.raised and each.process.pid != pid for each in theirs):
        status = status or failures.FAILED
    ours = running.device.findings if running else []
    findings = [asdict(finding) for finding in ours]
    findings += [asdict(each.finding) | {"process": each.process._asdict()} for each in theirs]
    report = {"ok": not status, "status": status, "findings": findings}
    if error is not None:
        described = {"type": type(error).__name__, "message": str(error)}
        report["error"] = failures.as_dict(error) if isinstance(error, NpuError) else described

    def show(console: Console) -> None:
        console.line(f"sim-npu: {len(findings) or 'no'} finding{'s' * (len(findings) != 1)}")
        for text, fields in zip([*ours, *theirs], findings, strict=True):
            console.line(f"  {text}", "red" if fields["severity"] == "error" else "yellow")

    result = tracing.summarised(Result(report, show, status=status), trace, config.trace)
    return replace(result, show=lambda _: result.show(Console(stderr=True)))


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
