"""Kernels as stream tasks, what they may touch, and how Triton comes to be extended."""

import inspect
import json
import os
import subprocess
import sys

import pytest

import sim_npu as npu
from sim_npu.tensor.shadow import Mark

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def copy(source, target, loaded, stored, step=1, N: tl.constexpr = 8):
    lanes = tl.arange(0, N)
    values = tl.load(source + lanes, mask=lanes < loaded, other=0)
    tl.store(target + lanes * step, values, mask=lanes < stored)


@triton.jit
def gather(table, out, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, tl.load(tl.load(table + lanes).to(tl.pointer_type(tl.float32))))


def line_of(text):
    lines, first = inspect.getsourcelines(copy.fn)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def ramp(size=8):
    return torch.arange(size, dtype=torch.float32).npu()


def zeros(size=8):
    return torch.zeros(size, device="npu")


@pytest.mark.parametrize("step", [2, -1, 1 << 40])
def test_a_stray_store_names_the_kernel_and_line_and_is_left_out(step):
    target = zeros()
    with pytest.raises(npu.SanitizerError) as error:
        copy[(1,)](ramp() + 1, target, 8, 8, step)
    (finding,) = error.value.findings
    assert (finding.rule, finding.severity) == ("triton.stray-store", "error")
    assert "Triton kernel copy stores" in finding.message
    assert f"{line_of('tl.store')} outside the storage of target" in finding.message
    assert target[0].item() == 1


def test_a_pointer_may_not_stray_into_another_argument():
    source, target = ramp(), zeros()
    with pytest.raises(npu.SanitizerError, match=r"triton\.stray-store"):
        copy[(1,)](source, target, 8, 2, (source.data_ptr() - target.data_ptr()) // 4)
    assert source.tolist() == list(range(8))


def test_nothing_crashes_with_the_sanitizer_off(device):
    @triton.jit
    def wild(x):
        far = x + (1 << 40)
        tl.store(x, tl.load(far) + tl.atomic_add(far, 1) + tl.atomic_cas(far, 0, 1) + 3)

    device.sanitizer.mode = "off"
    x = torch.zeros(1, dtype=torch.int32, device="npu")
    wild[(1,)](x)
    assert x.item() == 3


def test_a_stray_load_is_a_warning_until_its_values_are_stored(device):
    device.sanitizer.mode = "raise"
    copy[(1,)](torch.empty(6, device="npu"), zeros(), 8, 6)  # This NaN is not the stray lanes'.
    assert [(each.rule, each.severity) for each in device.findings] == [
        ("triton.stray-load", "warning")
    ]
    with pytest.raises(npu.SanitizerError, match=r"triton\.stray-value") as error:
        copy[(1,)](ramp(6), zeros(), 8, 8)
    assert f"2 elements at {line_of('tl.load')} outside the storage of source" in str(error.value)


def test_masked_lanes_the_rest_of_a_storage_and_empty_tensors_are_no_findings():
    target = zeros(12)
    copy[(1,)](ramp(6)[2:3], target[4:5], 4, 8)
    copy[(1,)](zeros(0), zeros(0), 0, 0)
    assert target.tolist() == [0] * 4 + [2, 3, 4, 5] + [0] * 4


def test_addresses_in_a_table_may_point_into_any_live_device_or_pinned_tensor():
    first, second, pinned, out = ramp(), ramp() * 10, torch.full((2,), 7.0).pin_memory(), zeros(3)
    table = torch.tensor([each[1:].data_ptr() for each in (first, second, pinned)]).npu()
    gather[(1,)](table, out, 3)
    assert out.tolist() == [1, 10, 7]
    table[1] = 64
    with pytest.raises(npu.SanitizerError, match=r"outside every live tensor \(address 0x40,"):
        gather[(1,)](table, out, 3)


def test_a_host_tensor_must_be_pinned(device):
    target = torch.zeros(8).pin_memory()
    copy[(1,)](ramp(), target, 8, 8)
    assert target.tolist() == list(range(8))
    device.sanitizer.mode = "raise"
    with pytest.raises(npu.SanitizerError, match="uses source, which is on the host"):
        copy[(1,)](torch.ones(8), zeros(), 8, 8)


@pytest.mark.parametrize("size", [16, 1 << 26])
def test_only_what_is_stored_counts_as_written(size):
    from sim_npu.torch_backend.tensors import memory

    target = torch.empty(size * 8, device="npu")
    copy[(1,)](ramp(), target, 8, 3, 16)
    marks = memory.buffer(target).shadow.read(4, torch.arange(0, 64, 8).numpy())
    assert marks.tolist() == [Mark.WRITTEN, Mark.POISON] * 3 + [Mark.POISON] * 2


def test_a_launch_is_traced_under_its_name_and_keeps_no_memory(device, tmp_path):
    before = device.memory.in_use
    with device.trace() as trace:
        copy[(1,)](ramp(), zeros(), 8, 8)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events].count("copy") == 1
    assert device.memory.in_use == before


def test_a_capture_records_the_launch_and_a_replay_reads_new_data():
    source, target, graph = ramp(), zeros(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        copy[(1,)](source, target, 8, 8)
    assert not target.any()
    source.fill_(3)
    graph.replay()
    assert target.tolist() == [3] * 8
    del source
    with pytest.raises(npu.SanitizerError, match=r"replay\.replaced-buffer"):
        graph.replay()


def test_races_follow_what_was_really_read_and_written():
    source, target = ramp(), zeros(16)
    torch.npu.synchronize()
    copy[(1,)](source, target, 8, 8, 2)
    with torch.npu.stream(torch.npu.Stream()):
        copy[(1,)](source, target[1:], 8, 8, 2)
        with pytest.raises(npu.SanitizerError, match=r"copy at .* reads .* that copy at .* writes"):
            copy[(1,)](target, zeros(), 8, 8)


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_later_import_gets_the_chips_driver_even_with_triton_interpret_set():
    script = """
import sys
import sim_npu as npu
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.triton import install
backend.choose(npu.Device("Ascend910B4"), None, None)
install()
assert "triton" not in sys.modules
import triton.language.extra.cann.libdevice
print([name for name, each in triton.backends.backends.items() if each.driver.is_active()])
print(triton.runtime.driver.active.utils.get_device_properties(0))
print(type(triton.jit(install)).__name__)
"""
    assert run(script, TRITON_INTERPRET="1").splitlines() == [
        "['ascend']",
        "{'num_aicore': 20, 'num_vectorcore': 40}",
        "JITFunction",
    ]


def test_an_unusable_triton_imports_and_refuses_to_launch(tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '3.2.0'\nclass JITFunction: ...\n")
    script = """
from sim_npu.torch_backend.triton import install
install()
import triton
try:
    triton.JITFunction().run()
except RuntimeError as error:
    print(repr(error))
"""
    output = run(script, PYTHONPATH=str(tmp_path))
    assert output.startswith('UnsupportedError("Cannot run kernels with Triton 3.2.0')
