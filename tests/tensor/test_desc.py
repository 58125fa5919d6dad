"""Sizes, validity, comparisons, conversions and strings of descriptors."""

import dataclasses
import itertools
import math
import pickle
import random
from fractions import Fraction

import numpy as np
import pytest

from sim_npu.errors import SanitizerError, Status
from sim_npu.tensor import DType, Format, MkiTensorDesc, TensorDesc, align_up


def half(*shape):
    return TensorDesc("float16", shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "atb", "mki"),
    [
        ("float16", (2, 128, 512), 262144, 262144),
        ("int4", (4, 4), 0, 16),
        ("undefined", (4, 4), 16, 0),
        (5, (4, 4), 0, 0),
        ("float", (), 0, 0),
        ("float", (4, 0), 0, 0),
        ("float", (-1, 4), 0, 0),
        ("float", (-2, -2), 0, 0),
        ("int8", (2**31,), 2**31, 2**31),
        ("int8", (2**32 - 1, 2**32 + 1), 2**64 - 1, 2**64 - 1),
        ("int8", (2**32, 2**32), 0, 0),
        ("float16", (2**32 - 1, 2**32 + 1), 0, 0),
    ],
)
def test_bytes_ignore_format_and_strides(dtype, shape, atb, mki):
    for format in "nd", "fractal_nz":
        assert TensorDesc(dtype, shape, format).nbytes == atb
        assert MkiTensorDesc(dtype, shape, format, strides=[7] * len(shape), offset=3).nbytes == mki


@pytest.mark.parametrize(
    ("shape", "atb", "mki"),
    [
        ((2, 3), 6, 6),
        ((), 0, 0),
        ((3, 0), 0, 0),
        ((-2, -3), 0, 0),
        ((2**31 - 1, 2), 2**32 - 2, 2**32 - 2),
        ((2**31, 2), 2**32, 0),
        ((2**30, 2**30, 17), 0, 0),
    ],
)
def test_element_count(shape, atb, mki):
    assert (TensorDesc("int4", shape).numel, MkiTensorDesc("int4", shape).numel) == (atb, mki)


@pytest.mark.parametrize(
    ("value", "multiple", "want"),
    [(0, 512, 0), (1, 512, 512), (513, 512, 1024), (-8, 4, -4), (10, -4, 4), (7, 0, -1)],
)
def test_align_up(value, multiple, want):
    assert align_up(value, multiple) == want


def test_align_up_truncates_toward_zero():
    for value, multiple in itertools.product(range(-40, 41), [-7, -4, -1, 1, 3, 32]):
        quotient = math.trunc(Fraction(value + multiple - 1, multiple))
        assert align_up(value, multiple) == quotient * multiple


def test_numpy_integers_do_not_wrap():
    assert align_up(np.int32(2**31 - 1), 512) == 2**31
    assert TensorDesc("int8", np.int32([2**20, 2**20])).nbytes == 2**40


@pytest.mark.parametrize(
    ("desc", "legal_rank", "legal_size", "status"),
    [
        (half(), False, False, 8),
        (half(1), True, True, 0),
        (half(*[1] * 8), True, True, 0),
        (half(*[1] * 9), False, True, 8),
        (half(*[0] * 9), False, False, 8),
        (half(0, 4), True, False, 9),
        (half(-1, 4), True, False, 9),
        (TensorDesc("int4", (4,)), True, False, 9),
        (half(131072, 1048576), True, True, 0),
        (half(131073, 1048576), True, False, 9),
        (TensorDesc("int8", (274_877_906_945,)), True, False, 9),
        (half(2**62, 2**62), True, False, 9),
    ],
)
def test_validity(desc, legal_rank, legal_size, status):
    assert (desc.has_legal_rank, desc.has_legal_size) == (legal_rank, legal_size)
    assert desc.check() is Status(status)


@pytest.mark.parametrize("kind", [TensorDesc, MkiTensorDesc])
@pytest.mark.parametrize(
    ("shape", "empty"), [((), True), ((4, 0), True), ((-1, 0), True), ((-1,), False), ((1,), False)]
)
def test_emptiness(kind, shape, empty):
    assert kind("int4", shape).is_empty is empty


def test_has_dtype_and_format():
    desc = TensorDesc("bfloat16", (4,))
    assert desc.has_dtype("bf16") and desc.has_dtype(27) and not desc.has_dtype("float16")
    assert desc.has_format("nd") and desc.has_format(2) and not desc.has_format("nchw")
    assert TensorDesc(5).has_dtype(5) and not TensorDesc(5).has_dtype("undefined", 14)


def test_dtype_in_a_list():
    assert half(4).has_dtype("int8", np.float16)
    assert not half(4).has_dtype("int8", "float")
    assert not half(4).has_dtype()


@pytest.mark.parametrize("rank", [0, 1, 8, 9])
def test_has_rank_checks_no_range(rank):
    assert [r for r in range(-1, 12) if half(*[2] * rank).has_rank(r)] == [rank]


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [((), (), 0), ((2, 3), (2, 3), 0), ((4,), (1, 4), 16), ((), (0,), 16), ((2, 3), (3, 2), 8)],
)
def test_shape_comparisons_ignore_dtype_and_format(a, b, status):
    a, b = half(*a), TensorDesc("int8", b, "fractal_nz")
    assert a.compare_shape(b) is b.compare_shape(a) is Status(status)
    assert a.same_shape(b) is (status == 0)


@pytest.mark.parametrize("kind", [TensorDesc, MkiTensorDesc])
def test_equality_is_dtype_format_and_dims(kind):
    fields = list(itertools.product([-1, 1, 5, 14], [(), (4,), (1, 4)], [0, 2, 52, 53]))
    for a, b in itertools.product(fields, repeat=2):
        assert (kind(*a) == kind(*b)) is (a == b)
    assert len({kind(*a) for a in fields * 2}) == len(fields)


def test_mki_equality_ignores_strides_and_offset():
    plain, strided = MkiTensorDesc(1, (2, 3)), MkiTensorDesc(1, (2, 3), strides=(1, 2), offset=4)
    assert plain == strided and hash(plain) == hash(strided)
    assert strided.to_atb() == half(2, 3)
    back = strided.to_atb().to_mki()
    assert (back.strides, back.offset) == ((), 0)


def test_nine_dims_overflow_atb():
    desc, findings = MkiTensorDesc("int8", range(1, 10)), []
    assert desc.to_atb(findings).shape == (1, 2, 3, 4, 5, 6, 7, 8)
    assert [(f.rule, f.severity) for f in findings] == [("tensor.rank-overflow", "error")]
    with pytest.raises(SanitizerError, match="9 dims"):
        desc.to_atb()


@pytest.mark.parametrize("seed", range(4))
def test_any_descriptor_survives_conversion_and_pickling(seed):
    rng = random.Random(seed)
    for _ in range(200):
        dtype, format = rng.randrange(-2, 45), rng.randrange(-2, 56)
        shape = tuple(rng.choices([-1, 0, 1, 2, 3, 128, 2**31], k=rng.randrange(9)))
        desc = TensorDesc(dtype, shape, format)
        mki = desc.to_mki()
        assert (type(mki), mki.dtype, mki.shape, mki.format) == (
            MkiTensorDesc,
            dtype,
            shape,
            format,
        )
        assert mki.to_atb() == desc == pickle.loads(pickle.dumps(desc))


@pytest.mark.parametrize("seed", range(4))
def test_sizes_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(100):
        shape = rng.choices(range(4), k=rng.randint(1, 8))
        array = np.empty(shape, rng.choice(["bool", "float16", "int32", "int64", "complex128"]))
        desc = TensorDesc(array.dtype, shape)
        for dialect in desc, desc.to_mki():
            assert (dialect.numel, dialect.nbytes) == (array.size, array.nbytes)
        assert desc.check() == (0 if array.size else 9)


def test_strings():
    desc = half(2, 128, 512)
    assert str(desc) == "dtype: float16, format: nd, shape:[2, 128, 512]"
    assert str(desc.to_mki()) == "dtype:float16, format:nd, dims:[2, 128, 512]"
    assert desc.dims_string == desc.to_mki().dims_string == "2,128,512"
    assert (
        str(TensorDesc(5, np.array([-1]), 52)) == "dtype: undefined, format: undefined, shape:[-1]"
    )


def test_blank_descriptors():
    assert str(TensorDesc()) == "dtype: undefined, format: undefined, shape:[]"
    assert str(MkiTensorDesc()) == "dtype:undefined, format:undefined, dims:[]"
    for desc in TensorDesc(), MkiTensorDesc():
        assert (desc.dtype, desc.format) == (DType.UNDEFINED, Format.UNDEFINED)
        assert desc.dims_string == ""


@pytest.mark.parametrize("kind", [TensorDesc, MkiTensorDesc])
@pytest.mark.parametrize("name", ["shape", "dtype", "nbytes"])
def test_descriptors_are_immutable(kind, name):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(kind("int8", (4,)), name, 1)


def test_replace_gives_a_fresh_size():
    desc = half(4)
    assert (desc.nbytes, dataclasses.replace(desc, shape=[8]).nbytes) == (8, 16)


@pytest.mark.parametrize("shape", [4, (2.0, 3), "23", None, [[2, 3]]])
def test_malformed_shape_is_refused(shape):
    with pytest.raises(ValueError, match="shape must be a sequence of integers"):
        TensorDesc("float16", shape)
