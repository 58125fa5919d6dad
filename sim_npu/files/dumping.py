"""Dumping a device's launches in the layout that the tools for real hardware write."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sim_npu._atomic import write_atomically
from sim_npu.device import Device
from sim_npu.device.tasks.activity import Activity, Observer
from sim_npu.files.dump import write_dump
from sim_npu.files.dump_layout import PARAM_FILE, tensor_name
from sim_npu.gate import Call, Slot
from sim_npu.runtime.launch import Launch
from sim_npu.tensor import Tensor


@contextlib.contextmanager
def dump_launches(device: Device, folder: str | Path) -> Iterator[Path]:
    """Dumps every launch that runs in the block, for `sim-npu replay`. Gives the run's folder.

    Each block is a new run, `<folder>/0_<process id>/<run>`, so nothing is ever overwritten.
    Launches are numbered as they run. Host lengths are saved too, unlike on hardware.
    A `Graph` has a folder for each of its nodes within its own.
    """
    run = _new_run(Path(folder) / f"0_{os.getpid()}")
    try:
        with device.observe(_Dumper(run)):
            yield run
    finally:
        with contextlib.suppress(OSError):  # These go only if nothing was launched.
            run.rmdir()
            run.parent.rmdir()


def _new_run(process: Path) -> Path:
    process.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count()
    while True:
        with contextlib.suppress(FileExistsError):
            (run := process / str(next(numbers))).mkdir()
            return run


class _Folder(NamedTuple):
    path: Path
    numbers: Iterator[int]
    has_nodes: bool


class _Dumper(Observer):
    """The device runs one task at a time, so this needs no lock."""

    def __init__(self, run: Path) -> None:
        self._open = [_Folder(run, itertools.count(), True)]
        """The run, and the launches that have begun and not ended."""

    def before(self, activity: Activity) -> None:
        if not isinstance(launch := activity.task, Launch):
            return
        outer = self._open[-1]
        if not outer.has_nodes:  # Within an operator that is replayed as a whole.
            return self._open.append(outer)
        params = launch.operator.to_json()
        path = outer.path / f"{next(outer.numbers)}_{launch.operator.name}Operation"
        self._open.append(_Folder(path, itertools.count(), "inTensorNum" in params))
        try:
            self._save(path, "before", "in", launch.call, launch.call.signature.inputs)
            text = json.dumps(params, sort_keys=True, separators=(",", ":"))
            with write_atomically(path / PARAM_FILE) as file:
                file.write(f"{text}\n".encode())
        except BaseException:
            self._open.pop()
            raise

    def after(self, activity: Activity) -> None:
        if isinstance(launch := activity.task, Launch):
            own = self._open.pop()
            if own is not self._open[-1] and activity.error is None:
                self._save(own.path, "after", "out", launch.call, launch.call.signature.outputs)

    def _save(self, launch: Path, stage: str, side: str, call: Call, slots: Sequence[Slot]) -> None:
        (folder := launch / stage).mkdir(parents=True)
        for index, slot in enumerate(slots):
            if slot.name in call:
                path = folder / tensor_name(side, index, slot.name)
                write_dump(path, _as_launched(call, slot), wait=False)


def _as_launched(call: Call, slot: Slot) -> Tensor:
    """For a host slot, what setup read: the caller may have edited the array since."""
    tensor = call.tensors[slot.name]
    host = call.host_data.get(slot.name, tensor.host) if slot.host else None
    return tensor if host is None else Tensor(tensor.desc, host=host)
