"""How the origin of some poison goes to another process, along with its kind."""

from sim_npu.device.sanitizer.operands import Reuse
from sim_npu.device.sanitizer.sleeping import Discarded, Dummy

_KINDS = {kind.__name__: kind for kind in (str, Reuse, Discarded, Dummy)}
_LONGEST = 300
_RANK = " on rank "


def packed(origin: str) -> str:
    return f"{type(origin).__name__}:{origin[-_LONGEST:]}"


def unpacked(text: str, rank: int | None = None) -> str:
    """With the `rank` that sent it, unless it has come from yet another."""
    kind, _, place = text.partition(":")
    if rank is not None and place and _RANK not in place:
        place += f"{_RANK}{rank}"
    return _KINDS[kind](place)
