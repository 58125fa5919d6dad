"""Emptiness, comparisons, conversions, copies and strings of tensors and packs."""

import itertools
import random

import numpy as np
import pytest

from sim_npu.errors import SanitizerError
from sim_npu.tensor import (
    Buffer,
    MkiTensor,
    MkiTensorDesc,
    Tensor,
    TensorDesc,
    VariantPack,
    copy_tensors,
    have_descs,
    rebind_tensors,
)

A = TensorDesc("float16", (2, 128, 512))
B = TensorDesc("int32", (2,))


def bound(desc, data_size=8):
    """A tensor with addresses of its own."""
    return Tensor(desc, Buffer(8), np.zeros(2, np.int32), data_size)


def memory(tensor):
    return id(tensor.buffer), id(tensor.host), tensor.data_size


def pack(inputs, outputs):
    return VariantPack([bound(d) for d in inputs], [bound(d) for d in outputs])


@pytest.mark.parametrize("shape", [(), (0, 4), (-1,), (4,)])
def test_an_empty_tensor_has_no_dims_no_size_and_no_address(shape):
    for buffer, host, size in itertools.product([None, Buffer(0)], [None, np.zeros(0)], [0, 4]):
        tensor = Tensor(TensorDesc("int8", shape), buffer, host, size)
        want = shape in [(), (0, 4)] and buffer is None and host is None and size == 0
        assert tensor.is_empty is tensor.to_mki().is_empty is want


def test_data_size_is_the_callers_claim():
    assert Tensor().is_empty
    assert (Tensor(B).data_size, Tensor(B, Buffer(64)).data_size) == (0, 8)
    wrong = bound(A, data_size=3)
    assert (wrong.data_size, wrong.desc.nbytes, wrong.desc.check()) == (3, 262144, 0)


def test_have_descs():
    tensors = [bound(A), bound(B)]
    assert have_descs(tensors, (A, B)) and have_descs([], [])
    for descs in [], [A], [B, A], [A, B, B], [A, TensorDesc("int32", (2,), "nchw")]:
        assert not have_descs(tensors, descs)


@pytest.mark.parametrize(
    ("inputs", "outputs", "same_inputs", "same"),
    [
        ([A, B], [A], True, True),
        ([A, B], [B], True, False),
        ([A, B], [], True, False),
        ([B, A], [A], False, False),
        ([A], [B, A], False, False),
    ],
)
def test_pack_descriptors(inputs, outputs, same_inputs, same):
    for a, b in itertools.permutations([pack([A, B], [A]), pack(inputs, outputs)]):
        assert (a.same_input_descs(b), a.same_descs(b)) == (same_inputs, same)


def test_empty_packs_are_equal():
    a, b = VariantPack(), VariantPack()
    assert a.same_descs(b) and a.same_input_descs(b) and a.same_addresses(b)


def test_pack_addresses_are_device_addresses_only():
    x, y, null = bound(A), bound(A), Tensor()
    base = VariantPack([x, null], [y])
    relabelled = Tensor(B, x.buffer, None, 1), Tensor(B, host=np.zeros(2))
    assert base.same_addresses(VariantPack(relabelled, [y]))
    for other in ([y, null], [y]), ([x, null], [x]), ([x], [y]), ([x], [null, y]), ([x, y], [y]):
        assert not base.same_addresses(VariantPack(*other))


def test_conversions_share_memory_and_validate_nothing():
    tensor = bound(TensorDesc(5, (-1, 0), 99), data_size=3)
    mki = tensor.to_mki()
    assert (type(mki), mki.desc) == (MkiTensor, MkiTensorDesc(5, (-1, 0), 99))
    back = mki.to_atb()
    assert (type(back), back.desc) == (Tensor, tensor.desc)
    assert memory(tensor) == memory(mki) == memory(back)


def test_nine_dims_overflow_atb():
    tensor, findings = MkiTensor(MkiTensorDesc("int8", [2] * 9), Buffer(512)), []
    converted = tensor.to_atb(findings)
    assert (converted.shape, converted.data_size) == ((2,) * 8, 512)
    assert [f.rule for f in findings] == ["tensor.rank-overflow"]
    with pytest.raises(SanitizerError):
        tensor.to_atb()


@pytest.mark.parametrize("original", [bound(A, data_size=0), bound(A).to_mki()])
def test_a_copy_shares_memory_and_misses_later_edits(original):
    before = type(original), original.desc, memory(original)
    (copy,) = copy_tensors([original])
    original.desc, original.buffer, original.data_size = type(original.desc)(), None, 99
    assert (type(copy), copy.desc, memory(copy)) == before


def test_a_pack_snapshot_misses_later_edits():
    original = pack([A], [B])
    snapshot = original.copy()
    assert snapshot.same_addresses(original)
    original.inputs[0].desc = B
    original.outputs.clear()
    assert snapshot.same_descs(pack([A], [B]))


@pytest.mark.parametrize(("count", "want"), [(0, []), (1, [A]), (3, [A, B, TensorDesc()])])
def test_rebinding_keeps_descriptors_and_takes_the_rest(count, want):
    source = [bound(TensorDesc("int8", (7,)), data_size=i) for i in range(count)]
    rebound = rebind_tensors([bound(A), bound(B)], source)
    assert [t.desc for t in rebound] == want
    assert list(map(memory, rebound)) == list(map(memory, source))


@pytest.mark.parametrize("seed", range(10))
def test_a_rebound_pack_has_the_old_descriptors_and_the_new_addresses(seed):
    rng = random.Random(seed)
    counts = rng.randint(1, 5), rng.randint(0, 3)
    old, new = (pack(*(rng.choices([A, B], k=k) for k in counts)) for _ in range(2))
    rebound = old.rebind(new)
    assert rebound.same_descs(old) and rebound.same_addresses(new)
    assert not old.same_addresses(new)


@pytest.mark.parametrize("size", [262144, 7])
def test_strings_print_the_stored_size(size):
    tensor = bound(A, size)
    assert str(tensor) == f"dtype: float16, format: nd, shape:[2, 128, 512], dataSize:{size}"
    assert str(tensor.to_mki()) == f"dtype:float16, format:nd, dims:[2, 128, 512], dataSize:{size}"


def test_strings_of_blank_tensors():
    assert str(Tensor()) == "dtype: undefined, format: undefined, shape:[], dataSize:0"
    assert str(MkiTensor()) == "dtype:undefined, format:undefined, dims:[], dataSize:0"
