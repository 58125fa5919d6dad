"""Dumping a device's launches in the layout that the tools for real hardware write."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sim_npu._atomic import write_atomically
from sim_npu.device import Device
from sim_npu.device.activity import Activity, Observer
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
    A graph is dumped as one launch, without its nodes.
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


class _Dumper(Observer):
    """The device runs one task at a time, so this needs no lock."""

    def __init__(self, run: Path) -> None:
        self._run = self._folder = run
        self._numbers = itertools.count()

    def before(self, activity: Activity) -> None:
        if launch := _outer_launch(activity):
            self._folder = self._run / f"{next(self._numbers)}_{launch.operator.name}Operation"
            self._save("before", "in", launch.call, launch.call.signature.inputs)
            text = json.dumps(launch.operator.to_json(), sort_keys=True, separators=(",", ":"))
            with write_atomically(self._folder / PARAM_FILE) as file:
                file.write(f"{text}\n".encode())

    def after(self, activity: Activity) -> None:
        if (launch := _outer_launch(activity)) and activity.error is None:
            self._save("after", "out", launch.call, launch.call.signature.outputs)

    def _save(self, stage: str, side: str, call: Call, slots: Sequence[Slot]) -> None:
        (folder := self._folder / stage).mkdir(parents=True)
        for index, slot in enumerate(slots):
            if slot.name in call:
                path = folder / tensor_name(side, index, slot.name)
                write_dump(path, _as_launched(call, slot), wait=False)


def _outer_launch(activity: Activity) -> Launch | None:
    is_node = activity.details.get("nested")
    return activity.task if isinstance(activity.task, Launch) and not is_node else None


def _as_launched(call: Call, slot: Slot) -> Tensor:
    """For a host slot, what setup read: the caller may have edited the array since."""
    tensor = call.tensors[slot.name]
    host = call.host_data.get(slot.name, tensor.host) if slot.host else None
    return tensor if host is None else Tensor(tensor.desc, host=host)
