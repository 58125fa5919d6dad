"""What a declared operator needs beyond its axes and dtypes, and what it costs, as formulas."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from sim_npu.errors import AclStatus, Status
from sim_npu.gate import Call, Rule, Stage, require
from sim_npu.gate.axes import Sizes, formula


@dataclass(frozen=True)
class Require:
    """A formula that must be true, such as `Require("alignment", "k % 16 == 0", "Pad it.")`.

    It may name parameters, axes and optional inputs, which are true if given. It is checked as soon
    as all that it names is known, and not at all if it names an axis that no input has.
    """

    name: str
    condition: str
    fix: str
    _: KW_ONLY
    status: Status | AclStatus | None = None
    """If not the dialect's."""

    @property
    def names(self) -> set[str]:
        return set(formula(self.condition).names)

    def rule(
        self, prefix: str, sizes: Callable[[Call], Sizes], status: Status | AclStatus, stage: Stage
    ) -> Rule:
        holds = formula(self.condition)

        def got(call: Call) -> str | None:
            known = sizes(call)
            if not self.names <= known.keys() or holds(known):
                return None
            return ", ".join(f"{name}={known[name]}" for name in holds.names)

        name, status = f"{prefix}.{self.name}", self.status or status
        return require(name, self.condition, got, self.fix, status=status, stage=stage)


@dataclass(frozen=True, kw_only=True)
class Work:
    """The arithmetic of a launch, on the matrix unit and on the vector unit."""

    cube: str = "0"
    vector: str = "0"

    def flops(self, sizes: Sizes) -> int:
        return formula(self.cube)(sizes) + formula(self.vector)(sizes)
