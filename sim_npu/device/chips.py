"""Chip profiles, read from `configs/chips.toml`."""

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources

DEFAULT_CHIP = "Ascend910B2"
_SERIES = {"910b": "910b2", "a2": "910b2", "910c": "910_9382", "a3": "910_9382", "310p": "310p3"}


@dataclass(frozen=True)
class Chip:
    """One device's resources. `dataclasses.replace` makes a variant to pass to `Device`."""

    name: str
    cube_cores: int
    vector_cores: int
    clock_mhz: int
    memory_bytes: int
    """What a program is offered, which is less than the nominal size."""
    l2_mib: int
    bandwidth: float | None = None
    """Bytes a second, where a figure is known."""
    unified_buffer_kib: int | None = None
    """The memory in each vector core that holds a Triton kernel's blocks, where it is known."""

    @property
    def family(self) -> str:
        """The name that ATB and its case tables go by; `Ascend910B` covers A2 and A3."""
        name = self.name
        if name.startswith("Ascend910_93") or (name.startswith("Ascend910B") and name[10:]):
            return "Ascend910B"
        if name.startswith(("Ascend310P", "Ascend310B")):
            return name[:10]
        return "Ascend950" if name.startswith("Ascend950") else "Ascend910A"

    @property
    def generation(self) -> str:
        """As `family`, but telling A2 from A3."""
        if self.family != "Ascend910B":
            return self.family
        return "A3" if self.name.startswith("Ascend910_93") else "A2"

    @property
    def has_bf16(self) -> bool:
        return self.family not in ("Ascend310P", "Ascend310B", "Ascend910A")

    @property
    def peak_flops(self) -> float:
        """The cube units' float16 peak: one 16 x 16 x 16 product per core and cycle."""
        return self.cube_cores * 16**3 * 2 * self.clock_mhz * 1e6


@functools.cache
def _profiles() -> dict[str, Chip]:
    text = resources.files("sim_npu.configs").joinpath("chips.toml").read_text("utf-8")
    return {name: Chip(name, **fields) for name, fields in tomllib.loads(text).items()}


def chips() -> tuple[Chip, ...]:
    """Every chip that has a profile."""
    return tuple(_profiles().values())


def find_chip(name: str) -> Chip:
    """The `Ascend` may be left out, and a series such as `910B` or `A3` stands for one of it."""
    short = str(name).lower().removeprefix("ascend")
    for chip in chips():
        if chip.name.lower().removeprefix("ascend") == _SERIES.get(short, short):
            return chip
    raise ValueError(f"Unknown chip {name!r}. Use one of: {', '.join(_profiles())}.")
