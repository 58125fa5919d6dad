"""`libhccl.so`, as clients bind it with `ctypes`: collectives on bare addresses and given streams.

Its ranks meet on loopback, in a store that the maker of the root info serves. A failure is raised
and not returned, so that its message is kept.
"""

import contextlib
import ctypes
import datetime
import itertools
import secrets
import socket
import struct
from collections.abc import Iterator
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
import torch.distributed as dist

from sim_npu._config import hccl_buffer_bytes
from sim_npu.device.tasks.ordering import moments
from sim_npu.errors import Check, LaunchError, SanitizerError
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed import checks, collective, foreign, operands
from sim_npu.torch_backend.distributed.communicator import Communicator
from sim_npu.torch_backend.distributed.link import Link, time_limit
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.tensors.addresses import AddressSpace
from sim_npu.verdict.callers import caller

_CANN_VERSION = "9.2.1"
_HOST, _MAGIC = "127.0.0.1", b"sim-npu"
_ROOT_INFO = struct.Struct(f"{len(_MAGIC)}s H 32s 4066x")
"""A port, and the name of the group. It has 4108 bytes, as HCCL's does."""
_DTYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.float16, torch.float32, torch.int64),
    *(torch.uint64, torch.uint8, torch.uint16, torch.uint32, torch.float64, torch.bfloat16),
)
_OPS = dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN


class _Comm(Communicator):
    has_streams = False
    device: int
    server: Any
    """The store, if this rank serves it."""


class _Handles(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.servers: dict[bytes, Any] = {}
        """Of the root infos that this process has made, and not yet used."""
        self.comms: dict[int | None, _Comm] = {}
        self.numbers = itertools.count(1)


def _refusal(call: str, wanted: str, got: object) -> LaunchError:
    return checks.ARGUMENT.error(f"{call} at {caller()}: expected {wanted}, got {got}")


def _fatal(check: Check, call: str, problem: str) -> SanitizerError:
    return backend.first().sanitizer.fatal(check.finding(f"{call} at {caller()} {problem}"))


# Communicators.


def _get_root_info(info: int | None) -> None:
    if not info:
        raise _refusal("HcclGetRootInfo", "room for the root info", "a null pointer")
    listener, name = socket.create_server((_HOST, 0)), secrets.token_hex(16).encode()
    port = listener.getsockname()[1]
    backend.state(_Handles).servers[name] = dist.TCPStore(
        _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    ctypes.memmove(info, _ROOT_INFO.pack(_MAGIC, port, name), _ROOT_INFO.size)


def _init_root_info(size: int, info: int | None, rank: int, result: int | None) -> None:
    call, handles = "HcclCommInitRootInfo", backend.state(_Handles)
    if not (info and result):
        raise _refusal(call, "a root info and room for the communicator", "a null pointer")
    magic, port, name = _ROOT_INFO.unpack(ctypes.string_at(info, _ROOT_INFO.size))
    if magic != _MAGIC:
        raise _refusal(call, "the root info of one rank's HcclGetRootInfo", "other bytes")
    if rank >= size:
        raise _refusal(call, f"a rank below {size}", rank)
    device, server = backend.checked(None), handles.servers.pop(name, None)
    try:
        link = _connect(call, port, name.decode(), rank, size) if size > 1 else None
    except (OSError, dist.DistError) as error:
        problem = "cannot reach the rank that made the root info, which has exited or given up"
        raise _fatal(checks.ABSENT, call, problem) from error
    comm = handles.comms[number := next(handles.numbers)] = _Comm(
        rank, size, link, hccl_buffer_bytes()
    )
    comm.device, comm.server = device, server
    comm.prepare()
    c_void_p.from_address(result).value = number


def _connect(call: str, port: int, name: str, rank: int, size: int) -> Link:
    limit = time_limit(None)
    socket.create_connection((_HOST, port), limit).close()  # The store would try until the limit.
    store = dist.PrefixStore(name, dist.TCPStore(_HOST, port, timeout=datetime.timedelta(0, limit)))
    if (theirs := int(store.compare_set("size", "", f"{size}"))) != size:
        raise _fatal(
            checks.MISMATCH, call, f"is told of {size} ranks, and another rank of {theirs}"
        )
    if store.add(f"rank/{rank}", 1) > 1:
        raise _fatal(checks.MISMATCH, call, f"is given rank {rank}, which has been taken already")
    return Link(store, rank, list(range(size)), name, limit, _HOST)


def _comm(call: str, handle: int | None) -> _Comm:
    if (comm := backend.state(_Handles).comms.get(handle)) is None:
        raise _refusal(call, "a communicator that has not been destroyed", handle)
    return comm


def _destroy(handle: int | None) -> None:
    comm = _comm("HcclCommDestroy", handle)
    del backend.state(_Handles).comms[handle]
    comm.release()
    if comm.link:
        collective.close(comm.link)


# Collectives. One of no elements does nothing.


@contextlib.contextmanager
def _on_stream(call: str, handle: int | None, stream: int | None) -> Iterator[_Comm]:
    with backend.using((comm := _comm(call, handle)).device):
        streams = backend.device().default_stream.current
        if (found := streams.by_id.get(stream) if stream else streams.default) is None:
            raise _refusal(call, f"a stream of npu:{comm.device}", stream)
        with found:
            yield comm


def _tensor(call: str, address: int | None, count: int, code: int) -> torch.Tensor:
    """That memory, with no claim on it."""
    if not 0 <= code < len(_DTYPES):
        raise checks.DTYPE.error(f"{call} at {caller()}: Unsupported data type {code}")
    dtype, device = _DTYPES[code], torch.device("npu", backend.current())
    place = AddressSpace(next(moments), pinned=False).find(address := address or 0)
    given = f"is given {count} elements of {dtype} at {address:#x}"
    if place is None or not isinstance(root := place.owner, BorrowedBuffer):
        raise _fatal(checks.ADDRESS, call, f"{given}, where no tensor of {device} lies")
    offset = address - place.start
    if offset % dtype.itemsize or offset + count * dtype.itemsize > place.nbytes:
        where = f"which is byte {offset} of an allocation of {place.nbytes}"
        raise _fatal(checks.ADDRESS, call, f"{given}, {where}")
    storage = private.storage_at(place.start, device, place.nbytes)
    storage.allocation = memory.Allocation(torch.from_numpy(root.memory).untyped_storage(), root)
    if isinstance(held := root.holder and root.holder(), memory.Allocation):
        storage.allocation.format = held.format
    empty = private.empty_tensor(dtype, device)
    return memory.point(empty, storage, offset // dtype.itemsize, (count,), (1,))


def _all_reduce(
    source: int | None, output: int | None, count: int, dtype: int, op: int, *where: int | None
) -> None:
    with _on_stream(call := "HcclAllReduce", *where) as comm:
        if not 0 <= op < len(_OPS):
            raise checks.REDUCTION.error(f"{call} at {caller()}: HCCL has no reduction {op}")
        if count:
            x, y = (_tensor(call, each, count, dtype) for each in (source, output))
            operands.check(call, [x, y])
            how, format = operands.reduction(call, _OPS[op], x), memory.allocation(x).format.name
            comm.reduce(call, how, comm.to_all(x), y, count=count, format=format).wait()


def _broadcast(address: int | None, count: int, dtype: int, root: int, *where: int | None) -> None:
    with _on_stream(call := "HcclBroadcast", *where) as comm:
        if root >= comm.size:
            problem = f"expected a root below {comm.size}, got {root}"
            raise checks.ROOT.error(f"{call} at {caller()}: {problem}")
        if count:
            comm.broadcast(call, _tensor(call, address, count, dtype), root).wait()


_WHERE = c_void_p, c_void_p
"""A communicator and a stream."""
_FUNCTIONS: dict[str, foreign.Prototype] = {
    "HcclGetErrorString": (lambda code: b"error %d" % code if code else b"no error", [c_int]),
    "HcclGetRootInfo": (_get_root_info, [c_void_p]),
    "HcclCommInitRootInfo": (_init_root_info, [c_uint32, c_void_p, c_uint32, c_void_p]),
    "HcclCommDestroy": (_destroy, [c_void_p]),
    "HcclAllReduce": (_all_reduce, [c_void_p, c_void_p, c_uint64, c_int, c_int, *_WHERE]),
    "HcclBroadcast": (_broadcast, [c_void_p, c_uint64, c_int, c_uint32, *_WHERE]),
}


def register() -> None:
    """Clients look for the library only if PyTorch names a version of CANN."""
    vars(torch.version)["cann"] = _CANN_VERSION
    foreign.stand_in("libhccl.so", _FUNCTIONS)
