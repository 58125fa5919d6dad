"""What setup works out for a launch, and what the sanitizer makes of it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sim_npu.device import Device
from sim_npu.errors import Hazard, LaunchError
from sim_npu.gate import Call
from sim_npu.ops.define.protocol import Cost, Operator
from sim_npu.runtime import hazards
from sim_npu.tensor import TensorDesc, VariantPack


class Plan(NamedTuple):
    """An operator that is set up for the descriptors and host data of `pack`."""

    device: Device
    operator: Operator
    call: Call
    pack: VariantPack
    details: Any = None
    """What the operator's own `plan` returned."""
    inferred: tuple[TensorDesc, ...] = ()
    workspace_bytes: int = 0
    failure: LaunchError | None = None
    """Why planning failed. The real stack only logs that at setup, and refuses the execute."""

    def on(self, pack: VariantPack) -> "Plan":
        """The same plan on the memory of `pack`."""
        return self._replace(call=self.call.on(pack), pack=pack)

    def require(self) -> "Plan":
        """Raises a copy of `failure`, since that would form a cycle with its traceback."""
        if failure := self.failure:
            raise LaunchError(failure.message, failure.status, failure.phase, failure.rule)
        return self

    def cost(self) -> Cost:
        return self.operator.cost(self.call, self.details)


def diagnose(
    plan: Plan,
    changes: Iterable[Hazard] = (),
    *,
    uses: hazards.Uses | None = None,
    sound: bool = False,
) -> list[Hazard]:
    """Reports the plan's hazards to the sanitizer, up to the first that spoils everything.

    If its memory is known to be `sound`, only what that holds is looked at.
    """
    call, operator, found = plan.call, plan.operator, list[Hazard]()
    uses = uses or hazards.uses_of(operator, call, plan.details)
    memory = () if sound else hazards.memory_hazards(call, uses, plan.inferred)
    for stage in (changes, memory, None):  # The operator is asked only once its memory is sound.
        for hazard in operator.sanitize(call, plan.details) if stage is None else stage:
            found.append(hazard)
            if hazard.spoils is None:
                break
        if found and found[-1].spoils is None:
            break
    if found:
        plan.device.sanitizer.report(hazard.finding for hazard in found)
    return found


class FirstRoute:
    """The implementation that an operation was first set up for, which the device keeps."""

    _route = ""

    def check(self, operator: Operator, call: Call) -> None:
        route = operator.route(call)
        self._route = self._route or route
        if route != self._route:
            problem = f"was first set up for {self._route}, and now for {route}"
            call.findings.append(hazards.CHANGED_ROUTE.found(call, problem).finding)
