"""The dtype and format tables."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.tensor import DType, Format

# Code, ACL name, printed name, bytes in (ATB, Mki, ACL), NumPy name.
DTYPES = [
    (-1, "ACL_DT_UNDEFINED", "undefined", (1, 0, 0), None),
    (0, "ACL_FLOAT", "float", (4, 4, 4), "float32"),
    (1, "ACL_FLOAT16", "float16", (2, 2, 2), "float16"),
    (2, "ACL_INT8", "int8", (1, 1, 1), "int8"),
    (3, "ACL_INT32", "int32", (4, 4, 4), "int32"),
    (4, "ACL_UINT8", "uint8", (1, 1, 1), "uint8"),
    (6, "ACL_INT16", "int16", (2, 2, 2), "int16"),
    (7, "ACL_UINT16", "uint16", (2, 2, 2), "uint16"),
    (8, "ACL_UINT32", "uint32", (4, 4, 4), "uint32"),
    (9, "ACL_INT64", "int64", (8, 8, 8), "int64"),
    (10, "ACL_UINT64", "uint64", (8, 8, 8), "uint64"),
    (11, "ACL_DOUBLE", "double", (8, 8, 8), "float64"),
    (12, "ACL_BOOL", "bool", (1, 1, 1), "bool"),
    (13, "ACL_STRING", "string", (32, 0, 0), None),
    (16, "ACL_COMPLEX64", "complex64", (8, 8, 8), "complex64"),
    (17, "ACL_COMPLEX128", "complex128", (16, 16, 16), "complex128"),
    (27, "ACL_BF16", "bf16", (2, 2, 2), "bfloat16"),
    (29, "ACL_INT4", "int4", (0, 1, 1), "int4"),
    (30, "ACL_UINT1", "uint1", (0, 1, 1), None),
    (33, "ACL_COMPLEX32", "complex32", (0, 4, 4), None),
    (34, "ACL_HIFLOAT8", "hifloat8", (1, 1, 1), None),
    (35, "ACL_FLOAT8_E5M2", "float8_e5m2", (1, 1, 1), "float8_e5m2"),
    (36, "ACL_FLOAT8_E4M3FN", "float8_e4m3fn", (1, 1, 1), "float8_e4m3fn"),
    (37, "ACL_FLOAT8_E8M0", "float8_e8m0", (1, 1, 1), "float8_e8m0fnu"),
    (38, "ACL_FLOAT6_E3M2", "float6_e3m2", (0, 1, 8), "float6_e3m2fn"),
    (39, "ACL_FLOAT6_E2M3", "float6_e2m3", (0, 1, 8), "float6_e2m3fn"),
    (40, "ACL_FLOAT4_E2M1", "float4_e2m1", (0, 1, 8), "float4_e2m1fn"),
    (41, "ACL_FLOAT4_E1M2", "float4_e1m2", (0, 1, 8), None),
]
FORMATS = {
    -1: "undefined",
    0: "nchw",
    1: "nhwc",
    2: "nd",
    3: "nc1hwc0",
    4: "fractal_z",
    12: "nc1hwc0_c04",
    16: "hwcn",
    27: "ndhwc",
    29: "fractal_nz",
    30: "ncdhw",
    32: "ndc1hwc0",
    33: "fractal_z_3d",
    35: "nc",
    47: "ncl",
    50: "fractal_nz_c0_16",
    51: "fractal_nz_c0_32",
}


def test_the_tables_are_complete():
    assert list(DType) == [row[0] for row in DTYPES]
    assert list(Format) == list(FORMATS)


@pytest.mark.parametrize(("code", "acl_name", "name", "sizes", "numpy"), DTYPES)
def test_dtype(code, acl_name, name, sizes, numpy):
    dtype = DType(code)
    assert (str(dtype), f"{dtype:>20}", dtype.acl_name) == (name, name.rjust(20), acl_name)
    assert (dtype.atb_size, dtype.mki_size, dtype.acl_size) == sizes
    assert dtype is DType.from_name(name) is DType.of(name) is DType.of(np.int64(code))
    if numpy is None:
        with pytest.raises(ValueError, match="NumPy has no dtype"):
            _ = dtype.numpy
    else:
        assert dtype.numpy.name == numpy
        assert dtype is DType.of(numpy) is DType.of(dtype.numpy) is DType.of(dtype.numpy.type)


@pytest.mark.parametrize(("code", "name"), FORMATS.items())
def test_format(code, name):
    assert str(Format(code)) == name
    assert Format(code) is Format.from_name(name) is Format.of(name) is Format.of(code)
    acl_name = "ACL_FRACTAL_Z_3D" if code == 33 else f"ACL_FORMAT_{name.upper()}"
    assert Format(code).acl_name == acl_name


@pytest.mark.parametrize(("code", "strip"), [(52, 2), (53, 4), (54, 8)])
def test_formats_that_only_acl_knows(code, strip):
    assert str(Format(code)) == "undefined"
    assert Format(code).acl_name == f"ACL_FORMAT_FRACTAL_NZ_C0_{strip}"


@pytest.mark.parametrize("kind", [DType, Format])
@pytest.mark.parametrize("code", [-2, 5, 28, 1000])
def test_unlisted_codes_print_as_undefined_and_keep_their_number(kind, code):
    value = kind.of(code)
    assert str(value) == "undefined"
    assert value == code == pickle.loads(pickle.dumps(value))
    assert len({value, kind(code), kind.UNDEFINED}) == 2


def test_sizes_of_an_unlisted_dtype():
    assert (DType(5).atb_size, DType(5).mki_size, DType(5).acl_size) == (0, 0, 8)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "FLOAT16", "ND", " nd", ""])
def test_atb_lookup_is_exact(name):
    assert DType.from_name(name) is DType.UNDEFINED
    assert Format.from_name(name) is Format.UNDEFINED


def test_jax_scalar_types_are_dtypes():
    assert DType.of(jnp.bfloat16) is DType.BF16


@pytest.mark.parametrize("value", ["fp16", "", None, 1.5, True, (2, 3), object, Format.ND])
def test_unknown_dtype_is_refused(value):
    with pytest.raises(ValueError, match=r"Unknown dtype .* Use one of: .*bfloat16"):
        DType.of(value)


@pytest.mark.parametrize("value", ["nz", "", None, 2.0, True, DType.INT8])
def test_unknown_format_is_refused(value):
    with pytest.raises(ValueError, match=r"Unknown format .* Use one of: .*fractal_nz"):
        Format.of(value)
