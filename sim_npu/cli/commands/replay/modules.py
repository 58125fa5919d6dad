"""A module cannot be rerun, but its outputs should be those of the calls inside it."""

import numpy as np

from sim_npu.cli import host_memory
from sim_npu.files.msprobe import Dump, Entry, Recorded
from sim_npu.files.torch_tensors import as_array, load_one
from sim_npu.testing.replay import Outcome

REPEATS, UNEXPLAINED = "module", "module's own work"
"""Why a module is ignored: its outputs are those of dumped calls, or no dumped call gave one."""


def check_module(dump: Dump, entry: Entry) -> Outcome:
    inside = dump.inside(entry.name)
    sources = [(entry.name, each) for each in entry.tensors_in]
    sources += [(call.name, each) for call in inside for each in call.tensors_out]
    writes_in_place = any(call.outputs in (None, [None]) for call in inside)
    outcome = Outcome("ignored", REPEATS)
    for output in (each for each in entry.tensors_out if each.numel and dump.file(each)):
        alike = [(name, x) for name, x in reversed(sources) if dump.file(x) and _alike(x, output)]
        if any(_hold_the_same(dump, x, output) for _, x in alike):
            continue
        twin = next((name for name, x in alike if _described_alike(x, output)), None)
        if twin and not writes_in_place:
            return Outcome("diverged", f"{output.file} differs from the tensor of {twin}.")
        outcome = Outcome("ignored", UNEXPLAINED)
    return outcome


def _alike(left: Recorded, right: Recorded) -> bool:
    """Whether they may be views of one tensor, whose extremes do not depend on the order."""
    keys = (
        (x.dtype, x.numel, str(x.statistics.get("Max")), str(x.statistics.get("Min")))
        for x in (left, right)
    )
    return len(set(keys)) == 1


def _described_alike(left: Recorded, right: Recorded) -> bool:
    """Extremes alone are often equal by chance, and so are statistics that are not finite."""
    norm = left.statistics.get("Norm")
    return isinstance(norm, float) and np.isfinite(norm) and left.statistics == right.statistics


def _hold_the_same(dump: Dump, *tensors: Recorded) -> bool:
    """In any order, since a dump need not record a transposition."""
    paths = [path for each in tensors if (path := dump.file(each))]
    host_memory.require(sum(path.stat().st_size for path in paths))
    arrays = (as_array(load_one(path).tensor).reshape(-1) for path in paths)
    left, right = (x.view(f"u{min(x.itemsize, 8)}") for x in arrays)
    return np.array_equal(left, right) or np.array_equal(np.sort(left), np.sort(right))
