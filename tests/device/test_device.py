import dataclasses
import logging

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import refused

import sim_npu as npu
from sim_npu.device import chips
from sim_npu.device.sanitizer.reports import Sanitizer

GIB = 1 << 30


def nbytes(count):
    return npu.TensorDesc("uint8", (count,))


@pytest.mark.parametrize(
    ("name", "family", "tflops", "memory"),
    [
        ("Ascend910B1", "Ascend910B", 363.7, 60.96),
        ("Ascend910B2", "Ascend910B", 353.9, 60.96),
        ("Ascend910B4-1", "Ascend910B", 245.8, 60.96),
        ("Ascend910_9372", "Ascend910B", 294.9, 61.27),
        ("Ascend310P3", "Ascend310P", 69.5, 19.21),
    ],
)
def test_profiles(name, family, tflops, memory):
    chip = npu.Device(name).chip
    assert (chip.family, round(chip.memory_bytes / GIB, 2)) == (family, memory)
    assert chip.peak_flops / 1e12 == pytest.approx(tflops, abs=0.05)


def test_the_bare_910b_name_is_a_first_generation_chip():
    chip = dataclasses.replace(chips()[0], name="Ascend910B")
    assert (chip.family, chip.has_bf16) == ("Ascend910A", False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": "H100"}, "Ascend910B2"),
        ({"sanitize": "no"}, "strict"),
        ({"jax_device": "x"}, "cpu"),
    ],
)
def test_unknown_options_list_the_known_ones(options, message):
    with pytest.raises(ValueError, match=message):
        npu.Device(**options)


@pytest.mark.parametrize(("asked", "reserved"), [(1, 64), (32, 64), (33, 96)])
def test_allocation_is_padded_and_released_on_drop(device, asked, reserved):
    tensor = device.empty(nbytes(asked))
    alias = npu.Tensor(tensor.desc, tensor.buffer)
    del tensor
    assert device.memory.in_use == reserved
    assert alias.buffer.address % 64 == 0
    del alias
    assert (device.memory.in_use, device.memory.peak) == (0, reserved)


def test_out_of_memory_says_what_is_in_use(device):
    held = device.empty(nbytes(40 * GIB))
    with refused("RT_MEMORY_ALLOCATION", "runtime", match="30 GiB with 40 GiB of 60.96 GiB"):
        device.empty(nbytes(30 * GIB))
    del held
    assert device.empty(nbytes(30 * GIB)).data_size == 30 * GIB


def test_an_unsizable_descriptor_cannot_be_allocated(device):
    with refused("ACL_ERROR_INVALID_PARAM", "runtime"):
        device.empty(npu.TensorDesc("float16", (-1, 4)))


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.int8, np.int64, np.float64, np.bool_, np.complex64]
)
def test_round_trip_is_exact_and_shares_nothing(device, dtype):
    array = (np.arange(24).reshape(4, 6) * (2**40 + 1 if dtype is np.int64 else 1)).astype(dtype).T
    original, tensor = array.copy(), device.tensor(array)
    array[...] = 0
    tensor.numpy()[...] = 0
    np.testing.assert_array_equal(tensor.numpy(), original, strict=True)


def test_jax_arrays_go_in_and_come_out(device):
    tensor = device.tensor(jnp.arange(4, dtype=jnp.bfloat16), format="fractal_nz", host=True)
    assert tensor.desc == npu.TensorDesc("bf16", (4,), "fractal_nz")
    assert isinstance(tensor.jax(), jax.Array)
    assert tensor.jax().tolist() == tensor.host.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="do not fit"):
        device.tensor(np.array([2**40])).jax()


def test_fresh_memory_is_poison_and_zeros_are_zero(device):
    assert np.isnan(device.empty(npu.TensorDesc("bf16", (3,))).numpy()).all()
    assert device.zeros(npu.TensorDesc("int32", (2,))).numpy().tolist() == [0, 0]


def test_copies(device):
    first, second = (device.zeros(npu.TensorDesc("int32", (3,))) for _ in range(2))
    host = npu.host_tensor([9, 9, 9, 9])
    device.copy(first, np.int32([1, 2]))
    device.copy(second, first)
    device.copy(host, second)
    assert host.host.tolist() == [1, 2, 0, 9]
    with refused("RT_PARAM_INVALID", "runtime", match="16 bytes into 12"):
        device.copy(first, host)
    with refused("ACL_ERROR_INVALID_PARAM", "runtime"):
        device.copy(npu.Tensor(first.desc), first)


@pytest.mark.parametrize(
    ("mode", "raised", "logged"),
    [("raise", ["e"], 1), ("strict", ["e", "w"], 0), ("warn", [], 2), ("off", [], 0)],
)
def test_sanitize_modes(caplog, mode, raised, logged):
    sanitizer, seen = Sanitizer(mode), []
    for _ in range(2):
        try:
            sanitizer.report([npu.Finding("w", "warning", "a"), npu.Finding("e", "error", "b")])
        except npu.SanitizerError as error:
            seen = [finding.rule for finding in error.findings]
    assert seen == raised
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == logged
    assert len(sanitizer.findings) == (0 if mode == "off" else 2)


def test_a_noisy_rule_is_bounded_and_hides_no_other():
    sanitizer = Sanitizer("warn")
    sanitizer.report(npu.Finding("noisy", "warning", str(i)) for i in range(5000))
    sanitizer.report([npu.Finding("rare", "error", "")])
    assert len(sanitizer.findings) < 100
    assert sanitizer.findings[-1].rule == "rare"
