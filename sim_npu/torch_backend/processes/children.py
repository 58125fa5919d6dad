"""Both ends of a run with several processes: `Children` in the first, `join` in the others.

They share a private folder, which is on the children's `PATH` and `PYTHONPATH`.
"""

import contextlib
import os
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from sim_npu._config import DeviceConfig
from sim_npu.device import Device, Trace
from sim_npu.device.sanitizer import KEPT_PER_RULE, Listener
from sim_npu.device.trace import Forwarder, absorb
from sim_npu.errors import Finding
from sim_npu.torch_backend import install, state
from sim_npu.torch_backend.processes import npu_smi, startup
from sim_npu.torch_backend.processes.journal import Journal, Process

FORK_WARNING = "os.fork.. was called. os.fork.. is incompatible"
"""JAX's warning of a deadlock, which `sim_npu._forks` prevents."""
_FOLDER_VARIABLE = "SIM_NPU_RUN"


class ChildFinding(NamedTuple):
    process: Process
    finding: Finding
    raised: bool

    def __str__(self) -> str:
        return f"{self.process}: {self.finding}"


class _Run(Listener):
    """A process's part in a run. It listens to the sanitizer of the device behind torch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._findings = Journal(folder / "findings.jsonl")
        self._events = Journal(folder / "events.jsonl")

    def follow(self, device: Device) -> None:
        device.sanitizer.listener = self


class _Child(_Run):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._told: dict[str, set[Finding]] = {}
        self.observing = contextlib.ExitStack()

    def follow(self, device: Device) -> None:
        super().follow(device)
        self.observing.close()
        if self._events.path.exists():
            forwarder = Forwarder(device.chip, device.memory.in_use, self._events.write)
            self.observing.enter_context(device.observe(forwarder))

    def found(self, finding: Finding, raised: bool) -> None:
        told = self._told.setdefault(finding.rule, set())
        if finding not in told and len(told) < KEPT_PER_RULE:
            told.add(finding)
        elif not raised:
            return
        self._findings.write(astuple(finding), raised)

    def cleared(self) -> None:
        if self._told:
            self._told.clear()
            self._findings.write()


class Children(_Run):
    """What the processes below this one have reported."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._found: dict[Process, dict[Finding, bool]] = {}

    @property
    def findings(self) -> list[ChildFinding]:
        for process, record in self._findings.read():
            found = self._found.setdefault(process, {})
            if record:
                finding = Finding(*record[0])
                found[finding] = found.get(finding, False) or record[1]
            else:
                found.clear()
        return [
            ChildFinding(process, *each)
            for process, found in self._found.items()
            for each in found.items()
        ]

    def cleared(self) -> None:
        if self.findings:
            self._found.clear()

    @contextlib.contextmanager
    def traced(self, device: Device, path: Path) -> Iterator[Trace]:
        """Like `device.trace(path)`, with the work of the children started in the block."""
        self._events.path.touch()
        first = os.getpid()
        with device.trace() as trace:
            try:
                yield trace
            finally:
                if os.getpid() == first:
                    for process, (track, event) in self._events.read():
                        absorb(trace, process.pid, str(process), track, event)
                    trace.save(path)


_run: _Run | None = None


def _take_part(run: _Run | None) -> None:
    global _run
    if isinstance(_run, _Child):
        _run.observing.close()
    _run = run
    state.watch(run.follow if run else _leave)


def _leave(device: Device) -> None:
    device.sanitizer.listener = Listener()


def _after_fork() -> None:
    if _run is not None:
        _take_part(_Child(_run._folder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def join(folder: str, options: bytes) -> None:
    """Installs the stand-in in a new interpreter, which has just imported torch."""
    if _run is None:  # Otherwise it is starting a run of its own, as pytest-xdist's workers do.
        warnings.filterwarnings("ignore", FORK_WARNING)
        _take_part(_Child(Path(folder)))
        config = pickle.loads(options)
        install(config.create(), devices=config.devices)


@contextlib.contextmanager
def children(config: DeviceConfig) -> Iterator[Children]:
    """Gives the stand-in, and an `npu-smi`, to every process that is started in the block."""
    first, outer = os.getpid(), _run
    folder = Path(tempfile.mkdtemp(prefix="sim-npu-"))
    before = {name: os.environ.get(name) for name in ("PATH", "PYTHONPATH", _FOLDER_VARIABLE)}
    try:
        shutil.copyfile(startup.__file__, folder / "sitecustomize.py")
        (folder / "options.pickle").write_bytes(pickle.dumps(config))
        (folder / "npu-smi").write_text(npu_smi.script(config.profile(), config.devices))
        (folder / "npu-smi").chmod(0o700)
        run = Children(folder)
        run._findings.path.touch()
        for name, default in (("PATH", os.defpath), ("PYTHONPATH", "")):
            entries = path.split(os.pathsep) if (path := before[name] or default) else []
            others = (entry for entry in entries if entry != before[_FOLDER_VARIABLE])
            os.environ[name] = os.pathsep.join([str(folder), *others])
        os.environ[_FOLDER_VARIABLE] = str(folder)
        warnings.filterwarnings("ignore", FORK_WARNING)
        _take_part(run)
        yield run
    finally:
        if os.getpid() == first:  # A forked child can leave the block too.
            _take_part(outer)
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            shutil.rmtree(folder, ignore_errors=True)
