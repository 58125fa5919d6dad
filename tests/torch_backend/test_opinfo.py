"""PyTorch's own catalogue of operators and inputs, on `npu` against the CPU.

A seeded sample runs by default. `ALL_OPINFO=1` runs every operator.
"""

import functools
import os
import random

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
leaves, tree_map = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map

ALWAYS = (
    *("nn.functional.group_norm", "nn.functional.layer_norm", "nn.functional.rms_norm"),
    *("nn.functional.batch_norm", "nn.functional.instance_norm", "nn.functional.silu"),
    *("nn.functional.mish", "addr"),
)
"""PyTorch has a generic recipe for these, or for their gradients, which rounds between steps."""
IN_FLOAT64 = (
    *("double", "cdouble", "to", "float_power", "renorm", "pinverse", "linalg.pinv"),
    *("linalg.lstsq", "linalg.matrix_rank", "softmax", "log_softmax", "nn.functional.softmin"),
)
"""Some of their samples, or PyTorch's recipes for them, compute in float64."""
BY_DEVICE = "nn.functional.linear_cross_entropy.chunked"
"""In half precision, PyTorch chooses a more accurate method for the CPU than for any device."""
LARGE = 100
"""Samples lie within 9 of zero. This many times more, and their squares overflow float16."""


@functools.cache
def catalogue():
    """Not those that are undefined, random, for CUDA alone, or of a layout that npu lacks."""
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db

    # Importing that freezes PyTorch's flags for everyone.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    return [
        info
        for info in op_db
        if not any(word in info.name for word in ("empty", "sparse", "resize", "jiterator"))
        and not (
            info.op
            and "wrapper_set_seed"
            in getattr(info.op, "__code__", info.sample_inputs.__code__).co_names
        )
    ]


def operators(dtype):
    usable = [info for info in catalogue() if dtype in info.supported_dtypes("cpu")]
    usable = [info for info in usable if dtype == torch.float32 or info.full_name != BY_DEVICE]
    if os.environ.get("ALL_OPINFO"):
        return usable
    if dtype == torch.float32:
        return random.Random(0).sample(usable, 30)
    always = [info for info in usable if info.name in ALWAYS]
    return always + random.Random(0).sample(usable, 4)


def move(value, device, change):
    """With its strides and offset, and with `change` applied to floating-point values."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return change(torch.zeros((), dtype=value)).dtype
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.detach().as_strided(
        (value.untyped_storage().nbytes() // value.itemsize,), (1,), 0
    )
    storage = change(storage) if value.is_floating_point() else storage
    moved = storage.to(device, copy=True).as_strided(
        value.shape, value.stride(), value.storage_offset()
    )
    return moved.requires_grad_(value.requires_grad)


def weighed(x):
    """A sum whose gradient differs between elements, and is exact in every dtype."""
    x = torch.view_as_real(x.resolve_conj()).square().sum(-1) if x.is_complex() else x
    weights = torch.arange(x.numel(), device=x.device) % 7 - 2
    return (x * weights.view(x.shape)).sum()


def step(info, inputs):
    first, args, kwargs = inputs
    results = leaves(info(first, *args, **kwargs))
    sources, outputs = (
        [x for x in side if getattr(x, "requires_grad", False)]
        for side in (leaves(inputs), results)
    )
    if outputs:
        results += torch.autograd.grad([*map(weighed, outputs)], sources, allow_unused=True)
    return results


def on_npu(info, inputs, *, captured):
    """`None` if the device would not give the CPU's result either."""
    device = npu.torch_backend.install(npu.Device())
    inputs = inputs()
    try:
        if captured:
            with torch.npu.graph(graph := torch.npu.NPUGraph()):
                got = step(info, inputs)
            graph.replay()
        else:
            got = step(info, inputs)
    except npu.LaunchError as error:
        asks = error.rule == "aten.memory-format" and "channels_last" in str(inputs[2])
        assert asks or (captured and error.rule.startswith("capture."))
        return None
    except npu.UnsupportedError as error:
        assert "not listed for torch.complex" in str(error) or info.name in IN_FLOAT64
        return None
    if any(finding.rule == "aten.double" for finding in device.findings):
        assert info.name in IN_FLOAT64
        return None
    return got


def assert_as_accurate(mine, theirs, exact):
    """No further from float64 than the CPU is, but for one rounding of the largest element."""
    assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    known = theirs.isfinite() & exact.isfinite()
    if known.any():
        ours, cpus = ((x.to(exact.dtype) - exact)[known].abs().max() for x in (mine, theirs))
        assert ours <= cpus + torch.finfo(mine.dtype).eps / 2 * exact[known].abs().max()
    assert ((mine == theirs) | ~theirs.isinf() | exact.isfinite()).all()


def compare(info, sample, dtype, scale, *, captured):
    def inputs(device, widen=lambda x: x):
        given = sample.input, sample.args, sample.kwargs
        moved = tree_map(lambda x: move(x, device, lambda x: widen(x * scale)), given)
        if info.name == "tensor_split":  # Its sections stay on the host for every device.
            return moved[0], *given[1:]
        return moved

    try:
        want = step(info, inputs("cpu"))
    except (RuntimeError, ValueError):
        if scale == 1:
            raise
        return  # Large values are outside its domain.
    if (got := on_npu(info, lambda: inputs("npu"), captured=captured)) is None:
        return
    exact = functools.cache(lambda: step(info, inputs("cpu", torch.Tensor.double)))
    for index, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert mine == theirs or theirs != theirs
        elif dtype == torch.float32 or not theirs.is_floating_point():
            torch.testing.assert_close(mine.cpu(), theirs, equal_nan=True)
        elif mine.dtype != theirs.dtype or not torch.equal(mine.cpu(), theirs):
            assert_as_accurate(mine.cpu(), theirs, exact()[index])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_operators_are_as_accurate_as_the_cpus(subtests, name, captured):
    pytest.importorskip("expecttest")
    dtype = getattr(torch, name)
    for info in operators(dtype):
        with subtests.test(info.full_name):
            torch.manual_seed(0)
            grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=grad))
            for sample in random.Random(0).sample(samples, min(len(samples), 3)):
                for scale in (1,) if dtype == torch.float32 else (1, LARGE):
                    compare(info, sample, dtype, scale, captured=captured)
