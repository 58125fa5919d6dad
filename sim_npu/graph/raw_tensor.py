"""RawTensor: a graph's record of one whole piece of storage, in PyPTO's dialect."""

import enum
import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from sim_npu.tensor import DType, Format, TensorDesc

DYNAMIC_BYTES = 2**63 - 1
"""The size of a tensor with a dynamic axis."""

# PyPTO's types in the order of their codes: name, bytes an element, and ACL's type if it has one.
_TYPES = (
    *(("INT4", 1, DType.INT4), ("INT8", 1, DType.INT8), ("INT16", 2, DType.INT16)),
    *(("INT32", 4, DType.INT32), ("INT64", 8, DType.INT64), ("FP8", 1, None)),
    *(("FP16", 2, DType.FLOAT16), ("FP32", 4, DType.FLOAT), ("BF16", 2, DType.BF16)),
    *(("HF4", 1, None), ("HF8", 1, DType.HIFLOAT8), ("UINT8", 1, DType.UINT8)),
    *(("UINT16", 2, DType.UINT16), ("UINT32", 4, DType.UINT32), ("UINT64", 8, DType.UINT64)),
    *(("BOOL", 1, DType.BOOL), ("DOUBLE", 8, DType.DOUBLE), ("FP8E4M3", 1, DType.FLOAT8_E4M3FN)),
    *(("FP8E5M2", 1, DType.FLOAT8_E5M2), ("FP8E8M0", 1, DType.FLOAT8_E8M0)),
    *(("FP4_E2M1X2", 1, None), ("FP4_E1M2X2", 1, None)),
    *(("FP4_E2M1", 1, DType.FLOAT4_E2M1), ("FP4_E1M2", 1, DType.FLOAT4_E1M2)),
)
_FORMATS = (
    *(Format.ND, Format.FRACTAL_NZ, Format.NC1HWC0),
    *(Format.NDC1HWC0, Format.FRACTAL_Z, Format.FRACTAL_Z_3D),
)
_NZ = 1

RawType = enum.IntEnum("RawType", {f"DT_{name}": code for code, (name, *_) in enumerate(_TYPES)})  # type: ignore[misc]


def _type_code(dtype: Any) -> int:
    """A plain integer is PyPTO's code. Anything else is a name or a type, in any spelling."""
    if isinstance(dtype, int) and not isinstance(dtype, DType):
        return int(dtype)
    if isinstance(dtype, str) and dtype in RawType.__members__:
        return RawType[dtype].value
    known = [acl for *_, acl in _TYPES]
    if DType.of(dtype) not in known:
        raise ValueError(f"PyPTO has no type for {DType.of(dtype)}.")
    return known.index(DType.of(dtype))


def _format_code(format: Any) -> int:
    if isinstance(format, int) and not isinstance(format, Format):
        return format
    if Format.of(format) not in _FORMATS:
        raise ValueError(f"PyPTO has no format for {Format.of(format)}.")
    return _FORMATS.index(Format.of(format))


class RawTensor:
    """Storage that views refer to by `id`. It has identity, and cannot be copied.

    `dtype` and `format` hold PyPTO's codes, which differ from ACL's; the constructor also takes
    names such as `"DT_FP16"`, `"float16"` or `"fractal_nz"`. A negative dim is dynamic. An `id` of
    -1 draws the next of a process-wide counter; any other is taken as it is.
    """

    _ids = itertools.count()

    def __init__(
        self,
        dtype: Any,
        shape: Iterable[int],
        format: Any = 0,
        symbol: str = "",
        id: int = -1,
        alias_id: int = -1,
    ) -> None:
        self.dtype, self.format = _type_code(dtype), _format_code(format)
        self.shape = TensorDesc(shape=shape).shape
        self.symbolic_shape: tuple[int | str, ...] = self.shape
        self.symbol, self.alias_id = symbol, alias_id
        self.id = self.memory_id = next(RawTensor._ids) if id == -1 else id
        self.is_dummy = False
        self.ref_count = 0

    @staticmethod
    def restore_counter(next_id: int = 0) -> int:
        """Sets the id that is drawn next, as loading a function does. Returns the one replaced."""
        replaced, RawTensor._ids = RawTensor._ids, itertools.count(next_id)
        return next(replaced)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A RawTensor has identity and cannot be copied. Use to_json and from_json.")

    @property
    def effective_id(self) -> int:
        return self.id if self.alias_id == -1 else self.alias_id

    @property
    def numel(self) -> int:
        """The signed product of the shape, and so 1 for a scalar."""
        return math.prod(self.shape)

    @property
    def _type(self) -> tuple[str, int, DType | None]:
        if not 0 <= self.dtype < len(_TYPES):
            raise ValueError(
                f"Expected a PyPTO type code 0 to {len(_TYPES) - 1}, got {self.dtype}."
            )
        return _TYPES[self.dtype]

    @property
    def nbytes(self) -> int:
        """`DYNAMIC_BYTES` if an axis is dynamic. Being a dummy does not change it."""
        return DYNAMIC_BYTES if min(self.shape, default=0) < 0 else self.numel * self._type[1]

    @property
    def desc(self) -> TensorDesc:
        """As ATB would describe it; undefined where ATB has no such type or format."""
        format = _FORMATS[self.format] if 0 <= self.format < len(_FORMATS) else Format.UNDEFINED
        dtype = self._type[2]
        return TensorDesc(DType.UNDEFINED if dtype is None else dtype, self.shape, format)

    def reuse(self, source: "RawTensor") -> "RawTensor":
        """Takes over the storage of `source`, and returns the record that now stands for this."""
        if (self.dtype, self.numel) != (source.dtype, source.numel):
            pair = f"{self.type_string()} and {source.type_string()}"
            raise ValueError(f"Reuse needs equal types and element counts, got {pair}.")
        if self.shape == source.shape:
            return source
        self.alias_id = source.effective_id
        return self

    def set_dummy(self, dummy: bool = True) -> None:
        self.is_dummy = dummy

    def add_ref(self, step: int) -> int:
        """Counts a handle gained (+1) or lost (-1), and returns the count. It may go below 0."""
        if step not in (1, -1):
            raise ValueError(f"A reference count changes by +1 or -1, got {step!r}.")
        self.ref_count += step
        return self.ref_count

    def type_string(self) -> str:
        """For example `<2 x 128 x DT_FP16>`."""
        dims = "".join(f"{dim} x " for dim in self.shape)
        return f"<{dims}DT_{self._type[0]}{'_NZ' if self.format == _NZ else ''}>"

    def ssa_string(self, *, show_type: bool = True, show_symbol: bool = True) -> str:
        """For example `<2 x 128 x DT_FP16> @7"q"`."""
        symbol = f'"{self.symbol}"' if show_symbol and self.symbol else ""
        return f"{self.type_string() + ' ' if show_type else ''}@{self.effective_id}{symbol}"

    def __str__(self) -> str:
        return self.ssa_string()

    def __repr__(self) -> str:
        return f"RawTensor.from_json({self.to_json()})"

    def to_json(self) -> dict[str, Any]:
        """PyPTO's record, with sorted keys. The dummy flag and the counts are not part of it."""
        alias = {} if self.alias_id == -1 else {"actual_rawmagic": self.alias_id}
        record = {"datatype": self.dtype, "format": self.format, "kind": 0, "rawmagic": self.id}
        symbol = {"symbol": self.symbol} if self.symbol else {}
        return {**alias, **record, "rawshape": list(self.shape), **symbol}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Reads PyPTO's record. Older ones lack `format`; the oldest name their type too."""
        if not isinstance(record, Mapping):
            raise ValueError(f"A RawTensor record is a JSON object, got {reprlib.repr(record)}.")

        def field(key: str, kind: type, default: Any = None) -> Any:
            value: Any = record.get(key, default)
            if type(value) is not kind or (isinstance(value, list) and {*map(type, value)} - {int}):
                wanted = {int: "an integer", str: "a string", list: "a list of integers"}[kind]
                got = reprlib.repr(value) if key in record else "none"
                raise ValueError(f"RawTensor key {key!r}: expected {wanted}, got {got}.")
            return value

        named = (
            isinstance(record.get("datatype"), str) and record["datatype"] in RawType.__members__
        )
        if (kind := field("kind", int, 0 if named else None)) != 0:
            raise ValueError(
                f"RawTensor key 'kind': expected 0, got {kind}, which is another record."
            )
        return cls(
            field("datatype", str if named else int),
            field("rawshape", list),
            field("format", int, 0),
            field("symbol", str, ""),
            field("rawmagic", int),
            field("actual_rawmagic", int, -1),
        )
