"""What a declared operator needs beyond its axes and dtypes, and what it costs, as formulas."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from sim_npu.errors import AclStatus, Status
from sim_npu.gate import Call, Rule, Stage
from sim_npu.gate.axes import Sizes, formula
from sim_npu.gate.rules import PARAM
from sim_npu.ops.define.protocol import known_kind
from sim_npu.tensor import TensorDesc


@dataclass(frozen=True)
class Require:
    """A formula that must be true, such as `Require("alignment", "k % 16 == 0", "Pad it.")`.

    It may name parameters, axes, dtypes such as `INT8`, and tensors, which stand for their
    descriptors or are `None` if absent. It is checked as soon as all that it names is known, and
    not at all if it names an axis that no input has.
    """

    name: str
    condition: str
    fix: str
    _: KW_ONLY
    status: Status | AclStatus | None = None
    """If not the dialect's."""
    stage: Stage | None = None
    """If the device checks it later than it could. It then keeps its place among the rules."""

    @property
    def names(self) -> set[str]:
        return set(formula(self.condition).names)

    def rule(
        self, prefix: str, sizes: Callable[[Call], Sizes], status: Status | AclStatus, stage: Stage
    ) -> Rule:
        holds = formula(self.condition)

        def problem(call: Call) -> str | None:
            known = sizes(call)
            if not self.names <= known.keys() or holds(known):
                return None
            where = next((f" {call.label(n)}" for n in holds.names if n in call.descs), "")
            got = ", ".join(f"{name}={_spell(known[name])}" for name in holds.names)
            return f"{where}: expected {self.condition}, got {got}"

        name, status = f"{prefix}.{self.name}", self.status or status
        return Rule(name, status, self.condition, self.fix, problem, self.stage or stage)


def at_creation(prefix: str, operator: object, *rules: Require) -> list[Rule]:
    """Conditions on the parameters of an operator whose signature is written by hand."""
    return [rule.rule(prefix, lambda _: vars(operator), PARAM, Stage.CREATE) for rule in rules]


def _spell(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, TensorDesc) else f"{value}"


@dataclass(frozen=True, kw_only=True)
class Work:
    """The arithmetic of a launch, on the matrix unit and on the vector unit."""

    cube: str = "0"
    vector: str = "0"
    kind: str = ""
    """Which measured curve estimates its time, such as `"matmul"`. Without one, its cost does."""

    def __post_init__(self) -> None:
        known_kind(self.kind)

    def flops(self, sizes: Sizes) -> int:
        return formula(self.cube)(sizes) + formula(self.vector)(sizes)
