import numpy as np
import pytest

import sim_npu as npu
from sim_npu import acl
from sim_npu.acl import DataBuffer, TensorDesc
from tests.helpers import refused

MEMORY = npu.host_tensor(np.zeros(4, np.int32))


@pytest.mark.parametrize(
    ("shapes", "empty"),
    [([], False), ([[0, 4], [2, 0]], True), ([[0, 4], []], False), ([[-1, 4]], False)],
)
def test_all_descs_empty(shapes, empty):
    assert acl.all_descs_empty([TensorDesc("float16", shape) for shape in shapes]) is empty


def test_all_buffers_empty_ignores_addresses():
    assert acl.all_buffers_empty([DataBuffer(), DataBuffer(MEMORY, 0)])
    assert not acl.all_buffers_empty([DataBuffer(), DataBuffer(None, 4)])
    assert not acl.all_buffers_empty([])


def test_check_buffers():
    assert acl.check_buffers([DataBuffer(MEMORY), DataBuffer()]) == 0
    assert acl.check_buffers(None, 0) == acl.check_buffers([]) == 0
    assert acl.check_buffers([DataBuffer(), None], 1) == 0
    for bad in None, [None], [DataBuffer(MEMORY), DataBuffer(None, 4)]:
        assert acl.check_buffers(bad) == 100000


@pytest.mark.parametrize("placement", [1, 2])
def test_check_host_tensors(placement):
    device, host = TensorDesc("int32", [4]), TensorDesc("int32", [4], placement=placement)
    constant = TensorDesc("int32", [4], placement=placement, constant=True)
    assert acl.check_host_tensors([device, constant]) == acl.check_host_tensors(None, 0) == 0
    assert acl.check_host_tensors([device, host]) == acl.check_host_tensors(None) == 100000


def grouped(names):
    return [TensorDesc("float", [1], group=name.strip()) for name in names]


@pytest.mark.parametrize(
    ("names", "firsts", "lasts"),
    [(" xx y", [1, 4], [2, 4]), ("xxyy", [0, 2], [1, 3]), ("  ", [], []), ("", [], [])],
)
def test_variadic_groups(names, firsts, lasts):
    assert acl.variadic_groups(grouped(names)) == (firsts, lasts)


@pytest.mark.parametrize("names", ["xyx", "x x"])
def test_a_group_may_not_come_back(names):
    with refused("ACL_ERROR_INVALID_PARAM", "runtime", "acl.group-order"):
        acl.variadic_groups(grouped(names))


def test_the_dialect():
    scalar, dynamic = TensorDesc("float16"), TensorDesc("float16", [-1, 4])
    assert (scalar.is_empty, scalar.nbytes, scalar.to_atb().shape) == (False, 2, (1,))
    assert (dynamic.is_empty, dynamic.is_dynamic, dynamic.nbytes) == (False, True, 0)
    assert [TensorDesc(dtype, [4]).nbytes for dtype in ("int4", "float4_e2m1", -1)] == [4, 32, 0]
    assert TensorDesc.of(MEMORY).placement is acl.Placement.HOST
