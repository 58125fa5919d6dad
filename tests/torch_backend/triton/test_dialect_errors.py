"""What Triton-Ascend's front end refuses, and how its errors reach the user."""

import importlib
import importlib.util
import re
import subprocess
import sys
import textwrap

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

SOURCE = """\
import triton
import triton.extension.buffer.language as buffer
import triton.language as tl
from triton.language.extra.cann import extension, libdevice

PLAIN, pipe = 3, extension.PIPE

@triton.jit
def larger(a, b):
    return tl.maximum(a, b)

@triton.jit
def inner(floats, flags, n):
    i = tl.arange(0, 6)
    x = tl.load(floats + i)
    p = tl.make_block_ptr(floats, (n,), (1,), (0,), (6,), (0,))
{}

@triton.jit
def kernel(floats, flags, n):
    inner(floats, flags, n)
"""
LINE = 17


@pytest.fixture
def written(tmp_path):
    """Triton reads a kernel from its file."""

    def write(statements):
        path = tmp_path / "user.py"
        path.write_text(SOURCE.format(textwrap.indent(statements, "    ")))
        spec = importlib.util.spec_from_file_location("user", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.kernel

    return write


def launch(kernel):
    floats = torch.zeros(6, device="npu")
    kernel[(1,)](floats, floats == 0, 6)
    return floats


REFUSED = {
    "for j in range(n): break": "Break",
    "for j in range(n):\n  if j == 3: return": "`return` statements inside",
    "tl.store(floats, PLAIN)": "global variable PLAIN",
    "for j in range(4): n += tl.load(floats)": "n has initial type int32",
    "if i > 100: pass": "more than one value",
    "tl.static_assert(x.dtype == tl.int8, 'only bytes')": "only bytes",
    "-(i > 0)": "cannot be negated",
    "libdevice.isnan(i)": "but got int32",
    "tl.load(floats + i, (i < n) & tl.load(flags + i))": "must be boolean, got int8",
    "tl.store(floats + i, x, tl.load(flags + i))": "must be boolean, got int8",
    "tl.atomic_add(floats + i, x, i)": "must be boolean, got int32",
    "tl.atomic_add(floats, x)": "more values than pointers",
    "tl.atomic_or(floats, 1)": "does not take fp32",
    "tl.atomic_cas(floats, 0, 1)": "needs two fp32",
    "not x": "wrong type argument",
    "0 < n < 4": "cannot be chained",
    "a, b, c = 1, 2": "values to unpack|out of range",
    "N: tl.constexpr = 1; N.to(tl.int64)": "no attribute 'to'",
    "y = x if i > 0 else -x": "Expected a scalar",
    "while i < n: i += 1": "Expected a scalar",
    "for j in range(tl.arange(0, 1)): pass": "Expected a scalar",
    "tl.arange(0, n)": "must be constants",
    "tl.arange(-1, 3)": "0 <= start < end",
    "tl.zeros((0, 2), tl.int32)": "positive constants",
    "tl.zeros((1025, 1024), tl.int32)": "at most 1048576",
    "x[:, :, None]": "Unsupported index at axis 2",
    "x[1]": "Unsupported index at axis 0",
    "tl.exp(i)": "but got int32",
    "tl.fma(i, i, i)": "but got int32",
    "tl.umulhi(i.to(tl.int64), i)": "but got int64",
    "tl.clamp(i, 0, 1)": "[Cc]lamp",
    "tl.fdiv(x, x.to(tl.float16))": "operands of one type",
    "tl.join(x, i)": "operands of one type",
    "tl.cat(i, tl.arange(0, 2), can_reorder=True)": "operands of one type",
    "tl.where(n > 0, floats, 0)": "operands of one type",
    "n.to(tl.pointer_type(tl.int8))": "64-bit integer",
    "tl.assume(i > 0)": "one boolean",
    "tl.reduce(x.to(tl.bfloat16), 0, larger)": "must return",
    "tl.dot(x[:, None], x[None, :], tl.zeros((6, 6), tl.float16))": "adds to fp32",
    "tl.dot(x[:, None], x[None, :], input_precision='tf32x3')": "must be one of",
    "tl.sort(x.reshape(2, 3), 0)": "last axis",
    "x.to(tl.int8, overflow_mode='clip')": "overflow_mode",
    "extension.extract_slice(x, [2], [3], [2])": r"inside a block of shape \[6\]",
    "extension.get_element(x, [-1])": r"inside a block of shape \[6\]",
    "extension.get_element(x, [0, 0])": "each axis",
    "extension.insert_slice(x, i, [0], [6], [1])": "the part must be",
    "extension.multibuffer(x, 3)": "two buffers",
    "libdevice.pow(x)": "takes 2 operands",
    "tl.load(p, i < n)": "neither `mask` nor `other`",
    "tl.load(p, boundary_check=(1,))": "must name some of",
    "tl.load(floats, boundary_check=(0,))": "for block pointers",
    "tl.advance(p, (1,))": "not being used",
    "p = tl.advance(p, (1, 1))": "each of 1 axes",
    "for j in range(n): p = tl.make_block_ptr(floats, n, 1, 0, 4, 0)": "loop changes p",
    "tl.make_tensor_descriptor(floats, [n], [1], [2])": "16 bytes",
}


@pytest.mark.parametrize("statement", REFUSED)
def test_refusals_are_compilation_errors_and_print_nothing(statement, written, capfd):
    with pytest.raises(triton.CompilationError) as caught:
        launch(written(statement))
    error, shown = caught.value, ""
    while error:
        error, shown = error.__cause__, shown + str(error)
    assert statement.partition("\n")[0] in shown
    assert re.search(REFUSED[statement], shown)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("libdevice.j0(x)", "libdevice.j0"),
        ("tl.sync_block_all('all', 0)", "extension.sync_block_all"),
        ("extension.debug_barrier(extension.SYNC_IN_VF.VV_ALL)", "extension.debug_barrier"),
        ("tl.sync_block_set('cube', 'vector', 5, pipe.PIPE_V)", "extension.sync_block_set"),
        ("buffer.alloc(tl.float32, [6])", "buffer.alloc"),
        ("tl.dot_scaled(x, None, 'e4m3', x, None, 'e4m3')", "tl.dot_scaled"),
    ],
)
def test_what_is_not_modelled_is_named_with_its_line(statement, name, written):
    with pytest.raises(npu.UnsupportedError, match=rf"^{name} at \S+user.py:{LINE} is not model"):
        launch(written(statement))


def test_a_branch_that_is_not_compiled_may_use_what_is_not_modelled(written):
    assert launch(written("if False: libdevice.j0(x)\ntl.store(p, x + 1)")).tolist() == [1] * 6


def test_cache_keys_can_be_worked_out_and_follow_the_source(written):
    loop = "for j in extension.parallel(n): x = libdevice.relu(x) + extension.get_element(x, [{}])"
    assert written(loop.format("j")).cache_key != written(loop.format("n - j")).cache_key


def test_the_older_names_of_the_modules_import():
    for member in ("extension", "libdevice"):
        old, new = (f"triton.language.extra.{name}.{member}" for name in ("ascend", "cann"))
        assert importlib.import_module(old) is importlib.import_module(new)


@pytest.mark.parametrize(
    "statement",
    [
        "y = tl.inline_asm_elementwise('nop', '=r,r', [x], tl.float32, True, 1)",
        "y = tl.extra.cuda.libdevice.tanh(x)",
        "y = tl.extra.cuda.smid()",
    ],
)
def test_what_is_written_for_one_instruction_set_is_not_modelled(statement, written):
    with pytest.raises(npu.UnsupportedError, match=rf"user.py:{LINE}\b"):
        launch(written(f"{statement}\ntl.store(floats + i, y)"))


def test_what_the_later_stages_refuse_has_their_class_of_error(written):
    kernel = written("tl.store(floats + i, tl.cumsum(x > 0))")
    with pytest.raises(
        triton.compiler.errors.MLIRCompilationError, match="boolean-cumsum"
    ) as caught:
        launch(kernel)
    assert isinstance(caught.value, npu.LaunchError)


def test_a_process_that_dies_of_an_error_prints_only_its_traceback(tmp_path):
    start = "from sim_npu.torch_backend.triton import dialect, install\ninstall()\n"
    types = {"floats": "*fp32", "flags": "*u1", "n": "i32"}
    end = f"dialect.emit(triton.compiler.ASTSource(kernel, {types}))"
    (path := tmp_path / "user.py").write_text(start + SOURCE.format("    tl.exp(i)") + end)
    run = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert not run.stdout
    assert run.stderr.rstrip().endswith("inner(floats, flags, n)\n    ^")
