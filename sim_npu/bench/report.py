"""What a workload measures, and what it is held to."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Ceilings:
    """The most that this machine was seen to do."""

    flops: float
    """Of a large matrix product, a second."""
    bandwidth: float
    """Bytes read and written a second, by a large copy."""

    def seconds(self, flops: int, nbytes: int) -> float:
        """The roofline: the least time that this much work can take."""
        return max(flops / self.flops, nbytes / self.bandwidth)


@dataclass(frozen=True)
class Figure:
    """A ratio, a count or a size, with its target."""

    label: str
    value: float
    sense: Literal[">=", "<="]
    target: float | None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.value >= self.target if self.sense == ">=" else self.value <= self.target


@dataclass(frozen=True)
class Measurement:
    """One whole gated launch: its time, its unavoidable work, and how it compares."""

    seconds: float
    flops: int
    bytes: int
    figures: list[Figure] = field(default_factory=list)
    peers: dict[str, float] = field(default_factory=dict)
    """The seconds that others took for the same work."""
