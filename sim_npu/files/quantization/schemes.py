"""How vLLM-Ascend holds a quantised matrix on an A2 or an A3, once it has loaded it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from sim_npu.errors import UnsupportedError


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    """Of a weight, as it lies in device memory."""
    int8_rows: bool
    """Whether activations are quantised too."""
    column_bytes: int
    """Of the scales, offsets and biases of an output, with the copies that loading makes."""
    row_bytes: int = 0
    """Of those of an input."""
    group: int = 0
    """How many rows share their `column_bytes`, where not all do."""

    def nbytes(self, rows: int, columns: int) -> int:
        """`rows` is the input's width."""
        groups = -(-rows // self.group) if self.group else 1
        scales = columns * groups * self.column_bytes + rows * self.row_bytes
        return -(-rows * columns * self.bits // 8) + scales


@dataclass(frozen=True)
class Quantization:
    """Which matrices of a checkpoint are quantised, and how. In this class none is."""

    name: str = "none"
    note: str = ""
    """What a user should be told, if anything."""

    def scheme(self, *names: str) -> Scheme | None:
        """Of one linear module, given the names that checkpoints have for it. None means floats.

        A name starts at `layers.`, or outside the layers after `model.`, and has no `.weight`.
        It raises `UnsupportedError` if vLLM-Ascend lacks the scheme for this kind of matrix.
        """
        return None

    def int8_cache(self, layer: int) -> bool:
        """Whether the checkpoint makes vLLM-Ascend keep that layer's cache in int8."""
        return False


def _by_name(*schemes: Scheme) -> dict[str, Scheme]:
    return {scheme.name: scheme for scheme in schemes}


_LINEAR = _by_name(
    Scheme("W8A8", 8, True, column_bytes=14, row_bytes=6),
    Scheme("W8A8_MIX", 8, True, column_bytes=14, row_bytes=6),
    Scheme("W8A8_DYNAMIC", 8, True, column_bytes=8),
    Scheme("W8A16", 8, False, column_bytes=4),
    Scheme("W4A8_DYNAMIC", 4, True, column_bytes=20),
    Scheme("W4A4_DYNAMIC", 4, True, column_bytes=8),
    # Its two square transforms have about two 16-bit elements for each row.
    Scheme("W4A4_FLATQUANT_DYNAMIC", 4, True, column_bytes=8, row_bytes=4),
)
_EXPERTS = _by_name(
    Scheme("W8A8_DYNAMIC", 8, True, column_bytes=8),
    Scheme("W4A8_DYNAMIC", 4, True, column_bytes=16),
    Scheme("W4A16", 4, False, column_bytes=4, group=32),
)
KINDS = frozenset(_LINEAR | _EXPERTS)


def is_routed(name: str) -> bool:
    return ".experts." in name


def held(kind: str, name: str) -> Scheme:
    """The scheme of that kind for the matrix of that name."""
    routed = is_routed(name)
    if (scheme := (_EXPERTS if routed else _LINEAR).get(kind)) is None:
        where = "in routed experts" if routed else "outside routed experts"
        raise unloadable(f"{kind} {where} ({name})")
    if routed and kind == "W8A8_DYNAMIC" and name.endswith(("down_proj", "w2")):
        return replace(scheme, column_bytes=4)  # Only the other two get a float32 copy of scales.
    return scheme


def title(kinds: Iterable[str]) -> str:
    *most, last = sorted(set(kinds)) or ["none"]
    return f"{', '.join(most)} and {last}" if most else last


def unloadable(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The checkpoint is quantised with {what[:200]}, which vLLM-Ascend does not load on an A2 "
        "or an A3. Convert it, and pass --quantization=w8a8, w4a8 or none to size the result."
    )
