"""The short way to an operator: a JAX function, a signature and rules."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from sim_npu.errors import Refusal, Status, UnsupportedError
from sim_npu.gate import Call
from sim_npu.ops.define.protocol import Arrays, Cost, Operator, Tolerance, Write
from sim_npu.tensor import TensorDesc

UNTRACEABLE = Refusal(
    "function.shapes",
    "inputs that the operator's JAX function takes",
    "Correct their shapes and dtypes.",
    Status.ERROR_INVALID_TENSOR_DIM,
    "infer_shape",
)


@dataclass(frozen=True, kw_only=True)
class JaxOperator(Operator):
    """Subclass it as a frozen dataclass with `signature` and `function`, and `@register` it.

    Shape inference and the jitted launch follow from `function`. Add `sample` and `reference` for
    `sim-npu run` and case tables to generate inputs and check results.
    """

    reuses_plan: ClassVar[bool] = False  # Its host slots are read at every setup.

    def function(self, *arrays: Any) -> Any:
        """One array, or a tuple of them, from the inputs in slot order; an absent one is `None`."""
        raise NotImplementedError

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        try:
            results = jax.tree.leaves(jax.eval_shape(_jitted(self), *self._abstract(call)))
        except (TypeError, ValueError, IndexError) as error:
            problem = f"its function does not take these inputs: {str(error).rstrip('.')}"
            raise UNTRACEABLE.error(f"{call.signature.name}: {problem}") from error
        if len(results) != len(call.signature.outputs):
            counts = f"{len(results)} arrays for {len(call.signature.outputs)} output slots"
            raise TypeError(f"{self.name}.function returns {counts}.")
        return [TensorDesc(result.dtype, result.shape) for result in results]

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        def read(name: str) -> np.ndarray:
            host = call.signature.slots[name].host and call.tensors[name].host is not None
            return call.host(name).reshape(call[name].shape) if host else call.array(name)

        results = jax.tree.leaves(_jitted(self)(*self._arguments(call, read)))
        names = (slot.name for slot in call.signature.outputs)
        return {name: np.array(result) for name, result in zip(names, results, strict=True)}

    def plan(self, call: Call) -> None:
        """Host slots are copied at setup, as every operator's are."""
        for slot in call.signature.inputs:
            if slot.host and slot.name in call:
                call.host(slot.name)

    def cost(self, call: Call, plan: Any) -> Cost:
        """XLA's estimate, which knows what part of a large input the function reads."""
        estimate = _estimate(self, *self._abstract(call))
        moved = min(estimate.get("bytes accessed", math.inf), super().cost(call, plan).bytes)
        return Cost(max(int(estimate.get("flops", 0)), 0), int(moved))

    def _abstract(self, call: Call) -> list[Any]:
        return self._arguments(
            call, lambda n: jax.ShapeDtypeStruct(call[n].shape, call[n].dtype.numpy)
        )

    @staticmethod
    def _arguments(call: Call, read: Callable[[str], Any]) -> list[Any]:
        return [read(slot.name) if slot.name in call else None for slot in call.signature.inputs]

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        raise UnsupportedError(f"{self.name} defines no sample(), so give it inputs of your own.")

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        raise UnsupportedError(f"{self.name} defines no reference(), so it cannot be checked.")

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(*(desc.dtype for desc in descs.values()))


@functools.lru_cache(maxsize=256)
def _jitted(operator: JaxOperator) -> Any:
    return jax.jit(lambda *arrays: operator.function(*arrays))


@functools.lru_cache(maxsize=256)
def _estimate(operator: JaxOperator, *arguments: Any) -> Mapping[str, float]:
    return _jitted(operator).lower(*arguments).compile().cost_analysis() or {}
