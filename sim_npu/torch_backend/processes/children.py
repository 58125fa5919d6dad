"""Both ends of a run with several processes: `Run` in the first, `join` in the others.

They share a private folder, which is on the children's `PATH` and `PYTHONPATH`.
"""

import atexit
import contextlib
import os
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.util import Finalize, register_after_fork
from pathlib import Path
from types import ModuleType

from sim_npu._config import DeviceConfig
from sim_npu._forks import FORK_WARNING
from sim_npu.device import Device, Trace
from sim_npu.device.timing.trace import Forwarder, absorb
from sim_npu.errors import SanitizerError
from sim_npu.torch_backend import install
from sim_npu.torch_backend.processes import npu_smi, startup
from sim_npu.torch_backend.processes.checks import LOST
from sim_npu.verdict import expecting, reporter
from sim_npu.verdict.allow import Allowance
from sim_npu.verdict.journal import Journal
from sim_npu.verdict.ledger import Ledger

_EVENTS = "events.jsonl"
_TOOLKIT, _NO_TOOLKIT = "ASCEND_HOME_PATH", "ascend-home"
"""Clients need that variable, and run the scripts that they find there. So it names an empty
folder, even where the toolkit is installed."""


class Run:
    """A folder, and the environment that leads every new process to it."""

    def __init__(self, config: DeviceConfig, allow: Sequence[Allowance] = ()) -> None:
        self._config, self._pid = config, os.getpid()
        self._script = npu_smi.script(config.profile(), config.devices)
        names = ("PATH", "PYTHONPATH", reporter.VARIABLE, _TOOLKIT)
        self._before = before = {name: os.environ.get(name) for name in names}
        outer = before[reporter.VARIABLE]
        # A run inside another leaves its counts there.
        self._is_inner = bool(outer and os.path.isdir(outer))
        self.folder = Path(tempfile.mkdtemp("", "sim-npu-", outer if self._is_inner else None))
        try:
            lost = LOST.finding(f"Records have been lost: {self.folder} is full, or was removed")
            self.ledger = Ledger(self.folder, allow, strict=config.sanitize == "strict", lost=lost)
            self._furnish()
        except OSError:
            self.remove()
            raise
        for name, default in (("PATH", os.defpath), ("PYTHONPATH", "")):
            entries = path.split(os.pathsep) if (path := before[name] or default) else []
            others = (entry for entry in entries if entry != outer)
            os.environ[name] = os.pathsep.join([str(self.folder), *others])
        os.environ[reporter.VARIABLE] = str(self.folder)
        os.environ[_TOOLKIT] = str(self.folder / _NO_TOOLKIT)

    def _furnish(self) -> None:
        shutil.copyfile(startup.__file__, self.folder / "sitecustomize.py")
        (self.folder / startup.OPTIONS).write_bytes(pickle.dumps(self._config))
        (self.folder / "npu-smi").write_text(self._script)
        (self.folder / "npu-smi").chmod(0o700)
        (self.folder / _NO_TOOLKIT).mkdir(exist_ok=True)

    def repair(self) -> None:
        """After records were lost. Raises `OSError` if the cause remains."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if self.folder.is_symlink() or self.folder.stat().st_uid != os.geteuid():
            raise PermissionError(f"{self.folder} now belongs to someone else")
        self.ledger.open()
        self._furnish()

    def leave_environment(self) -> None:
        for name, value in self._before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def remove(self) -> None:
        if os.getpid() != self._pid:  # A forked child can get here too.
            return
        if self._is_inner:
            for name in (reporter.SETTINGS, reporter.RECORDS, _EVENTS):
                (self.folder / name).unlink(missing_ok=True)
        else:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.leave_environment()
        self.remove()

    @contextlib.contextmanager
    def traced(self, path: Path) -> Iterator[Trace]:
        """Like `device.trace(path)`, with the work of the processes started in the block."""
        events, trace = Journal(self.folder / _EVENTS), Trace(self._config.profile(), 0)
        events.path.touch()
        try:
            yield trace
        finally:
            try:
                for process, (track, event) in events.read():
                    label = None if process.pid == self.ledger.first else process
                    absorb(trace, label, track, event)
            except FileNotFoundError:
                self.ledger.lose()
            trace.save(path)


class _Forwarding:
    """Sends what the device behind torch does to the run's trace, if there is one."""

    def __init__(self) -> None:
        self.forwarder: Forwarder | None = None
        self._observing = contextlib.ExitStack()

    def __call__(self, device: Device) -> None:
        self._observing.close()
        if reporter.current and (path := reporter.current.folder / _EVENTS).exists():
            self.forwarder = Forwarder(device.chip, device.memory.in_use, Journal(path).write)
            self._observing.enter_context(device.observe(self.forwarder))


forwarding = _Forwarding()


def take_part(config: DeviceConfig) -> None:
    """Installs the stand-in for good, in a process that reports to a run."""
    warnings.filterwarnings("ignore", FORK_WARNING)
    install(config.create(), devices=config.devices)
    from sim_npu.torch_backend import backend  # It needs torch.

    backend.watch(forwarding)
    expecting.watch_unittest()
    atexit.register(_settle)
    # A child that `multiprocessing` has forked runs only that module's own exit handlers.
    register_after_fork(forwarding, lambda _: Finalize(None, _settle, exitpriority=0))


def _settle() -> None:
    """Judges the copies that the process has never waited for."""
    from sim_npu.torch_backend.tensors import transfers

    with contextlib.suppress(SanitizerError):  # The verdict has it.
        transfers.settle()


def join(started: ModuleType | None) -> None:
    """For a new interpreter, which has just imported torch. `started` is its `sitecustomize`."""
    run = reporter.current
    if started:
        # Otherwise it is starting a run of its own, as pytest-xdist's workers do.
        if run is None or os.path.abspath(run.folder) == started.FOLDER:
            take_part(pickle.loads(started.options))
    elif run:  # It was given its parent's `sys.path` in place of `PYTHONPATH`.
        take_part(pickle.loads((run.folder / startup.OPTIONS).read_bytes()))
    else:
        install()
