"""Data types and formats, in the numbering that ACL, ATB and Mki share."""

import enum
import functools
import numbers
from typing import Any, Self

import ml_dtypes
import numpy as np


class _Code(enum.IntEnum):
    """A code that prints as ATB prints it. Unlisted numbers pass through, as on the device."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, numbers.Integral):
            return None
        code = int.__new__(cls, int(value))
        code._name_, code._value_ = "UNDEFINED", int(value)
        return code

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.value,)  # By number: every unlisted code has the same name.

    @classmethod
    def from_name(cls, name: str) -> Self:
        """ATB's own lookup: exact and case-sensitive, with `UNDEFINED` for an unknown name."""
        return next((code for code in cls if str(code) == name), cls(-1))


def _is_number(value: Any) -> bool:
    """Whether it is a bare code. A flag, or a format given for a dtype, is a misplaced argument."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool | _Code)


class DType(_Code):
    """An element type. `DType.of` takes ATB's or NumPy's spelling."""

    UNDEFINED = -1
    FLOAT = 0
    FLOAT16 = 1
    INT8 = 2
    INT32 = 3
    UINT8 = 4
    INT16 = 6
    UINT16 = 7
    UINT32 = 8
    INT64 = 9
    UINT64 = 10
    DOUBLE = 11
    BOOL = 12
    STRING = 13
    COMPLEX64 = 16
    COMPLEX128 = 17
    BF16 = 27
    INT4 = 29
    UINT1 = 30
    COMPLEX32 = 33
    HIFLOAT8 = 34
    FLOAT8_E5M2 = 35
    FLOAT8_E4M3FN = 36
    FLOAT8_E8M0 = 37
    FLOAT6_E3M2 = 38
    FLOAT6_E2M3 = 39
    FLOAT4_E2M1 = 40
    FLOAT4_E1M2 = 41

    @classmethod
    def of(cls, value: Any) -> "DType":
        """The dtype for a code, a name (`"bf16"`, `"bfloat16"`) or a NumPy or JAX dtype."""
        if isinstance(value, cls):
            return value
        if _is_number(value):
            return cls(int(value))
        try:
            return _BY_NAME[value] if isinstance(value, str) else _BY_NUMPY[np.dtype(value or "V")]
        except (KeyError, TypeError):
            known = ", ".join(sorted(_BY_NAME))
            raise ValueError(f"Unknown dtype {value!r}. Use one of: {known}.") from None

    @functools.cached_property
    def numpy(self) -> np.dtype:
        """The NumPy dtype; raises `ValueError` where there is none."""
        if self not in _NUMPY:
            raise ValueError(f"NumPy has no dtype for {self} (code {self.value}).")
        return _NUMPY[self]

    @property
    def acl_name(self) -> str:
        """The name of ACL's constant, such as `ACL_BF16`."""
        return "ACL_DT_UNDEFINED" if self.name == "UNDEFINED" else f"ACL_{self.name}"

    @property
    def atb_size(self) -> int:
        """Bytes per element in ATB; 0 makes every tensor of this type 0 bytes."""
        return self._sizes[0]

    @property
    def mki_size(self) -> int:
        """Bytes per element in Mki, ATB's kernel layer."""
        return self._sizes[1]

    @property
    def acl_size(self) -> int:
        """Bytes per element in ACL."""
        return self._sizes[2]

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return _SIZES.get(self, (0, 0, 8))


_NUMPY = {
    dtype: np.dtype(numpy)
    for dtype, numpy in {
        DType.FLOAT: np.float32,
        DType.FLOAT16: np.float16,
        DType.INT8: np.int8,
        DType.INT32: np.int32,
        DType.UINT8: np.uint8,
        DType.INT16: np.int16,
        DType.UINT16: np.uint16,
        DType.UINT32: np.uint32,
        DType.INT64: np.int64,
        DType.UINT64: np.uint64,
        DType.DOUBLE: np.float64,
        DType.BOOL: np.bool_,
        DType.COMPLEX64: np.complex64,
        DType.COMPLEX128: np.complex128,
        DType.BF16: ml_dtypes.bfloat16,
        DType.INT4: ml_dtypes.int4,
        DType.FLOAT8_E5M2: ml_dtypes.float8_e5m2,
        DType.FLOAT8_E4M3FN: ml_dtypes.float8_e4m3fn,
        DType.FLOAT8_E8M0: ml_dtypes.float8_e8m0fnu,
        DType.FLOAT6_E3M2: ml_dtypes.float6_e3m2fn,
        DType.FLOAT6_E2M3: ml_dtypes.float6_e2m3fn,
        DType.FLOAT4_E2M1: ml_dtypes.float4_e2m1fn,
    }.items()
}
_BY_NUMPY = {numpy: dtype for dtype, numpy in _NUMPY.items()}
_BY_NAME = {numpy.name: dtype for dtype, numpy in _NUMPY.items()} | {str(d): d for d in DType}

# Bytes per element in ATB, Mki and ACL. They agree with NumPy except as listed.
_SIZES = {dtype: (numpy.itemsize,) * 3 for dtype, numpy in _NUMPY.items()} | {
    DType.UNDEFINED: (1, 0, 0),
    DType.STRING: (32, 0, 0),
    DType.INT4: (0, 1, 1),
    DType.UINT1: (0, 1, 1),
    DType.COMPLEX32: (0, 4, 4),
    DType.HIFLOAT8: (1, 1, 1),
    DType.FLOAT6_E3M2: (0, 1, 8),
    DType.FLOAT6_E2M3: (0, 1, 8),
    DType.FLOAT4_E2M1: (0, 1, 8),
    DType.FLOAT4_E1M2: (0, 1, 8),
}


class Format(_Code):
    """A memory layout tag. It labels bytes and never rearranges them."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51

    @classmethod
    def of(cls, value: Any) -> "Format":
        """The format for a code or a name such as `"nd"` or `"fractal_nz"`."""
        if isinstance(value, cls):
            return value
        if _is_number(value):
            return cls(int(value))
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"Unknown format {value!r}. Use one of: {', '.join(map(str, cls))}.")

    @property
    def acl_name(self) -> str:
        """The name of ACL's constant, such as `ACL_FORMAT_ND`."""
        return _IRREGULAR_ACL_FORMATS.get(self, f"ACL_FORMAT_{self.name}")


# Only ACL knows the last three; ATB prints them as undefined.
_IRREGULAR_ACL_FORMATS: dict[int, str] = {
    Format.FRACTAL_Z_3D: "ACL_FRACTAL_Z_3D",
    52: "ACL_FORMAT_FRACTAL_NZ_C0_2",
    53: "ACL_FORMAT_FRACTAL_NZ_C0_4",
    54: "ACL_FORMAT_FRACTAL_NZ_C0_8",
}
