"""`libhccl.so` through `ctypes`. A mistake's docstring is what a rank must be told."""

import contextlib
import ctypes
import os
import re
import socket
import sys
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from pathlib import Path
from unittest import mock

import pytest

import sim_npu as npu
from tests.torch_backend.distributed import ranks
from tests.torch_backend.distributed.test_sharing import is_poison, rebuilt, reduced

torch = pytest.importorskip("torch")
dist = torch.distributed
RootInfo = ctypes.c_byte * 4108
CODES = {torch.int32: 2, torch.half: 3, torch.float32: 4, torch.uint8: 7, torch.bfloat16: 11}
SUM, MAX = 0, 2
WORKS, MISTAKES = [], {}


class Comm:
    """A client's binding. Without a process group it has one rank."""

    def __init__(self, rank=0, size=1, info=None):
        self.lib = lib = ctypes.CDLL("libhccl.so")
        where = [c_int, c_int, c_void_p, c_void_p]
        lib.HcclCommInitRootInfo.argtypes = [c_int, POINTER(RootInfo), c_int, POINTER(c_void_p)]
        lib.HcclAllReduce.argtypes = [c_void_p, c_void_p, c_size_t, *where]
        lib.HcclBroadcast.argtypes = [c_void_p, c_size_t, *where]
        self.handle, info = c_void_p(), info or root_info()
        assert lib.HcclCommInitRootInfo(size, info, rank, byref(self.handle)) == 0

    def _call(self, function, tensors, last, **changes):
        x, stream = tensors[0], torch.npu.current_stream().npu_stream
        given = {"count": x.numel(), "dtype": CODES[x.dtype], "last": last, "comm": self.handle}
        given |= {"stream": stream} | changes
        assert function(*(each.data_ptr() for each in tensors), *given.values()) == 0
        return tensors[-1]

    def broadcast(self, x, root=0, **changes):
        return self._call(self.lib.HcclBroadcast, [x], root, **changes)

    def all_reduce(self, x, op=SUM, out=None):
        out = torch.empty_like(x) if out is None else out
        return self._call(self.lib.HcclAllReduce, [x, out], op)

    def close(self):
        assert self.lib.HcclCommDestroy(self.handle) == 0


def root_info():
    info = RootInfo()
    if not dist.is_initialized() or not dist.get_rank():
        ctypes.cdll.LoadLibrary("/opt/cann/libhccl.so").HcclGetRootInfo(byref(info))
    if dist.is_initialized():
        dist.broadcast_object_list(sent := [bytes(info)], 0)
        info = RootInfo.from_buffer_copy(sent[0])
    return info


def ones(count=4, **options):
    return torch.ones(count, device="npu", **options)


def case(function):
    def run(rank, size):
        with contextlib.closing(Comm(rank, size)) as comm:
            return function(comm, rank)

    if function.__doc__:
        MISTAKES[function.__name__] = function.__doc__
    else:
        WORKS.append(function.__name__)
    return run


@case
def values(comm, rank):
    x = torch.arange(6.0).npu() * (rank + 1)
    assert comm.all_reduce(x[2:]).tolist() == [6, 9, 12, 15] and x[5] == 5 * (rank + 1)
    assert comm.all_reduce(y := x.int(), MAX, out=y).tolist() == [0, 2, 4, 6, 8, 10]
    comm.broadcast(x[1:3], 1)
    assert x[:4].tolist() == [0, 2, 4, 3 * (rank + 1)]
    comm.broadcast(ones(0))


@case
def poison(comm, rank):
    x = ones() if rank else torch.empty(4, device="npu")
    x[:3] = 1
    for result in (comm.all_reduce(x), comm.broadcast(x)):
        assert is_poison(result).tolist() == [False, False, False, True]


@case
def captured(comm, rank):
    x, graph = ones(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        total = comm.all_reduce(x * 2)
    for value in (1, 5):
        x.fill_(value + rank)
        graph.replay()
        assert total.tolist() == [4 * value + 2] * 4


@case
def into_shared_memory(comm, rank):
    dist.broadcast_object_list(sent := [reduced(x := ones() * rank)], 0)
    theirs = rebuilt(sent[0], rank)
    dist.barrier()
    comm.broadcast(x, 1)
    dist.barrier()
    assert theirs.tolist() == [1] * 4
    dist.barrier()


def on_another_stream(comm, waits):
    x, side = ones(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    comm.broadcast(x, 1, stream=side.npu_stream)
    if waits:
        side.synchronize()
    try:
        x.add_(1)
    finally:
        side.synchronize()


@case
def stream_waited_for(comm, rank):
    on_another_stream(comm, True)


@case
def stream_not_waited_for(comm, rank):
    r"HcclBroadcast at \S*test_library.py.*stream.race"
    on_another_stream(comm, False)


@case
def other_count(comm, rank):
    "in count.*count=4.*count=5.*hccl.mismatch"
    comm.broadcast(ones(4 + rank))


@case
def other_dtype(comm, rank):
    "in dtype.*=float16.*=bfloat16"
    comm.all_reduce(ones(dtype=(torch.half, torch.bfloat16)[rank]))


@case
def other_root(comm, rank):
    "in root"
    comm.broadcast(ones(), rank)


@case
def other_format(comm, rank):
    "in format"
    import torch_npu

    torch.npu.config.allow_internal_format = True
    comm.broadcast(torch_npu.npu_format_cast(ones(256).half().view(16, 16), (29, 2)[rank]))


def listening():
    for path in filter(Path.is_socket, Path("/proc/self/fd").glob("*")):
        with socket.socket(fileno=os.dup(int(path.name))) as each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield each.getsockname()[:2]


def only_on_loopback(rank, size):
    """Gloo's own setting is not asked, or this one would fail."""
    dist.barrier()
    before = {*listening()}
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="none"):
        comm = Comm(rank, size)
    hosts = [host for host, _ in {*listening()} - before]
    comm.close()
    assert hosts == ["127.0.0.1"] * (2 - rank) or sys.platform != "linux", hosts


def disagreeing(rank, size, info):
    with mock.patch.dict(os.environ, HCCL_EXEC_TIMEOUT="1"):
        Comm(rank, size, info)


def other_size(rank, size):
    disagreeing(rank, size + rank, root_info())


def same_rank(rank, size):
    disagreeing(0, size, root_info())


@case
def dead_peer(comm, rank):
    "HcclBroadcast.*rank 1 has exited.*hccl.absent-rank"
    os._exit(0) if rank else comm.broadcast(ones(), 1)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    names = [*WORKS, "only_on_loopback", "other_size", "same_rank", *MISTAKES]
    module = "tests.torch_backend.distributed.test_library"
    return ranks.run(module, names, 2, tmp_path_factory.mktemp("library"))


@pytest.mark.parametrize("name", [*WORKS, "only_on_loopback"])
def test_it_works(outcomes, name):
    assert outcomes[name] == [None, None]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported(outcomes, name):
    assert re.search(MISTAKES[name], outcomes[name][0], re.DOTALL), outcomes[name]


@pytest.mark.parametrize(("name", "text"), [("other_size", "is told of"), ("same_rank", "taken")])
def test_ranks_that_cannot_make_a_group_both_fail(outcomes, name, text):
    found = sorted(outcomes[name], key=lambda each: text in each)
    assert "hccl.absent-rank" in found[0] and re.search(f"{text}.*hccl.mismatch", found[1]), found


class Bare:
    dtype = torch.float32

    def __init__(self, address):
        self.data_ptr, self.numel = lambda: address, lambda: 4


def test_a_range_must_lie_in_a_live_tensor_of_the_device():
    comm, x, host = Comm(), ones(), torch.ones(4).pin_memory()
    assert comm.all_reduce(x[1:]).tolist() == [1] * 3
    with pytest.raises(npu.SanitizerError, match=r"4 elements.*byte 4 of .* of 16.*hccl.address"):
        comm.broadcast(x[1:], count=4)
    for each in (Bare(ones().data_ptr()), Bare(0), host):
        with pytest.raises(npu.SanitizerError, match=r"no tensor of npu:0 lies.*hccl.address"):
            comm.broadcast(each)


REFUSED = {
    "hccl.root": lambda comm: comm.broadcast(ones(), 1),
    "type 99.*hccl.dtype": lambda comm: comm.broadcast(ones(), dtype=99),
    "uint8.*hccl.dtype": lambda comm: comm.all_reduce(ones(dtype=torch.uint8)),
    "hccl.reduce-op": lambda comm: comm.all_reduce(ones(), 4),
    "a stream of npu:0": lambda comm: comm.broadcast(ones(), stream=12345),
    "not been destroyed": lambda comm: (comm.close(), comm.broadcast(ones())),
    "a rank below 1": lambda comm: Comm(1, 1),
    "other bytes": lambda comm: Comm(info=RootInfo()),
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_bad_argument_is_refused(text):
    with pytest.raises(npu.LaunchError, match=text):
        REFUSED[text](Comm())


def test_only_that_library_and_its_known_calls_are_answered():
    assert torch.version.cann and ctypes.CDLL(None).abs(-3) == 3
    with pytest.raises(OSError, match="libhccl_other"):
        ctypes.CDLL("libhccl_other.so")
    with pytest.raises(npu.UnsupportedError, match="HcclAllGather is not modelled"):
        ctypes.CDLL("libhccl.so").HcclAllGather()


def test_a_stream_can_be_named_by_its_ids():
    side = torch.npu.Stream()
    ids = {name: getattr(side, name) for name in ("stream_id", "device_index", "device_type")}
    assert torch.npu.Stream(**ids).npu_stream == side.npu_stream
