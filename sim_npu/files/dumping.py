"""Dumping a device's launches in the layout that the tools for real hardware write."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sim_npu._atomic import write_atomically
from sim_npu.device import Device
from sim_npu.device.tasks.activity import Activity, Observer
from sim_npu.files.dump import write_dump
from sim_npu.files.dump_layout import PARAM_FILE
from sim_npu.gate import Call
from sim_npu.runtime.launch import Launch
from sim_npu.tensor import Tensor


@contextlib.contextmanager
def dump_launches(device: Device, folder: str | Path) -> Iterator[Path]:
    """Dumps every launch that runs in the block, for `sim-npu replay`. Gives the run's folder.

    Each block is a new run, `<folder>/0_<process id>/<run>`, so nothing is ever overwritten.
    Launches are numbered as they run. Host lengths are saved too, unlike on hardware.
    A `Graph` has a folder for each of its nodes within its own.
    """
    (process := Path(folder) / f"0_{os.getpid()}").mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (run := process / str(number)).mkdir()
            break
    try:
        with device.observe(_Dumper(run)):
            yield run
    finally:
        with contextlib.suppress(OSError):  # These go only if nothing was launched.
            run.rmdir()
            process.rmdir()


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
            _save(path, "in", launch.call)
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
                _save(own.path, "out", launch.call)


def _save(launch: Path, side: str, call: Call) -> None:
    """For a host slot it saves what setup read: the caller may have edited the array since."""
    (folder := launch / ("before" if side == "in" else "after")).mkdir(parents=True)
    for index, slot in enumerate(call.signature.inputs if side == "in" else call.signature.outputs):
        if slot.name in call:
            tensor = call.tensors[slot.name]
            if slot.host and (host := call.host_data.get(slot.name, tensor.host)) is not None:
                tensor = Tensor(tensor.desc, host=host)
            write_dump(folder / f"{side}tensor{index}_{slot.name}.bin", tensor, wait=False)
