"""Usage: sim-npu exec [FLAGS] (SCRIPT | -m MODULE | COMMAND) [ARGS...]

Runs a program with the torch_npu stand-in installed in it and in all its child processes, then
gives its verdict on standard error. Everything after the program's name is the program's, and so
is the exit status, but for 1 if it succeeds although a sanitizer error or an UnsupportedError was
raised anywhere in it. Under --json, what the program prints goes to standard error.

Examples:
  sim-npu exec examples/torch_backend.py
  sim-npu exec --sanitize=strict --trace=step.json serve.py --batch 4
  sim-npu exec --allow='stream.race@*/scheduler.py' serve.py
  sim-npu exec --memory=8GiB vllm serve ./model
  sim-npu exec --devices=4 torchrun --nproc-per-node=4 train.py
  sim-npu exec --loopback --devices=2 examples/prefill_decode.sh ./model
"""

import contextlib
import fcntl
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from absl import flags

from sim_npu import _allowances
from sim_npu._config import DEVICES_HELP
from sim_npu.cli import device_flags, failures, tracing
from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.exec import signals, stalls
from sim_npu.cli.commands.exec.programs import Program
from sim_npu.cli.device_flags import DeviceConfig
from sim_npu.cli.output import Console, Result
from sim_npu.torch_backend.processes.startup import ALIVE
from sim_npu.torch_backend.transfer import presence
from sim_npu.verdict import ledger, tracebacks
from sim_npu.verdict.allow import Allowance

_PATIENTLY, _BRIEFLY = 30, 2
"""Seconds to wait for the program's other processes: briefly if it has failed or been stopped."""
_STANDARD_ERROR = 2
FLAGS_FIRST = True


def define_flags(values: flags.FlagValues) -> None:
    device_flags.define_flags(values)
    tracing.define_flags(values)
    flags.DEFINE_integer("devices", None, DEVICES_HELP, flag_values=values)
    text = "Give the program a network that has only loopback, and kill what it leaves there."
    flags.DEFINE_bool("loopback", False, text, flag_values=values)
    text = f"RULE[@GLOB]. {_allowances.ALLOW_HELP}"
    flags.DEFINE_multi_string("allow", [], text, flag_values=values)


@dataclass(frozen=True)
class ScriptConfig:
    program: Program
    device: DeviceConfig
    trace: Path | None
    allow: list[Allowance]

    @classmethod
    def from_arguments(cls, arguments: Arguments) -> Self:
        program, trace = Program.from_operands(arguments.operands), tracing.destination(arguments)
        tracing.spare(Path(program.argv[0]), trace)
        device = replace(
            device_flags.from_flags(arguments.values), devices=arguments.values.devices
        )
        device.create()  # Which refuses bad options before anything runs.
        allow = _allowances.gather(arguments.values.allow, Path.cwd())
        _allowances.check(allow)
        return cls(program, device, trace, allow)


def main(arguments: Arguments) -> Result:
    """This process only watches, so nothing that the program does to itself loses the verdict."""
    config, values = ScriptConfig.from_arguments(arguments), arguments.values
    from sim_npu.torch_backend.processes.children import Run

    if values.debug:
        os.environ[tracebacks.KEEP] = "1"
    stdout = _STANDARD_ERROR if values.json else None
    with (
        signals.Forwarder() as forwarder,
        Run(config.device, config.allow) as run,
        run.traced(config.trace) if config.trace else contextlib.nullcontext() as trace,
        config.program.start(values.plugin, stdout=stdout, loopback=values.loopback) as child,
    ):
        run.ledger.first = None if config.program.kind == "command" else child.pid
        with stalls.watching(run.folder, run.ledger, child):
            status = forwarder.wait(child)
        patience = _BRIEFLY if status or forwarder.received else _PATIENTLY
        finished = _wait_for_the_rest(run.folder, patience, forwarder)
        presence.kill_all(run.folder)
        entries, coverage, death = run.ledger.entries(), run.ledger.coverage(), run.ledger.death
    findings, failing = ledger.shown(entries), sum(bool(each.raised) for each in entries)
    allowed = [each for each in entries if each.kind == "allowed"]
    absent = ledger.absent_names(each.finding.rule for each in entries if each.kind == "absent")
    status = status or (failures.FAILED if failing or death else 0)
    report = {
        "ok": not status,
        "status": status,
        "findings": [each.to_json() for each in findings],
        "allowed": [each.to_json() for each in allowed],
        "absent": absent,
        **coverage._asdict(),
        **({"error": death} if death else {}),
    }
    result = tracing.summarised(Result(report, lambda _: None, status=status), trace, config.trace)

    def show(_: Console) -> None:
        result.show(console := Console(stderr=True))
        for each in findings:
            console.line(f"  {each}", "yellow" if each.finding.severity == "warning" else "red")
        if absent:
            console.line(f"{ledger.ABSENT} {', '.join(absent)}")
        if not finished:
            console.line("Some processes are still running. The rest of their work is not judged.")
        count = sum(each.kind == "findings" for each in entries)
        console.line(
            ledger.last_line(coverage, findings=count, failing=failing, allowed=len(allowed))
        )

    return replace(result, show=show)


def _wait_for_the_rest(folder: Path, seconds: float, forwarder: signals.Forwarder) -> bool:
    """Whether the processes that the program has left behind end soon, and so are judged whole."""
    deadline, signalled = time.monotonic() + seconds, len(forwarder.received)
    with contextlib.suppress(FileNotFoundError), open(folder / ALIVE, "rb") as held:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            if len(forwarder.received) > signalled or time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True
