"""Tensors that go to an unrelated process as handles, in an ordinary pickle."""

import contextlib
import os
import pickle
import stat
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.torch_backend.tensors import memory, poison
from sim_npu.torch_backend.tensors.addresses import AddressSpace
from sim_npu.torch_backend.tensors.sharing.segments import BLOCK
from tests.torch_backend.distributed import ranks

torch = pytest.importorskip("torch")
linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")

PEER = """
import pickle, sys, torch, sim_npu
device = sim_npu.torch_backend.install(sim_npu.Device(sanitize="strict"), devices=2)
import torch_npu
from tests.torch_backend.distributed.test_sharing import is_poison, rebuilt, reduced
while sys.stdin.buffer.peek():
    code, values = pickle.load(sys.stdin.buffer)
    globals().update(values, result=None)
    del values
    try:
        exec(code)
    except Exception as error:
        result = error.with_traceback(None)
    sys.stdout.buffer.write(pickle.dumps(result))
    sys.stdout.flush()
"""


def reduced(tensor):
    return torch.multiprocessing.reductions.reduce_tensor(tensor)[1]


def rebuilt(args, device=0):
    from torch_npu.multiprocessing.reductions import rebuild_npu_tensor

    return rebuild_npu_tensor(*args[:6], device, *args[7:])


def is_poison(tensor):
    tensor.cpu()
    mask = poison.of(memory.alias(tensor))
    return np.broadcast_to(False if mask is None else mask.numpy(), tensor.shape)


class Peer:
    """Runs code in another interpreter, and gives what that calls `result`."""

    def __init__(self):
        env, pipe = os.environ | {"PYTHONPATH": str(ranks.ROOT)}, subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, "-c", PEER], stdin=pipe, stdout=pipe, env=env
        )

    def __call__(self, code, **values):
        self.process.stdin.write(pickle.dumps((code, values)))
        self.process.stdin.flush()
        if isinstance(result := pickle.load(self.process.stdout), Exception):
            raise result
        return result

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="module")
def peers():
    started = Peer(), Peer()
    yield started
    for each in started:
        each.kill()


@pytest.fixture
def peer(peers):
    yield peers[0]
    peers[0]("x = y = None; torch.npu.synchronize()")


def raises(rule, text):
    return pytest.raises(npu.SanitizerError, match=rf"(?s)(?=.*{rule}).*{text}")


def test_a_view_arrives_on_the_device_that_the_receiver_names(peer):
    whole = torch.arange(24.0).view(4, 6).npu()
    args = reduced(view := whole[1:, ::2].t())
    assert len(args) == 15 and args[6] == 0 and hash(args) == hash(pickle.loads(pickle.dumps(args)))
    code = "x = rebuilt(args, 1); result = x.device.index, x.stride(), x.tolist()"
    assert peer(code, args=args) == (1, view.stride(), view.tolist())


def test_writes_are_seen_both_ways_by_the_same_addresses_views_and_graphs(peer):
    x = torch.zeros(8, device="npu")
    tail, address, graph = x[4:], x.data_ptr(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = x.add_(1) * 2
    peer("x = rebuilt(args); x[6:] = 5; torch.npu.synchronize()", args=reduced(x))
    graph.replay()
    assert doubled.tolist() == [2] * 6 + [12] * 2
    assert x.data_ptr() == address and tail.tolist() == [1, 1, 6, 6]
    assert peer("result = x.tolist()") == [1] * 6 + [6] * 2


def test_a_handle_serves_many_times_and_several_receivers(peer, peers):
    args = reduced(x := torch.zeros(2, device="npu"))
    for each in (*peers, *peers):
        each("rebuilt(args).add_(1)", args=args)
    assert x.tolist() == [4, 4]
    assert peer("x, y = rebuilt(args), rebuilt(args); result = x.data_ptr() == y.data_ptr()")
    assert rebuilt(args).data_ptr() == x.data_ptr()


def test_multiprocessing_sends_parameters_storages_and_empty_tensors(peer):
    weight, host = torch.nn.Parameter(torch.ones(2, device="npu")), torch.ones(1)
    sent = ForkingPickler.dumps([weight, weight.untyped_storage(), torch.empty(0, 3).npu()])
    code = """x = pickle.loads(sent)
result = type(x[0]), x[0].requires_grad, x[0].data_ptr() == x[1].data_ptr(), x[2].shape"""
    assert peer(code, sent=bytes(sent)) == (torch.nn.Parameter, True, True, (0, 3))
    assert len(reduced(host)) == 3
    with pytest.raises(RuntimeError, match="non-leaf"):
        reduced(weight * 2)


def test_the_nz_tag_arrives(peer):
    import torch_npu

    x = torch_npu.npu_format_cast(torch.ones(32, 32).half().npu(), 29)
    assert peer("result = int(torch_npu.get_npu_format(rebuilt(args)))", args=reduced(x)) == 29


@pytest.mark.parametrize("written", [3, 4])
def test_poison_arrives_with_its_origin(peer, written):
    args = reduced(index := torch.empty(4, dtype=torch.int64, device="npu"))
    peer("x = rebuilt(args)", args=args)
    index[:written] = 0
    torch.npu.synchronize()
    expected = raises("memory.poisoned-index", r"allocated at \S*test_sharing.py")
    with expected if written < 4 else contextlib.nullcontext():
        peer("torch.ones(2, device='npu').index_select(0, x)")


@pytest.mark.parametrize("size", [BLOCK // 2 + 7, 9 << 20])
def test_random_writes_of_both_agree_with_numpy(peer, size):
    random, x = np.random.default_rng(size), torch.empty(size, dtype=torch.int32, device="npu")
    values, fresh, reach = np.full(size, -1), np.ones(size, bool), BLOCK // 2 + 7
    peer("x = rebuilt(args)", args=reduced(x))
    for _ in range(40):
        at = slice(*sorted(random.integers(reach, size=2).tolist()), int(random.choice([1, 1, 3])))
        value = int(random.integers(-1, 3))
        code = "x[at] = torch.empty_like(x[at]) if value < 0 else value; torch.npu.synchronize()"
        if random.integers(2):
            peer(code, at=at, value=value)
        else:
            exec(code, {"x": x, "at": at, "value": value, "torch": torch})
        values[at], fresh[at] = value, value < 0
    theirs = peer("result = x[:n].cpu().numpy(), is_poison(x[:n])", n=reach + 9)
    for got, marks in (theirs, (x[: reach + 9].cpu().numpy(), is_poison(x[: reach + 9]))):
        np.testing.assert_array_equal(got, values[: reach + 9])
        np.testing.assert_array_equal(marks, fresh[: reach + 9])


def test_a_write_keeps_what_another_process_put_beside_it_meanwhile(peer):
    peer("x = rebuilt(args)", args=reduced(x := torch.zeros(4, device="npu")))

    def work():
        peer("x[2:] = 7; torch.npu.synchronize()")
        memory.alias(x)[:2] = 3

    from sim_npu.device.tasks.task import Work

    torch.npu.current_stream().inner.submit(Work("slow", work, writes=[memory.buffer(x[:2])]))
    assert x.tolist() == peer("result = x.tolist()") == [3, 3, 7, 7]


# Mistakes, each with its fix.


@pytest.mark.parametrize("fixed", [False, True])
def test_a_refill_that_is_not_waited_for(peer, fixed):
    peer("x = rebuilt(args)", args=reduced(x := torch.zeros(4, device="npu")))
    x[:2].fill_(1)
    assert peer("result = x[2:].tolist()") == [0, 0]
    if fixed:
        torch.npu.current_stream().synchronize()
        assert peer("result = x.tolist()") == [1, 1, 0, 0]
    else:
        with raises("ipc.race", r"reads .* another process writes in .*fill.*test_sharing.py"):
            peer("x.clone()")


@pytest.mark.parametrize("fixed", [False, True])
def test_a_refill_while_the_receiver_still_reads(peer, fixed):
    x = torch.zeros(4, device="npu")
    peer("x = rebuilt(args); y = x + 1" + "; torch.npu.synchronize()" * fixed, args=reduced(x))
    x.sum()
    with contextlib.nullcontext() if fixed else raises("ipc.race", "another process reads in"):
        x.fill_(1)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_handle_follows_only_the_current_stream(peer, fixed):
    with torch.npu.stream(side := torch.npu.Stream()):
        x = torch.ones(4, device="npu")
    if fixed:
        torch.npu.current_stream().wait_stream(side)
    with contextlib.nullcontext() if fixed else raises("ipc.race", "another process writes in"):
        assert peer("result = rebuilt(args).tolist()", args=reduced(x)) == [1] * 4


@pytest.mark.parametrize("fixed", [False, True])
def test_a_dropped_tensor_lasts_until_its_handle_is_given_back(peer, fixed):
    args = reduced(x := torch.ones(2, device="npu"))
    x = x if fixed else None
    assert peer("result = rebuilt(args).tolist()", args=args) == [1, 1]
    with contextlib.nullcontext() if fixed else raises("ipc.dangling", "has been dropped"):
        assert peer("result = rebuilt(args).tolist()") == [1, 1]


@pytest.mark.parametrize("fixed", [False, True])
def test_two_receivers_of_a_dropped_tensor_need_a_handle_each(peer, peers, fixed):
    args = reduced(x := torch.ones(2, device="npu"))
    peer("x = rebuilt(args)", args=args)
    peers[1]("rebuilt(args)", args=reduced(x) if fixed else args)
    del x
    with contextlib.nullcontext() if fixed else raises("ipc.dangling", "reads .* been dropped"):
        assert peer("result = (x + 1).tolist()") == [2, 2]


@pytest.mark.parametrize(
    ("at", "value", "text"),
    [(7, b"other", "a handle from"), (1, (9,), "within 8 bytes"), (8, 16, "8 bytes, got 16")],
)
def test_changed_arguments_are_refused(at, value, text):
    args = list(reduced(x := torch.ones(2, device="npu")))
    args[at] = value
    with pytest.raises(npu.LaunchError, match=f"{text}.*ipc.handle"):
        rebuilt(args)
    del x


def test_a_received_tensor_is_sent_on_only_as_a_clone(peer):
    x = rebuilt(peer("x = torch.ones(2, device='npu'); result = reduced(x)"))
    with pytest.raises(npu.UnsupportedError, match="Send a clone"):
        reduced(x)
    assert rebuilt(reduced(x.clone())).tolist() == [1, 1]


# In a pool that sleeps.


@pytest.mark.parametrize("fixed", [False, True])
def test_weights_that_were_discarded_are_sent(peer, sleeper, fixed):
    x = sleeper.own(torch.ones(2))
    sleeper.sleep(keep=fixed)
    sleeper.wake()
    expected = raises("memory.discarded", "put to sleep at")
    with contextlib.nullcontext() if fixed else expected:
        assert peer("result = (rebuilt(args) + 1).tolist()", args=reduced(x)) == [2, 2]


@pytest.mark.parametrize("fixed", [False, True])
def test_sleep_ends_the_sharing_and_a_backup_has_the_receivers_writes(peer, sleeper, fixed):
    x = sleeper.own(torch.zeros(2))
    peer("x = rebuilt(args).add_(3); torch.npu.synchronize()", args=(args := reduced(x)))
    sleeper.sleep(keep=True)
    with raises("ipc.dangling", "reads .* put to sleep"):
        peer("x + 1")
    with raises("memory.asleep", "reduce_tensor at .* put to sleep at"):
        reduced(x)
    sleeper.wake()
    with contextlib.nullcontext() if fixed else raises("ipc.dangling", "put to sleep"):
        code = "result = rebuilt(args).add_(1).tolist()"
        assert peer(code, args=reduced(x) if fixed else args) == x.tolist() == [4, 4]


def test_what_a_receiver_wrote_is_discarded_too(peer, sleeper):
    x = sleeper.own(torch.zeros(2))
    peer("x = rebuilt(args).add_(3); torch.npu.synchronize()", args=reduced(x))
    sleeper.discard()
    with raises("memory.discarded", "put to sleep at"):
        x + 1


@pytest.mark.parametrize("fixed", [False, True])
def test_sleep_while_a_receiver_still_reads(peer, sleeper, fixed):
    x = sleeper.own(torch.zeros(2))
    peer("x = rebuilt(args); y = x + 1" + "; torch.npu.synchronize()" * fixed, args=reduced(x))
    expected = raises("memory.released-in-use", "another process reads in")
    with contextlib.nullcontext() if fixed else expected:
        sleeper.sleep()


def test_a_received_tensor_joins_no_pool(peer, sleeper):
    args = peer("x = torch.ones(2, device='npu'); result = reduced(x)")
    with torch.npu.use_mem_pool(sleeper.pool):
        copy = (x := rebuilt(args)).clone()
    assert [*sleeper.handles] == [copy.data_ptr()]
    sleeper.sleep()
    assert x.tolist() == [1, 1]


def test_a_bare_address_in_a_pool_leads_to_what_a_receiver_wrote(peer, sleeper):
    x = sleeper.own(torch.zeros(2, dtype=torch.uint8))
    peer("rebuilt(args).add_(3); torch.npu.synchronize()", args=reduced(x))
    assert AddressSpace().find(x.data_ptr()).owner.memory.tolist() == [3, 3]


@pytest.mark.parametrize("fixed", [False, True])
def test_copies_by_address_reach_the_other_process(peer, fixed):
    import acl

    x, host = torch.zeros(4, device="npu"), torch.ones(1).pin_memory()
    peer("x = rebuilt(args); x[3] = 7; torch.npu.synchronize()", args=reduced(x))
    assert acl.rt.memcpy(x.data_ptr(), 4, host.data_ptr(), 4, 1) == 0
    lists = ([x[3].data_ptr()], [x[1].data_ptr()], [4])
    torch.ops._C_ascend.swap_blocks_batch(*map(torch.tensor, lists), 2)
    if fixed:
        torch.npu.synchronize()
    with contextlib.nullcontext() if fixed else raises("ipc.race", "another process writes in"):
        assert peer("result = x.tolist()") == [1, 7, 0, 7]


def files(pid):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [each.stat() for each in links if "sim-npu-ipc" in os.path.realpath(each)]


@linux
def test_one_private_file_holds_only_what_is_written_and_alive(peer):
    peer("y = reduced(torch.ones(1, device='npu'))")
    (before,) = files(peer.process.pid)
    peer("x = [torch.ones(3).npu().cumsum(0) for _ in range(50)]")
    peer("x += [torch.empty(64 << 20, dtype=torch.uint8, device='npu')]")
    received = [*map(rebuilt, peer("result = [*map(reduced, x)]"))]
    (during,) = files(peer.process.pid)
    del received
    peer("x = None")
    (after,) = files(peer.process.pid)
    assert stat.S_IMODE(during.st_mode) == 0o600 and during.st_nlink == 0
    assert after.st_blocks == before.st_blocks < during.st_blocks < before.st_blocks + 4096


def test_a_sender_must_outlive_its_receivers(peers):
    """It is last, since it ends a peer."""
    code = "x = torch.ones(2, device='npu'); result = reduced(x)"
    x = rebuilt(args := peers[1](code))
    assert x.tolist() == [1, 1]
    peers[1].process.kill()
    peers[1].process.wait()
    with raises("ipc.dangling", "by a process that has exited"):
        x + 1
    for rebuild in (lambda: rebuilt(args), lambda: peers[0]("rebuilt(args)", args=args)):
        with raises("ipc.dangling", "rebuild_npu_tensor .* has exited"):
            rebuild()
