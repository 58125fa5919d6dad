"""The rules that `Device(relax=...)` may lift: limits of the chip that the kernels do not share."""

from collections.abc import Iterable

LIFTABLE = {
    "mla.batch-limit",
    "mla.block-size",
    "mla.chip",
    "mla.heads",
    "mla.prefill-heads",
    "mla.scale",
    "mla.widths",
}
"""An operator adds its own `limits` when it is registered."""


def relaxed(names: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := sorted(map(str, chosen - LIFTABLE)):
        raise ValueError(
            f"Cannot relax {unknown[0]!r}: only a chip's limits can be lifted, not rules that keep "
            f"a launch well defined. They are {', '.join(sorted(LIFTABLE))}."
        )
    return chosen
