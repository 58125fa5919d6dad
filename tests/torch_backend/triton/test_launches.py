"""From `kernel[grid](...)` to the task: grids, keywords, warm-ups, caches and autotuning."""

import dataclasses
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

GAIN = tl.constexpr(2)
FITS, FITS_ONCE, TOO_LARGE = 8, 32_768, 65_536
"""Blocks of float32, against a unified buffer of 192 KiB."""


@triton.jit
def copy(x, out, size, BLOCK: tl.constexpr = FITS):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes, mask=lanes < size), mask=lanes < size)


@triton.jit
def count(out):
    tl.atomic_add(out, 1)


def fresh(kernel):
    """One that has compiled nothing yet."""
    return triton.jit(kernel.fn)


def ramp(size=8):
    return torch.arange(size, dtype=torch.float32).npu()


def zeros(size=8, dtype=torch.float32):
    return torch.zeros(size, dtype=dtype, device="npu")


def install(**changes):
    chip = dataclasses.replace(npu.Device().chip, **changes)
    return npu.torch_backend.install(npu.Device(chip, sanitize="warn"))


@pytest.fixture
def emitted(monkeypatch):
    """The name of the kernel, for each run of the front end."""
    from sim_npu.torch_backend.triton import dialect

    names, emit = [], dialect.emit
    monkeypatch.setattr(dialect, "emit", lambda source: names.append(source.name) or emit(source))
    return names


@pytest.mark.parametrize("grid", [(0,), (4, 0), (-1, -1), (65_536,), (256, 128, 2)])
def test_a_grid_holds_1_to_65535_programs(grid, monkeypatch):
    monkeypatch.delenv("TRITON_ALL_BLOCKS_PARALLEL", raising=False)
    out = zeros(1, torch.int32)
    with pytest.raises(npu.LaunchError, match=rf"count has the grid \[{grid[0]}, .*triton\.grid"):
        count[grid](out)
    count[(255, 257)](out)
    assert out.item() == 65_535


@pytest.mark.parametrize("setting", ["1", "True"])
def test_the_variable_lifts_the_top_for_the_next_launch(setting, monkeypatch):
    out = zeros(1, torch.int32)
    count[(1,)](out)
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", setting)
    count[(256, 256)](out)
    assert out.item() == 1 + 65_536
    with pytest.raises(npu.LaunchError, match="no program"):
        count[(0,)](out)


def test_a_grid_is_made_of_integers():
    with pytest.raises(TypeError, match="float"):
        count[(8 / 4,)](zeros(1, torch.int32))


def test_an_unknown_keyword_is_a_key_error_that_names_the_nearest_parameter():
    with pytest.raises(KeyError, match=r"(?s)BLOCKS was specified but unrec.*Did you mean BLOCK\?"):
        copy[(1,)](ramp(), zeros(), 8, BLOCKS=4)
    with pytest.raises(TypeError, match="multibufer"):
        triton.Config({}, multibufer=False)


def test_alignments_options_and_devices_share_one_translation(emitted):
    npu.torch_backend.install(devices=2)
    kernel, x = fresh(copy), ramp(32)
    options = {"num_warps": 8, "unit_flag": True, "enable_anything": True, "multibuffer": False}
    for start, size, keywords in [(0, 16, {}), (1, 16, {}), (0, 15, {}), (0, 16, options)]:
        kernel[(2,)](x[start:], out := zeros(size), size, **keywords)
        assert out.tolist() == [*range(start, start + size)]
    with torch.npu.device(1):
        kernel[(1,)](ramp(), out := zeros(), 8)
        assert out.tolist() == [*range(8)]
    assert emitted == ["copy"]
    kernel[(1,)](x, zeros(), 1)
    kernel[(1,)](x, zeros(), 8, 16)
    assert emitted == ["copy"] * 3


def test_a_parameter_may_be_named_like_an_option():
    @triton.jit
    def fill(out, stream, enable_gain: tl.constexpr):
        tl.store(out, stream * (2 if enable_gain else 1))

    fill[(1,)](out := zeros(1), stream=21, enable_gain=True)
    assert out.item() == 42


def test_a_global_may_not_change_after_compiling(monkeypatch):
    @triton.jit
    def fill(out):
        tl.store(out, GAIN)

    fill[(1,)](out := zeros(1))
    monkeypatch.setitem(globals(), "GAIN", tl.constexpr(3))
    with pytest.raises(RuntimeError, match="GAIN has changed"):
        fill[(1,)](out)


def test_limits_are_those_of_the_device_at_the_launch():
    install(unified_buffer_kib=1024)
    compiled = copy[(1,)](ramp(), zeros(), 8, TOO_LARGE)
    install(unified_buffer_kib=192)
    for launch in (copy[(1,)], compiled[(1, 1, 1)]):
        with pytest.raises(npu.LaunchError, match=r"triton\.unified-buffer"):
            launch(ramp(), zeros(), 8, TOO_LARGE)


def test_a_warning_reaches_each_device_that_launches_the_kernel():
    for _ in range(2):
        device = install()
        copy.warmup(ramp(), zeros(), 8, FITS_ONCE, grid=(1,))
        copy[(1,)](ramp(), zeros(), 8, FITS_ONCE, multibuffer=False)
        assert not device.findings
        copy[(1,)](ramp(), zeros(), 8, FITS_ONCE)
        assert [each.severity for each in device.findings] == ["warning"]
        device.sanitizer.clear()


def test_a_warm_up_runs_nothing_and_can_be_launched_in_each_way():
    compiled = copy.warmup(torch.float32, torch.float32, 8, BLOCK=4, grid=(1,), num_warps=2)
    assert isinstance(compiled, triton.compiler.CompiledKernel)
    assert (compiled.name, compiled.metadata.num_warps) == ("copy", 2)
    assert compiled.src.signature["BLOCK"] == "constexpr"
    assert "tt.store" in compiled.asm["ttir"]
    outs = [zeros() for _ in range(3)]
    compiled[(2, 1, 1)](ramp(), outs[0], 6, 4)
    compiled[(2,)](ramp(), outs[1], 6)
    stream = torch.npu.current_stream().npu_stream
    handles = stream, compiled.function, compiled.packed_metadata, None, None, None
    compiled.run(2, 1, 1, *handles, ramp(), outs[2], 6, 4)
    assert [out.tolist() for out in outs] == [[0, 1, 2, 3, 4, 5, 0, 0]] * 3
    with pytest.raises(TypeError, match="copy takes 3 or 4 values, got 2"):
        compiled[(1, 1, 1)](ramp(), zeros())


def test_a_compiled_kernel_takes_a_tuple_whole_or_item_by_item():
    @triton.jit
    def fill(out, absent, values, PLACES: tl.constexpr):
        for i in tl.static_range(3):
            tl.store(out + PLACES[i], values[i])

    compiled = fill[(1,)](out := zeros(3), None, (5, 1, 7), (2, 1, 0))
    assert out.tolist() == [7, 1, 5]
    compiled[(1, 1, 1)](out, None, 8, 1, 9, (2, 1, 0))
    assert out.tolist() == [9, 1, 8]


def test_a_source_can_be_compiled_by_hand():
    signature = {"x": "*fp32", "out": "*fp32", "size": "i32", "BLOCK": "constexpr"}
    compiled = triton.compile(triton.compiler.ASTSource(copy, signature, {"BLOCK": FITS}))
    compiled[(1, 1, 1)](ramp(), out := zeros(), 8)
    assert out.tolist() == [*range(8)]


def test_a_tensor_descriptor_from_the_host_is_refused():
    from triton.tools.tensor_descriptor import TensorDescriptor

    with pytest.raises(npu.UnsupportedError, match="out is a tensor descriptor made on the host"):
        count[(1,)](TensorDescriptor.from_tensor(zeros(16), [16]))


@pytest.mark.parametrize("warm", [False, True])
def test_a_launch_goes_to_the_stream_that_it_names(warm):
    x, out, side = ramp(), zeros(), torch.npu.Stream()
    launch = copy.warmup(x, out, 8, grid=(1,))[(1, 1, 1)] if warm else copy[(1,)]
    torch.npu.synchronize()
    launch(x, out, 8, stream=side.npu_stream)
    with pytest.raises(npu.SanitizerError, match=r"copy at .* writes"):
        out + 1
    with pytest.raises(ValueError, match="no stream"):
        launch(x, out, 8, stream=-5)


def test_tritons_hooks_are_called(monkeypatch):
    calls, knobs, kernel = [], triton.knobs.runtime, fresh(copy)
    monkeypatch.setattr(knobs, "jit_post_compile_hook", lambda fn, **_: calls.append(fn.name))
    monkeypatch.setattr(knobs, "launch_enter_hook", lambda x: calls.append(f"> {x.get()['name']}"))
    monkeypatch.setattr(knobs, "launch_exit_hook", lambda x: calls.append("<"))
    for _ in range(2):
        kernel[(1,)](ramp(), zeros(), 8)
    assert calls == ["copy", "> copy", "<", "> copy", "<"]


def test_clients_can_work_out_cache_keys():
    binder = copy.device_caches[triton.runtime.driver.active.get_current_device()][-1]
    assert binder(zeros(), zeros(), 8)[1] != binder(zeros(8, torch.int32), zeros(), 8)[1]
    assert copy.cache_key != count.cache_key


def test_warm_ups_may_compile_in_the_background(emitted):
    kernels = fresh(copy), fresh(copy)
    with ThreadPoolExecutor(2) as pool, triton.AsyncCompileMode(pool):
        for kernel in kernels:
            kernel.warmup(torch.float32, torch.float32, 8, grid=(1,))
    assert emitted == ["copy"] * 2
    kernels[1][(1,)](ramp(), out := zeros(), 8)
    assert (out.tolist(), len(emitted)) == ([*range(8)], 2)


def test_threads_compile_and_launch_at_once(emitted):
    kernel, start = fresh(copy), threading.Barrier(4)
    configs = [triton.Config({"BLOCK": block}) for block in (TOO_LARGE, FITS)]
    tuned = triton.autotune(configs, key=["size"])(kernel)

    def work(number):
        start.wait()
        for size in range(2 + number, 42, 4):
            grid = lambda meta: (triton.cdiv(meta["size"], meta["BLOCK"]),)  # noqa: E731
            tuned[grid](ramp(size), out := zeros(size), size)
            assert out.tolist() == [*range(size)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert emitted == ["copy"] * 2


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": x}, **options) for x in blocks], ["size"])(
        fresh(copy)
    )


def test_autotuning_runs_the_first_configuration_once(emitted):
    configs = [triton.Config({"N": n}, multibuffer=True) for n in (3, 5)]

    @triton.autotune(configs, key={"x": "size"}, hints={"low_dim_axes": ["x"]})
    @triton.heuristics({"STEP": lambda arguments: arguments["size"] * 2})
    @triton.jit
    def bump(out, size, N: tl.constexpr, STEP: tl.constexpr):
        tl.atomic_add(out + tl.program_id(0), N + STEP)

    bump[lambda meta: (triton.cdiv(meta["size"], meta["N"]),)](out := zeros(3), 6, unit_flag=False)
    assert (out.tolist(), emitted) == ([15, 15, 0], ["bump"])


@pytest.mark.parametrize(("multibuffer", "chosen"), [(True, FITS), (False, FITS_ONCE)])
def test_autotuning_passes_over_what_may_not_compile(multibuffer, chosen, device):
    kernel = tuned(TOO_LARGE, FITS_ONCE, FITS, multibuffer=multibuffer)
    kernel[(1,)](ramp(), out := zeros(), 8)
    assert (kernel.best_config.kwargs["BLOCK"], out.tolist()) == (chosen, [*range(8)])
    assert not device.findings


def test_autotuning_passes_over_a_static_assertion():
    @triton.autotune([triton.Config({"N": n}) for n in (3, 4)], key=[])
    @triton.jit
    def fill(out, N: tl.constexpr):
        tl.static_assert(N % 2 == 0)
        tl.store(out, N)

    fill[(1,)](out := zeros(1))
    assert out.item() == 4


def test_autotuning_fails_if_nothing_compiles_and_chooses_again_for_another_chip():
    kernel = tuned(2 * TOO_LARGE, TOO_LARGE)
    with pytest.raises(npu.LaunchError, match=r"triton\.unified-buffer"):
        kernel[(1,)](ramp(), zeros(), 8)
    install(unified_buffer_kib=384).sanitizer.mode = "off"
    kernel[(1,)](ramp(), zeros(), 8)
    assert kernel.best_config.kwargs["BLOCK"] == TOO_LARGE


def test_block_sizes_that_the_device_would_make_up_are_refused():
    @triton.autotune([], key=[])
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1)

    with pytest.raises(npu.UnsupportedError, match=r"block sizes of fill .*'BLOCK'"):
        fill[(1,)](zeros())


def test_the_modules_that_triton_ascend_adds():
    import triton.backends.ascend.runtime
    from triton.backends.ascend.testing import do_bench_npu
    from triton.runtime.libentry import libentry
    from triton.tools.get_ascend_devices import is_compile_on_910_95

    assert is_compile_on_910_95 is False
    libentry()(copy)[(1,)](ramp(), out := zeros(), 8)
    assert out.tolist() == [*range(8)]
    with pytest.raises(npu.UnsupportedError, match="says nothing of the device's"):
        triton.testing.do_bench(print)
    with pytest.raises(npu.UnsupportedError, match="do_bench_npu"):
        do_bench_npu(print)
    with pytest.raises(npu.UnsupportedError, match=r"ascend\.compiler\.ttir_to_linalg"):
        triton.backends.ascend.compiler.ttir_to_linalg()


def run(folder, script, **environment):
    (path := folder / "script.py").write_text(script)
    done = subprocess.run(
        [sys.executable, path], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_later_import_is_light_and_compiles_even_with_triton_interpret_set(tmp_path):
    script = """
import os, sys
import sim_npu as npu
npu.torch_backend.install(npu.Device("Ascend910B4"))
assert "triton" not in sys.modules
for name in ("", ".gluon", ".gluon.language"):  # As vLLM-Ascend 0.27 does.
    sys.modules[f"triton.experimental{name}"] = type(sys)(f"triton.experimental{name}")
import triton.language.extra.cann.libdevice
import torch, triton.language as tl
print([name for name, each in triton.backends.backends.items() if each.driver.is_active()])
print(triton.runtime.driver.active.utils.get_device_properties(0))
print([name for name in ("llvmlite", "sympy") if name in sys.modules])

@triton.jit
def total(out):
    lanes = tl.arange(0, 5)
    tl.store(out, lanes.sum() + tl.max(lanes))

def launch():
    total[(1,)](out := torch.zeros(1, device="npu"))
    print(out.item(), flush=True)

sys.modules["llvmlite"] = None
if not (child := os.fork()):
    try:
        launch()
    except npu.UnsupportedError as error:
        print(error, flush=True)
    os._exit(0)
os.waitpid(child, 0)
del sys.modules["llvmlite"]
launch()
"""
    assert run(tmp_path, script, TRITON_INTERPRET="1") == [
        "['ascend']",
        "{'max_shared_mem': 1, 'num_aicore': 20, 'num_vectorcore': 40}",
        "[]",
        "Cannot run Triton kernels without llvmlite. Install sim-npu's triton extra.",
        "14.0",
    ]


def test_kernels_that_were_defined_for_the_interpreter_before_installing_are_compiled(tmp_path):
    script = """
import triton, triton.language as tl

def make():
    @triton.jit
    def inner(x):
        return x.sum() + tl.argmax(x, 0)

    @triton.autotune([triton.Config({"N": 5})], key=[])
    @triton.jit
    def outer(out, N: tl.constexpr):
        tl.store(out, inner(tl.arange(0, N)))

    return outer

kernel = make()
import sim_npu, torch
sim_npu.torch_backend.install()
compiled = kernel[(1,)](out := torch.zeros(1, device="npu"), multibuffer=False)
print(compiled.name, out.item())
"""
    assert run(tmp_path, script, TRITON_INTERPRET="1") == ["outer 14.0"]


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
    (line,) = run(tmp_path, script)
    assert line.startswith('UnsupportedError("Cannot run kernels with Triton 3.2.0')
