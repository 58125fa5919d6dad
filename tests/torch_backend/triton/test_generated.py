"""Generated kernels leave the same bytes as a model in PyTorch, which shares no code with us.

The model computes in float64 and int64, and rounds or wraps after each operation. Only a result
that depends on the order of a sum, or on a library, is held to a bound on its error instead.
`--fuzz` sets the number of seeds. A failure shows the kernel's source.
"""

import math
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from tests.torch_backend.triton.generated import compare, dtypes, kernels  # noqa: E402


def seeds(config):
    return range(kernels.ROUND * math.ceil(config.getoption("fuzz") / kernels.ROUND))


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds(metafunc.config))


@pytest.fixture
def check(device, tmp_path, capfd):
    def check(kernel):
        compare.compare(kernel, tmp_path)
        assert not device.findings
        assert capfd.readouterr().err == "", "LLVM must say nothing to the user."

    return check


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=lambda dtype: dtype.name)
def test_each_dtype_rounds_overflows_divides_and_casts_as_the_model_does(dtype, check):
    check(kernels.sweep(dtype))


def test_a_generated_kernel_agrees_with_the_model(seed, check):
    check(kernels.generate(seed))


def test_the_first_seeds_run_every_feature():
    """The recipes are the masks, broadcasts, reductions, scans, products, atomics and loops."""
    runs = (kernels.generate(seed).model() for seed in range(2 * kernels.ROUND))
    reached = {feature for _, features in runs for feature in features}
    assert reached >= {
        *kernels.RECIPES,
        "broadcast operand",
        *(f"sum of {dtype.name}" for dtype in dtypes.FLOATS),
        *(f"scan along axis {axis}" for axis in range(3)),
        *(f"{x} runs {times}" for x in ("for", "while") for times in ("never", "once", "again")),
        *("nested for runs again", "nested while runs again", "if is True", "if is False"),
        *("early return", "last return", "return from the kernel"),
    }


def test_the_model_rounds_as_pytorch_does():
    x = dtypes.wild(dtypes.FLOAT32, 4096, torch.Generator().manual_seed(0))
    for dtype in dtypes.FLOATS:
        want = x.float().to(dtype.stored).double()
        torch.testing.assert_close(dtype.fit(x), want, rtol=0, atol=0, equal_nan=True)


def test_upstreams_interpreter_agrees_with_the_model_too(tmp_path, pytestconfig):
    """It runs in a process without the simulator, on kernels that avoid its known faults."""
    pytest.importorskip("triton", "3.7")  # Before that, its loops fail with NumPy 2.4.
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", compare.__name__, tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [kernel.title for kernel in kernels.portable()]
