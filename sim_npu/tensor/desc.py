"""Tensor descriptors in ATB's and Mki's dialects: sizes, validity, equality and strings."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sim_npu.errors import Check, Finding, SanitizerError, Status
from sim_npu.tensor.codes import DType, Format
from sim_npu.verdict import reporter

RANK_OVERFLOW = Check(
    "tensor.rank-overflow", "error", "ATB has no room for so many dims.", "Merge axes first."
)
MAX_RANK = 8
MAX_TENSOR_BYTES = 256 << 30
_UINT64_MAX = 2**64 - 1
_INT32_MAX = 2**31 - 1


def align_up(value: int, multiple: int) -> int:
    """Rounds up to a multiple as ATB does: dividing toward zero, and giving -1 for multiple 0."""
    if multiple == 0:
        return -1
    value, multiple = operator.index(value), operator.index(multiple)  # NumPy integers wrap.
    padded = value + multiple - 1
    return abs(padded) // abs(multiple) * abs(multiple) * (-1 if padded < 0 else 1)


def _product(shape: tuple[int, ...], unit: int) -> int:
    """`unit` times the dims, or 0 for rank 0, a dim below 1, or a result beyond 64 bits."""
    if not shape or any(size <= 0 for size in shape):
        return 0
    product = unit * math.prod(shape)
    return product if product <= _UINT64_MAX else 0


def mki_numel(shape: tuple[int, ...]) -> int:
    return _product(shape, 1) if max(shape, default=0) <= _INT32_MAX else 0


def _integers(what: str, values: Iterable[int]) -> tuple[int, ...]:
    """A symbolic size of PyTorch's has a `node`, and is kept: `index` would fix its value."""
    try:
        return tuple([size if hasattr(size, "node") else operator.index(size) for size in values])
    except TypeError:
        raise ValueError(f"{what} must be a sequence of integers, got {values!r}.") from None


@dataclass(frozen=True, init=False)
class _Desc:
    dtype: DType
    shape: tuple[int, ...]
    format: Format

    def __init__(self, dtype: Any = -1, shape: Iterable[int] = (), format: Any = None) -> None:
        dtype = DType.of(dtype)
        if format is None:
            format = Format.UNDEFINED if dtype is DType.UNDEFINED else Format.ND
        self.__dict__.update(dtype=dtype, shape=_integers("shape", shape), format=Format.of(format))

    @cached_property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def is_empty(self) -> bool:
        """Rank 0, or a dim of 0. A negative dim is invalid, not empty."""
        return not self.shape or 0 in self.shape

    @property
    def dims_string(self) -> str:
        """The bare dims, as dump files hold them: `2,128,512`."""
        return ",".join(map(str, self.shape))

    def has_dtype(self, *dtypes: Any) -> bool:
        """Whether the dtype is one of those given, in any spelling."""
        return self.dtype in map(DType.of, dtypes)

    def has_format(self, format: Any) -> bool:
        return self.format == Format.of(format)

    def has_rank(self, rank: int) -> bool:
        return self.rank == rank


@dataclass(frozen=True, init=False)
class TensorDesc(_Desc):
    """An ATB descriptor: `TensorDesc("float16", (2, 16, 512), format="nd")`.

    It holds anything that a caller could hand to the device, valid or not; `check` judges it.
    The format defaults to `nd`, except that `TensorDesc()` is ATB's blank, undefined in both.
    """

    def __hash__(self) -> int:
        return hash(self.shape)

    @cached_property
    def numel(self) -> int:
        """The element count; 0 for rank 0, a dim below 1, or overflow."""
        return _product(self.shape, 1)

    @cached_property
    def nbytes(self) -> int:
        """The size in bytes; 0 where `numel` is, and for a dtype that ATB cannot size."""
        return _product(self.shape, self.dtype.atb_size)

    @property
    def has_legal_rank(self) -> bool:
        return 1 <= self.rank <= MAX_RANK

    @property
    def has_legal_size(self) -> bool:
        return 0 < self.nbytes <= MAX_TENSOR_BYTES

    def check(self) -> Status:
        """The status that a launch gives for this shape."""
        if not self.has_legal_rank:
            return Status.ERROR_INVALID_TENSOR_DIM
        return Status.NO_ERROR if self.has_legal_size else Status.ERROR_INVALID_TENSOR_SIZE

    def same_shape(self, other: "TensorDesc") -> bool:
        """Whether rank and dims agree. `==` also compares dtype and format."""
        return self.shape == other.shape

    def compare_shape(self, other: "TensorDesc") -> Status:
        """How the two shapes differ, as a status. Dtype and format play no part."""
        if self.rank != other.rank:
            return Status.ERROR_INVALID_TENSOR_DIM_NUM
        return Status.NO_ERROR if self.same_shape(other) else Status.ERROR_INVALID_TENSOR_DIM

    def to_mki(self) -> "MkiTensorDesc":
        return MkiTensorDesc(self.dtype, self.shape, self.format)

    def __str__(self) -> str:
        return f"dtype: {self.dtype}, format: {self.format}, shape:{list(self.shape)}"


@dataclass(frozen=True, init=False)
class MkiTensorDesc(_Desc):
    """A descriptor of Mki, ATB's kernel layer. Strides and offset play no part in equality."""

    strides: tuple[int, ...] = field(compare=False)
    offset: int = field(compare=False)

    def __init__(
        self,
        dtype: Any = -1,
        shape: Iterable[int] = (),
        format: Any = None,
        strides: Iterable[int] = (),
        offset: int = 0,
    ) -> None:
        super().__init__(dtype, shape, format)
        self.__dict__.update(strides=_integers("strides", strides), offset=offset)

    @property
    def numel(self) -> int:
        """As `TensorDesc.numel`, and also 0 if a dim is beyond int32."""
        return mki_numel(self.shape)

    @property
    def nbytes(self) -> int:
        """As `TensorDesc.nbytes`, with Mki's element sizes."""
        return _product(self.shape, self.dtype.mki_size)

    def to_atb(self, findings: list[Finding] | None = None) -> TensorDesc:
        """Drops strides and offset.

        ATB has room for 8 dims, and converting more corrupts its memory. That raises
        `SanitizerError`; given a `findings` list, it is appended there and 8 dims are kept.
        """
        if self.rank > MAX_RANK:
            problem = f"Converting ({self}) to ATB writes {self.rank} dims into room for {MAX_RANK}"
            report(RANK_OVERFLOW.finding(problem), findings)
        return TensorDesc(self.dtype, self.shape[:MAX_RANK], self.format)

    def __str__(self) -> str:
        return f"dtype:{self.dtype}, format:{self.format}, dims:{list(self.shape)}"


def report(finding: Finding, findings: list[Finding] | None) -> None:
    """Collects a finding if the caller gave a list for that, and raises it otherwise."""
    if findings is None:
        raise SanitizerError([reporter.tell(finding, raised=True)])
    findings.append(finding)
