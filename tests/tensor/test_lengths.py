"""The arrays that attention operators read through host addresses."""

import numpy as np
import pytest

from sim_npu.errors import LaunchError, SanitizerError, Status
from sim_npu.tensor import (
    Buffer,
    Tensor,
    TensorDesc,
    host_lengths,
    host_tensor,
    host_values,
    mask_use_status,
)

DEVICE_ONLY = Tensor(TensorDesc("int32", (2,)), Buffer(8))


def kinds(findings):
    return [(finding.rule, finding.severity) for finding in findings]


def test_lengths_are_flat_unvalidated_and_not_compared():
    context, query = host_lengths(host_tensor([[1, 2, 3], [0, -5, 6]]), host_tensor([9]))
    assert (context.tolist(), query.tolist()) == ([1, 2, 3, 0, -5, 6], [9])
    assert context.dtype == query.dtype == np.int32


def test_query_lengths_are_empty_unless_needed():
    assert host_lengths(host_tensor([4]), host_tensor([1])).query.tolist() == [1]
    assert host_lengths(host_tensor([4])).query.tolist() == []


@pytest.mark.parametrize(
    ("context", "query", "name"),
    [
        (DEVICE_ONLY, None, "context"),
        (Tensor(), None, "context"),
        (DEVICE_ONLY, DEVICE_ONLY, "context"),
        (host_tensor([4]), DEVICE_ONLY, "query"),
    ],
)
def test_lengths_need_a_host_address_context_first(context, query, name):
    with pytest.raises(LaunchError, match=f"{name} lengths: expected host data") as error:
        host_lengths(context, query)
    assert (error.value.status, error.value.phase) == (Status.ERROR_INVALID_PARAM, "setup")


def test_bytes_are_read_as_int32_whatever_the_dtype():
    assert host_values(host_tensor(np.int64([5, 6, 7]))).tolist() == [5, 0, 6]
    assert host_values(host_tensor(np.float32([1]))).tolist() == [0x3F800000]


@pytest.mark.parametrize(
    ("shape", "want"), [((2,), [7, 8]), ((), []), ((0,), []), ((-1,), []), ((2**31,), [])]
)
def test_the_count_is_mkis_element_count(shape, want):
    tensor = Tensor(TensorDesc("int32", shape), Buffer(12), np.int32([7, 8, 9]))
    assert host_values(tensor).tolist() == want


def test_each_read_is_a_copy_of_the_callers_array():
    array = np.int32([3, 4])
    tensor = host_tensor(array)
    first = host_lengths(tensor, tensor)
    array += 1
    assert first.context.tolist() == first.query.tolist() == [3, 4]
    assert host_lengths(tensor).context.tolist() == [4, 5]


def test_narrow_lengths_are_over_read():
    tensor, findings = host_tensor(np.int16([1, 2])), []
    assert host_lengths(tensor, findings=findings).context.tolist() == [0x20001, -1]
    assert kinds(findings) == [("tensor.host-overread", "error")]
    with pytest.raises(SanitizerError, match="2 int32 values from a host buffer of 4 bytes"):
        host_lengths(tensor)


@pytest.mark.parametrize("seed", range(10))
def test_lengths_come_in_row_major_order_whatever_the_strides(seed):
    rng = np.random.default_rng(seed)
    array = rng.integers(-(2**31), 2**31, rng.integers(1, 5, rng.integers(1, 4)), np.int32)
    for view in array, array.T, array[::-2]:
        assert host_values(host_tensor(view)).tolist() == list(view.flat)


@pytest.mark.parametrize(("position", "needed"), [(0, False), (1, True), (5, True)])
def test_mask_status_is_empty_when_unneeded_or_past_the_last_input(position, needed):
    findings = []
    status = mask_use_status([DEVICE_ONLY], position, 2, needed=needed, findings=findings)
    assert (status.tolist(), findings) == ([], [])


def test_mask_status_without_a_host_address_is_all_ones():
    assert mask_use_status([DEVICE_ONLY], 0, 3).tolist() == [1, 1, 1]


def test_mask_status_without_a_host_address_is_a_warning():
    findings = []
    assert mask_use_status([DEVICE_ONLY], 0, 3, findings=findings).tolist() == [1, 1, 1]
    assert kinds(findings) == [("tensor.status-without-host", "warning")]


@pytest.mark.parametrize("claimed", [1, 3, 4])
def test_mask_status_takes_batch_values_whatever_its_own_length(claimed):
    host = np.int32([1, 0, 7, 1])
    status = mask_use_status([Tensor(), Tensor(TensorDesc("int32", [claimed]), host=host)], 1, 3)
    host[:] = 0
    assert status.tolist() == [1, 0, 7]


def test_short_mask_status_is_over_read():
    inputs, findings = [host_tensor([0])], []
    assert mask_use_status(inputs, 0, 3, findings=findings).tolist() == [0, -1, -1]
    assert kinds(findings) == [("tensor.host-overread", "error")]
    with pytest.raises(SanitizerError, match="maskUseStatus"):
        mask_use_status(inputs, 0, 3)
