"""What the grouped products share: the experts' matrices, stacked or listed, and their rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Declared, Groups, Require, Rules, Shapes, T, Tensors, Work
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.protocol import Arrays, Cost
from sim_npu.ops.matmul import products

MAX_LISTED, MAX_EXPERTS = 128, 1024


class ExpertWeights(Declared):
    weight_count: int = param(0, Int(), "If not 0, each expert's matrix is an input of its own.")

    most_listed: ClassVar[int] = MAX_LISTED
    work = Work(kind="grouped_matmul")

    @property
    def _weights(self) -> list[str]:
        listed = range(min(self.weight_count, self.most_listed))
        return [f"weight{at}" for at in listed] or ["weight"]

    def _weight_inputs(
        self, axes: Sequence[str], dtype: Any, fill: Any = "k**-0.5", fix: str = ""
    ) -> Tensors:
        stacked = " | ".join("experts " * (not self.weight_count) + each for each in axes)
        first, *others = self._weights
        weight = T(stacked, dtype, fill=fill, shape_rule="weight", fix=fix)
        return {first: weight, **dict.fromkeys(others, replace(weight, dtype=first))}

    @property
    def rules(self) -> Rules:
        fix = "Stack the weights into one tensor."
        return [Require("weight-count", f"0 <= weight_count <= {self.most_listed}", fix)]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"experts": self.weight_count} if self.weight_count else {}

    def _owners(self, call: Call) -> np.ndarray:
        groups = self.inputs["groupList"].values
        if "groupList" not in call or not isinstance(groups, Groups):
            return np.zeros(call.dim("x", 0), np.int32)
        return groups.owners(call, "groupList")

    def _matrices(self, call: Call) -> products.Weights:
        """A single one serves every group, whether it is listed or stacked."""
        if self.weight_count:
            return lambda e: call.bits(f"weight{e % self.weight_count}")
        return products.matrices(call, "weight", *call["weight"].shape)

    def _stacked(self, inputs: Arrays) -> np.ndarray:
        """The weights as the references take them."""
        listed = [inputs[name] for name in self._weights]
        return np.stack(listed) if self.weight_count else listed[0]

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """Which experts have rows is not known on the host, so it counts as many as could."""
        weights = sum(call[name].nbytes for name in self._weights)
        idle = weights * max(plan["experts"] - plan["rows"], 0) // plan["experts"]
        return Cost(2 * plan["rows"] * plan["k"] * plan["n"], super().cost(call, plan).bytes - idle)


LIST_TYPE = Require("list-type", "group_list_type in (0, 1)", "Pass 1 for counts.")
EXPERTS = Require("experts", f"experts <= {MAX_EXPERTS}", "Split the experts between calls.")
GROUP_RULES = (
    EXPERTS,
    Require(
        "group-count",
        "experts in (1, dim(groupList, 0))",
        "Give the group list an entry for each expert.",
    ),
)
"""Those of `npu_grouped_matmul`, whatever its dtypes."""
EQUAL_RUNS = Require("runs", "k % runs == 0", "Give each scale the same number of rows of k.")
