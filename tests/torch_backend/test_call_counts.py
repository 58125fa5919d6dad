"""How many functions a repeated `torch_npu` call enters, C's included. Load cannot change that."""

import cProfile
import gc
import pstats
from functools import partial

import pytest

import sim_npu as npu
from sim_npu.runtime import launch

torch = pytest.importorskip("torch")


def half(*shape):
    return (0.1 * torch.randn(shape)).bfloat16().npu()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def norm():
    return partial(torch.ops.npu.npu_add_rms_norm, half(1, 576), half(1, 576), half(576))


def swiglu():
    return partial(torch.ops.npu.npu_swiglu, half(1, 1152))


def cache_write():
    rows, caches = (half(1, 2, 64), half(1, 2, 64)), (half(4, 128, 2, 64), half(4, 128, 2, 64))
    return partial(torch.ops.atb._npu_reshape_and_cache, *rows, *caches, ints([5]).npu())


def paged_attention():
    operands = half(1, 4, 64), half(4, 128, 2, 64), half(4, 128, 2, 64)
    rest = ints([[0, 1]]).npu(), ints([20]), half(1, 4, 64)
    return partial(torch.ops.atb._npu_paged_attention, *operands, 2, 4, 0.1, *rest)


def fused_attention():
    return partial(
        torch.ops.npu.npu_fused_infer_attention_score,
        *(half(1, 4, 64), half(4, 128, 128), half(4, 128, 128)),
        block_table=ints([[0, 1]]).npu(),
        block_size=128,
        actual_seq_lengths=[1],
        actual_seq_lengths_kv=[20],
        input_layout="TND",
        num_heads=4,
        num_key_value_heads=2,
    )


MOST = {norm: 250, swiglu: 160, cache_write: 480, paged_attention: 510, fused_attention: 570}


@pytest.mark.parametrize("inference", [True, False], ids=["inference", "autograd"])
@pytest.mark.parametrize("make", MOST, ids=lambda make: make.__name__)
def test_a_repeated_call_enters_few_functions(make, inference, monkeypatch):
    monkeypatch.setattr(launch, "cache_watchers", set())  # Another test's allocator leaves one.
    device = npu.torch_backend.install(npu.Device())
    with torch.inference_mode(inference):
        call = make()
        for _ in range(3):
            call()
        gc.collect()  # Or it may run other tests' finalizers in the middle of the call.
        call()
        (profile := cProfile.Profile()).runcall(call)
    assert 100 < pstats.Stats(profile).total_calls <= MOST[make]
    assert device.sanitizer.mode != "off" and not device.findings
