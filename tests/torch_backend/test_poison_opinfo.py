"""Over PyTorch's catalogue of operators: what changes with uninitialised elements is poison.

A seeded sample runs by default. `ALL_OPINFO=1` runs every operator.
"""

import os
import random

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")

from tests.torch_backend.test_opinfo import catalogue, leaves, move, tree_map  # noqa: E402
from tests.torch_backend.test_poison import marks  # noqa: E402

POSITIONS = "argmax argmin argsort masked.argmax masked.argmin max_pool2d_with_indices_backward"
CHOSEN = "nn.functional.cosine_embedding_loss nn.functional.hinge_embedding_loss nan_to_num"
"""A poisoned condition chooses between clean values."""
BOUNDED = """
    clamp clamp_max clamp_min max.binary min.binary maximum minimum bitwise_and __rand__ remainder
    __rmod__ fmod unravel_index take_along_dim corrcoef nn.functional.margin_ranking_loss
"""
"""As integers, these may be valid indices whatever they were made from."""
UNSEEN = "linspace.tensor_overload logspace.tensor_overload nn.functional.embedding"
"""The first two read their bounds on the host. The last loses NaN when it limits a row's norm."""
CRASHES = ("unsafe", "segment_reduce", "nanquantile", "ctc", "eig", "lstsq", "special.")
"""The CPU's own kernels may crash or hang on NaN or a wrong index."""
ALWAYS = ("sum", "cumsum", "matmul", "sort", "scatter_add", "index_add", "put", "tril", "eq")


def operators(dtype):
    usable = [info for info in catalogue() if dtype in info.supported_dtypes("cpu")]
    exempt = f"{POSITIONS} {CHOSEN} {UNSEEN} {BOUNDED * (dtype == torch.int64)}".split()
    usable = [info for info in usable if info.full_name not in exempt]
    usable = [info for info in usable if not any(word in info.name for word in CRASHES)]
    if os.environ.get("ALL_OPINFO"):
        return usable
    return [info for info in usable if info.name in ALWAYS] + random.Random(0).sample(usable, 25)


def results(info, given, target, change, device):
    def each(value):
        moved = move(value, device, lambda x: x)
        return change(moved) if value is target else moved

    first, args, kwargs = tree_map(each, given)
    return [x for x in leaves(info(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]


def check(info, given, target):
    """With one element of `target` uninitialised. Returns whether any result depends on that."""
    hole = torch.zeros(target.numel(), dtype=torch.bool)
    hole[target.numel() // 2] = True
    hole = hole.view(target.shape)

    def with_value(value):
        return results(info, given, target, lambda x: x.masked_fill(hole, value), "cpu")

    def spoil(x):
        return torch.where(hole.npu(), torch.empty_like(x), x)

    npu.torch_backend.install(npu.Device())
    try:
        plain = results(info, given, target, torch.clone, "cpu")
        others = [with_value(value) for value in (0, 1, 7, -3)]
        with_value(torch.nan if target.is_floating_point() else -1)
        clean = results(info, given, target, torch.clone, "npu")
    except (RuntimeError, ValueError, IndexError, AssertionError, npu.NpuError):
        return False  # A value outside its domain, or an operator that the device lacks.
    assert not any(marks(x).any() for x in clean)
    try:
        got = results(info, given, target, spoil, "npu")
    except npu.SanitizerError as error:
        assert error.findings[0].rule == "memory.poisoned-index"
        return False
    depends = False
    for n, (mine, usual, *rest) in enumerate(zip(got, plain, *others, strict=False)):
        if n and mine.dtype in (torch.int32, torch.int64) and info.name != "aminmax":
            continue  # Positions.
        if all(x.shape == mine.shape for x in (usual, *rest)):
            same = [torch.isclose(x, usual, 1e-3, 1e-3, equal_nan=True) for x in rest]
            changes = ~torch.stack(same).all(0)
            assert not (changes & ~marks(mine)).any(), (n, target.shape, given[1:])
            depends |= bool(changes.any())
    return depends


def sweep(info, dtype):
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype))
    for sample in random.Random(0).sample(samples, min(len(samples), 4)):
        given = sample.input, sample.args, sample.kwargs
        for x in leaves(given):
            if isinstance(x, torch.Tensor) and x.dtype == dtype and x.numel():
                yield check(info, given, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["float32", "int64"])
def test_what_depends_on_poison_is_poison(subtests, name):
    pytest.importorskip("expecttest")
    dtype, counts = getattr(torch, name), []
    for info in operators(dtype):
        with subtests.test(info.full_name):
            counts += sweep(info, dtype)
    assert sum(counts) > 50
