"""What every operator of the gated delta rule shares: its requests and their tokens."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.gate.axes import pattern
from sim_npu.kernels.core.bits import rounded, widen
from sim_npu.kernels.linear_attention.gates import log_decay, unit_rows
from sim_npu.ops.define import Declared, Float, Require, Shapes, T, param, samples
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.values import read
from sim_npu.ops.linear_attention.requests import Requests
from sim_npu.reference import linear_attention as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data

TOKENS = ("query", "key", "value", "g", "gk", "beta")
"""The inputs that have a row for each token."""
WEIGHTS = ("aLog", "dtBias")
HEADS = Require("heads", "heads % key_heads == 0", "Each key head serves as many value heads.")
_static = functools.partial(field, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Preparation:
    """What a kernel does to its tokens before the rule. `None` leaves a step out."""

    epsilon: float | None = None
    """For scaling queries and keys to unit length."""
    rounds: bool = _static(default=False)
    """Whether those are then rounded to their dtype."""
    gates: bool = _static(default=False)
    lower_bound: float | None = None
    most_beta: float | None = None
    """What multiplies the sigmoid of beta."""

    def apply(self, tokens: list[Any], weights: list[Any]) -> tuple[jax.Array, ...]:
        """From `TOKENS` and `WEIGHTS`, to float32 q, k, v, g `[T, H, 1 or K]` and beta."""
        q, k, v, g, gk, beta, a_log, dt_bias = (x and widen(x) for x in (*tokens, *weights))
        if self.epsilon is not None:
            q, k = (unit_rows(x, self.epsilon) for x in (q, k))
            if self.rounds:
                q, k = (rounded(x, tokens[0].dtype) for x in (q, k))
        g = (jnp.zeros_like(beta) if g is None else g).reshape(*beta.shape, -1)
        if self.gates:
            g = log_decay(g, a_log, dt_bias, self.lower_bound)
        if self.most_beta is not None:
            beta = self.most_beta * jax.nn.sigmoid(beta)
        return q, k, v, g if gk is None else g + gk, beta


class DeltaRule(Declared):
    """An operator whose inputs include `TOKENS` and `WEIGHTS`, or some of them, and `state`."""

    scale: float = param(1.0, Float(), "Multiplies the output.")

    lengths_slot: ClassVar[str] = "cuSeqlens"
    """The input that says which tokens each request has. Without it, each row of a batch is one."""

    @property
    def preparation(self) -> Preparation:
        return Preparation()

    @property
    def is_transposed(self) -> bool:
        """Whether a state is `[depth, width]`, where the kernels have `[width, depth]`."""
        return False

    def state_axes(self, first: str) -> str:
        return f"{first} heads {'depth width' if self.is_transposed else 'width depth'}"

    def oriented(self, states: Data) -> Data:
        """From the operator's order of a state's axes to the kernels', or back."""
        return states.swapaxes(-1, -2) if self.is_transposed else states

    def known_axes(self, shapes: Shapes) -> Sizes:
        has_batch = self.inputs["query"].axes.startswith("batch")
        batch = {"batch": next(iter(shapes["query"]), 0) if has_batch else 1}
        return batch | ({} if self.lengths_slot in shapes else {"requests": batch["batch"]})

    def unread(self, call: Call, plan: Sizes) -> Collection[str]:
        return () if self.preparation.gates else WEIGHTS

    # Requests.

    def split(self, values: np.ndarray) -> Requests:
        """From the values of the `lengths_slot`."""
        return Requests.at(values)

    def requests(self, call: Call) -> Requests:
        if self.lengths_slot in call:
            return self.split(read(call, self.lengths_slot))
        return Requests.even(self.axes(call)["batch"], self.axes(call)["tokens"])

    # Tokens, in any layout.

    def _token_axes(self, name: str) -> tuple[int, int]:
        """Where an input has its tokens, and how many of its axes those and a batch make."""
        axes = self.inputs[name].axes.split()
        return axes.index("tokens"), 1 + ("batch" in axes)

    def by_token(self, name: str, array: Data) -> Data:
        """An input of `TOKENS`, or its leading axes, as `[batch * tokens, heads, ...]`."""
        at, count = self._token_axes(name)
        array = np.moveaxis(array, at, count - 1)
        return array.reshape(-1, *array.shape[count:])

    def tokens(self, call: Call) -> list[Data | None]:
        return [self.by_token(name, call.data(name)) if name in call else None for name in TOKENS]

    def weights(self, call: Call) -> list[Data | None]:
        """Each as `[heads, 1 or depth]`."""
        used = self.preparation.gates
        return [
            call.data(name).reshape(call.dim("aLog", 0), -1) if used and name in call else None
            for name in WEIGHTS
        ]

    def poison(self, call: Call, count: int) -> tuple[np.ndarray, np.ndarray, str]:
        """Which of `count` tokens have poison in their query, which in the rest, and its origin."""
        asks, writes, origin = np.zeros(count, bool), np.zeros(count, bool), ""
        for name in filter(call.__contains__, TOKENS) if call.may_hold_poison else ():
            grid = call[name].shape[: self._token_axes(name)[0] + 1]
            if found := taint(call, name, rows=math.prod(grid)):
                rows, origin = asks if name == "query" else writes, found.origin
                rows |= self.by_token(name, found.rows.reshape(grid)).reshape(count, -1).any(axis=1)
        if self.preparation.gates and (found := taint(call, *WEIGHTS, rows=1)):
            writes[:], origin = True, found.origin
        return asks, writes, origin

    # What a test needs.

    def draw_tokens(
        self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace, **axes: int
    ) -> dict[str, np.ndarray]:
        """The floating-point inputs. Decays are weak enough that a lost state shows."""
        steps, sizes = self.preparation, vars(size) | axes
        unit = sizes["depth"] ** -0.5
        fills: Mapping[str, Any] = {
            "query": 1.0 if steps.epsilon is None else 2 * unit,
            "key": 0.9 * unit if steps.epsilon is None else 2 * unit,
            "value": 2.0,
            "g": (-4, 1) if steps.gates else (-0.2, 0),
            "gk": (-0.2, 0),
            "beta": (0, 1) if steps.most_beta is None else 1.5,
            "state": 0.5,
        } | ({"aLog": (-2, 1), "dtBias": (-3, 0)} if steps.gates else {})
        chosen: dict[str, DType] = {}
        for name in filter(fills.__contains__, self.inputs):
            allowed, own = self._dtypes.allowed(name, chosen), DType.of(dtype)
            chosen[name] = own if name == "query" and own in allowed else allowed[0]
        return {
            name: samples.draw(
                rng, pattern(self.inputs[name].axes).shape(sizes), x.numpy, fills[name]
            )
            for name, x in chosen.items()
        }

    def in_order(self, arrays: Arrays) -> Arrays:
        return {name: arrays[name] for name in self.inputs if name in arrays}

    def exact_offsets(self, inputs: Arrays) -> np.ndarray:
        if self.lengths_slot in inputs:
            return self.split(inputs[self.lengths_slot]).offsets
        return np.arange(0, 1 + math.prod(rows := self.output_shape(inputs)[:-2]), rows[-1])

    def output_shape(self, inputs: Arrays) -> tuple[int, ...]:
        sizes = self._bound({name: array.shape for name, array in inputs.items()})
        return pattern(self.outputs["out"].axes).shape(sizes)

    def exact_tokens(self, inputs: Arrays) -> tuple[Any, Any, Any, Any, Any]:
        """The q, k, v, g and beta that the references take, in float64."""
        steps = self.preparation
        given = {name: self.by_token(name, inputs[name]) for name in TOKENS if name in inputs}
        q, k, v, beta = (given[name].astype(float) for name in ("query", "key", "value", "beta"))
        g = given.get("g", np.zeros_like(beta)).astype(float)
        if steps.epsilon is not None:
            q, k = (reference.l2_normalize(x, steps.epsilon) for x in (q, k))
            if steps.rounds:
                q, k = (x.astype(inputs["query"].dtype).astype(float) for x in (q, k))
        if steps.gates:
            dt_bias = inputs["dtBias"].astype(float) if "dtBias" in inputs else None
            g = reference.log_decay(g, inputs["aLog"].astype(float), dt_bias, steps.lower_bound)
        if steps.most_beta is not None:
            beta = reference.write_strength(beta, steps.most_beta > 1)
        return q, k, v, g[..., None] + given["gk"] if "gk" in given else g, beta


def plain_tokens(g: Any = "float", beta: Any = "bfloat16") -> dict[str, T]:
    """The bfloat16 tokens of the operators that have no layout, with gates of these dtypes."""
    return {
        "query": T("tokens key_heads depth", "bfloat16"),
        "key": T("tokens key_heads depth"),
        "value": T("tokens heads width"),
        "g": T("tokens heads", g, optional=True),
        "beta": T("tokens heads", beta),
    }
