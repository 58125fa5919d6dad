"""PyTorch's own catalogue of operators and inputs, on `npu` against the CPU.

A seeded sample runs by default. `ALL_OPINFO=1` runs every operator.
"""

import os
import random

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
leaves, tree_map = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map


def operators():
    """Not those that are undefined, random, for CUDA alone, or of a layout that npu lacks."""
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db

    # Importing that freezes PyTorch's flags for everyone.
    torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = not frozen
    usable = [
        info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and not any(word in info.name for word in ("empty", "sparse", "resize", "jiterator"))
        and not (
            info.op
            and "wrapper_set_seed"
            in getattr(info.op, "__code__", info.sample_inputs.__code__).co_names
        )
    ]
    return usable if os.environ.get("ALL_OPINFO") else random.Random(0).sample(usable, 60)


def move(value, device, *, grad):
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.detach().as_strided(
        (value.untyped_storage().nbytes() // value.itemsize,), (1,), 0
    )
    moved = storage.to(device, copy=True).as_strided(
        value.shape, value.stride(), value.storage_offset()
    )
    return moved.requires_grad_(grad and value.requires_grad)


def step(info, inputs):
    first, args, kwargs = inputs
    results = leaves(info(first, *args, **kwargs))
    sources, outputs = (
        [x for x in side if getattr(x, "requires_grad", False)]
        for side in (leaves(inputs), results)
    )
    if outputs:
        total = sum(x.abs().sum() for x in outputs)
        results += torch.autograd.grad(total, sources, allow_unused=True)
    return results


def compare(info, sample, *, captured):
    cpu, ours = (
        tree_map(
            lambda x, to=to: move(x, to, grad=True), (sample.input, sample.args, sample.kwargs)
        )
        for to in ("cpu", "npu")
    )
    if info.name == "tensor_split":  # Its sections stay on the host for every device.
        ours = ours[0], *cpu[1:]
    want = step(info, cpu)
    if captured:
        try:
            with torch.npu.graph(graph := torch.npu.NPUGraph()):
                got = step(info, ours)
        except npu.LaunchError as error:  # It needs the host, so the device could not either.
            assert error.rule.startswith("capture.")
            return
        graph.replay()
    else:
        got = step(info, ours)
    for mine, theirs in zip(got, want, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(mine.cpu(), theirs, equal_nan=True)
        else:
            assert mine == theirs or theirs != theirs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("captured", [False, True])
def test_operators_equal_the_cpus(subtests, captured):
    pytest.importorskip("expecttest")
    for info in operators():
        with subtests.test(info.full_name):
            npu.torch_backend.install(npu.Device())
            torch.manual_seed(0)
            grad = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
            samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=grad))
            for sample in random.Random(0).sample(samples, min(len(samples), 3)):
                compare(info, sample, captured=captured)
