"""Several devices in one process, HCCL's refusals, and runs under `torchrun`."""

import json
import os
import subprocess
import sys

import pytest

import sim_npu as npu
from tests.helpers import refused
from tests.torch_backend.distributed import ranks

torch = pytest.importorskip("torch")
dist = torch.distributed


@pytest.fixture
def three(device):
    yield npu.torch_backend.install(devices=3)
    npu.torch_backend.install(devices=1)


def test_each_device_has_its_own_memory_streams_and_generator(three):
    torch.manual_seed(0)
    with torch.npu.device(2):
        x = torch.ones(1024, requires_grad=True).to("npu")
        drawn = torch.rand(2, device="npu").tolist()
    assert x.device == (2 * x).device == torch.ops.npu.npu_swiglu(x).device == torch.device("npu:2")
    assert torch.npu.memory_allocated(2) > 4096 > torch.npu.memory_allocated(1) == 0
    assert torch.npu.current_stream(2) != torch.npu.current_stream()
    assert torch.npu.Stream("npu:1").device.index == 1 and torch.npu.current_device() == 0
    assert torch.rand(2, device="npu:0").tolist() == drawn != torch.rand(2, device="npu:2").tolist()
    assert ((x + 1).to("npu:1") * 2).sum().item() == 4096
    with pytest.raises(RuntimeError, match=r"two devices, npu:[02] and npu:[02]"):
        x + x.npu(0)
    with refused("INVALID_DEVICEID", "runtime", match=r"npu:3: there are 3 devices.*--devices"):
        torch.npu.set_device(3)


@pytest.mark.parametrize(
    ("listed", "count"), [("0,2", 2), ("1,0", 0), ("0,0", 0), ("", 0), ("0, 1", 1), ("1,7,2", 1)]
)
def test_visible_devices(three, monkeypatch, listed, count):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    assert torch.npu.device_count() == count


def test_refusals():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.ones(4, 2, device="npu")
    for rule, call in {
        "device": lambda: dist.all_reduce(x.cpu()),
        "contiguous": lambda: dist.all_reduce(x.T),
        "dtype": lambda: dist.all_reduce(x.cpu().double().npu()),
        "reduce-op": lambda: dist.all_reduce(x.int(), dist.ReduceOp.BAND),
        "size": lambda: dist.all_gather_into_tensor(x, x[:1]),
        "splits": lambda: dist.all_to_all_single(x, x.clone(), [4], [3]),
        "source": lambda: dist.recv(x),
        "nz-offset": lambda: dist.broadcast(torch.ops.npu.npu_format_cast(x, 29)[1:], 0),
    }.items():
        with refused("INVALID_PARAM", "runtime", f"hccl.{rule}"):
            call()
    dist.all_gather([out := torch.empty_like(x)], x)
    dist.destroy_process_group()
    assert torch.equal(out, x)


SCRIPT = """
import os, sys, torch, torch_npu, torch.distributed as dist
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
os.write(1, f"pid {os.getpid()}".encode() + os.linesep.encode())
if "kill" in sys.argv and dist.get_rank() == 1:
    os.kill(os.getpid(), 9)
dist.all_reduce(x := torch.ones(1, device="npu"))
os.write(1, f"sum {x.item()}".encode() + os.linesep.encode())  # Ranks share the file.
"""


def torchrun(folder, flags, *options, arguments=()):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "sim_npu", "exec", *flags, "-m", "torch.distributed.run"]
    command += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        *options,
        "script.py",
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | ranks.LOCAL, **pipes)


def test_two_hosts_and_a_trace_with_a_track_for_each_rank(tmp_path):
    both = "--nnodes=2", f"--master-port={ranks.free_port()}"
    flags = ["--devices=2", "--trace=run.json"]
    first = torchrun(tmp_path, flags, *both, "--node-rank=0", "--nproc-per-node=2")
    second = torchrun(tmp_path, [], *both, "--node-rank=1")
    output = first.communicate(timeout=200)[0] + second.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode, output.count("sum 3.0")) == (0, 0, 3), output
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    tracks = sorted(names[each["pid"]] for each in events if each["name"] == "all_reduce")
    assert len(tracks) == 2 and "rank 0" in tracks[0] and "rank 1" in tracks[1]


def test_killing_a_rank_leaves_no_process(tmp_path):
    options = "--nproc-per-node=2", f"--master-port={ranks.free_port()}"
    run = torchrun(tmp_path, ["--devices=2"], *options, arguments=["kill"])
    lines = run.communicate(timeout=200)[0].splitlines()
    pids = [int(line.split()[1]) for line in lines if line.startswith("pid ")]
    assert run.returncode and pids, lines
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
