"""Handles: plain values that name a storage, from which any process of its user can rebuild it."""

import json
import os
import weakref
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions

from sim_npu.device.sanitizer.races import pending
from sim_npu.device.sanitizer.sleeping import ASLEEP, Slept
from sim_npu.device.tasks.task import WRITE, Operand
from sim_npu.errors import UnsupportedError
from sim_npu.tensor import Format
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.footprint import Footprint
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.tensors.sharing import checks
from sim_npu.torch_backend.tensors.sharing.mirrors import Mirror, loss
from sim_npu.torch_backend.tensors.sharing.segments import File, Segment
from sim_npu.verdict.callers import caller

_MOST_HANDLES = 4096
"""Of one storage, that nobody has given back. Older ones are forgotten."""


class Shared(NamedTuple):
    """As PyTorch has it for CUDA. Clients count on these positions."""

    device: int
    handle: bytes | None
    """`None` if there are no bytes."""
    nbytes: int = 0
    offset: int = 0
    counter: bytes | None = None
    serial: int = 0
    event: bytes | None = None
    awaits_event: bool = False


class _Open(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.own: File | None = None
        self.files: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
        self.held: weakref.WeakValueDictionary[tuple[str, int, int], memory.Allocation]
        self.held = weakref.WeakValueDictionary()
        """By file, offset and device."""


def share(storage: torch.UntypedStorage) -> Shared:
    """Whoever rebuilds it follows the work that is on the current stream by now."""
    held = getattr(storage, "allocation", None) or memory.found_by_address(storage)
    format, root, index = held.format, held.buffer, storage.device.index
    if root is None:
        return Shared(index, None)
    if root.shared and not root.shared.is_owner:
        raise UnsupportedError(
            f"reduce_tensor at {caller()}: sending on a tensor that was received from another "
            "process is not modelled, and PyTorch refuses it for CUDA. Send a clone."
        )
    if isinstance(slept := root.freed_at, Slept):
        finding = ASLEEP.finding(f"reduce_tensor at {caller()} is given {slept.tensor()}")
        raise backend.device(index).sanitizer.fatal(finding)
    (stream := backend.stream(index)).synchronize()
    with stream.scheduler.lock:
        segment = (root.shared or _first_mirror(root)).segment
    with segment.notes() as notes:
        notes["serial"] = serial = notes["serial"] + 1
        notes["handles"] = [*notes["handles"][-_MOST_HANDLES:], serial]
    file = segment.file
    backend.state(_Open).held.setdefault((file.name, segment.offset, index), held)
    handle = json.dumps([file.name, file.path, segment.offset, format, held.base_format]).encode()
    return Shared(index, handle, root.nbytes, 0, file.name.encode(), serial)


def _first_mirror(root: BorrowedBuffer) -> Mirror:
    state, scheduler = backend.state(_Open), backend.stream().scheduler
    state.own = file = state.own or File.create()
    state.files[file.name] = file
    mirror, timeline = Mirror(file.add(root.nbytes), root, is_owner=True), scheduler.timeline
    with mirror.segment.notes() as notes:
        notes.update(owner=os.getpid(), place=caller(), nbytes=root.nbytes, dropped=False)
        notes.update(serial=0, handles=[], uses={})
        for use in pending(root.uses, timeline, timeline.host):
            used = use.rows or Footprint.whole(use.extent)
            mirror.note(notes, use.run, used, bool(use.wrote), scheduler)
    mirror.publish(Operand(root, WRITE))
    return mirror


def attach(*values: Any) -> torch.UntypedStorage:
    """The storage that `share` gave these for. A process that has it already gets the same."""
    shared, state = Shared(*values), backend.state(_Open)
    index = backend.checked(shared.device)
    if shared.handle is None:
        return memory.new_storage(0, index)
    try:
        name, path, offset, *formats = json.loads(shared.handle)
        format, base_format = (each if each is None else Format(each) for each in formats)
    except (TypeError, ValueError):
        problem = f"expected a handle from reduce_tensor, got {shared.handle!r:.80}"
        raise checks.HANDLE.error(f"rebuild_npu_tensor at {caller()}: {problem}") from None
    segment = _segment(name, path, offset, shared.nbytes)
    if held := state.held.get((name, offset, index)):
        storage = private.storage_at(
            held.host.data_ptr(), torch.device("npu", index), shared.nbytes
        )
        storage.allocation = held
    else:
        with backend.device(index).memory.user_pools.routed_to(None):  # It is the sender's.
            storage = memory.new_storage(shared.nbytes, index)
        held = state.held[name, offset, index] = storage.allocation
        Mirror(segment, held.buffer, is_owner=False).fetch(held.buffer)
    held.format, held.base_format, mirror = format, base_format, storage.allocation.buffer.shared
    if not mirror.is_owner and mirror.handle in (None, shared.serial):
        mirror.handle = shared.serial
    else:  # What it has keeps the memory.
        with segment.notes() as notes:
            notes["handles"] = [each for each in notes["handles"] if each != shared.serial]
    return storage


def _segment(name: str, path: str, offset: int, nbytes: int) -> Segment:
    files, call = backend.state(_Open).files, f"rebuild_npu_tensor at {caller()}"
    try:
        file = files[name] = files.get(name) or File.open(name, path)
    except OSError:
        gone = "was shared by a process that has exited, or is another user's or another host's"
    else:
        with (segment := Segment(file, offset, nbytes)).notes() as notes:
            gone = loss(segment, notes)
    if gone:
        finding = checks.DANGLING.finding(f"{call} is given the handle of a tensor that {gone}")
        raise backend.first().sanitizer.fatal(finding)
    if nbytes != notes["nbytes"]:
        raise checks.HANDLE.error(f"{call}: expected {notes['nbytes']} bytes, got {nbytes!r}")
    return segment


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    """How `multiprocessing` pickles any storage."""
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)
    return attach, tuple(share(storage))
