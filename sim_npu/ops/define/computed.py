"""Declared operators whose arithmetic is a plain JAX function of float32 arrays."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sim_npu.gate import Call
from sim_npu.gate.axes import Sizes, pattern
from sim_npu.kernels.core.bits import Bits, narrow, widen
from sim_npu.ops.define.declared import Declared
from sim_npu.ops.define.groups import Groups
from sim_npu.ops.define.protocol import Arrays, Taint, Write
from sim_npu.ops.define.rows import as_operand, leading, map_rows, row_taint, to_numpy, written
from sim_npu.ops.define.values import read

Shape = tuple[int, ...]


class Whole(Declared):
    """Its kernel gets the inputs whole, so each new shape compiles once."""

    kernel: ClassVar[Any]
    """It gets what `oracle` gets, but as float32 and int32, and gives an array for each output.
    It is jitted here, with float parameters traced, and its results are rounded once."""

    def unwritten(self, call: Call) -> Collection[str]:
        """The outputs that the device leaves as they are, whatever the kernel gives for them."""
        return ()

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[np.ndarray]) -> Arrays:
        """Those of the float32 inputs among `arrays`, from those of the leading outputs."""

        def forward(varied: dict[str, Any]) -> list[Any]:
            given = [*map({**arrays, **varied}.get, self.inputs)]
            pairs = zip(self._apply(call, self.axes(call), given), grads, strict=False)
            return [result.reshape(grad.shape).astype(grad.dtype) for result, grad in pairs]

        floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
        return jax.vjp(forward, floats)[1](list(grads))[0]

    def _keywords(self, call: Call, sizes: Sizes) -> dict[str, Any]:
        return self.keywords(type(self).kernel, sizes, call[next(iter(self.inputs))].dtype.numpy)

    def _apply(self, call: Call, sizes: Sizes, arrays: Sequence[Any]) -> list[Any]:
        return _listed(type(self).kernel(*arrays, **self._keywords(call, sizes)))

    def _program(self, call: Call, sizes: Sizes) -> Any:
        """The jitted kernel, from `Bits` for each input to `Bits` for each output."""
        keywords = self._keywords(call, sizes)
        traced = {name: value for name, value in keywords.items() if isinstance(value, float)}
        static = tuple(item for item in keywords.items() if item[0] not in traced)
        raw = tuple(tensor.raw for tensor in self.inputs.values())
        dtypes = tuple(call[name].dtype.numpy for name in self.outputs)
        return functools.partial(_run, type(self).kernel, static, raw, dtypes, traced)

    def _operand(self, call: Call, name: str) -> Bits | None:
        if name not in call:
            return None
        in_place = not self.inputs[name].host and call[name].dtype.numpy.itemsize <= 4
        return call.bits(name) if in_place else as_operand(read(call, name))

    def _results(self, call: Call, results: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: data.astype(call[name].dtype.numpy, copy=False)
            for name, data in zip(self.outputs, results, strict=True)
            if name not in self.unwritten(call)
        }

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Mapping[str, Write]:
        results = self._program(call, plan)([self._operand(call, name) for name in self.inputs])
        writes = self._results(call, [to_numpy(result) for result in results])
        return {name: written(data, self._taint(call, name)) for name, data in writes.items()}

    def _taint(self, call: Call, output: str, grid: Shape = (), **grids: Shape) -> Taint | None:
        sources = self.outputs[output].made_from or self.inputs
        return row_taint(call, grid, **{name: grids.get(name, ()) for name in sources})


class Rowwise(Whole):
    """Its rows are independent, so any batch size runs on a few compiled programs.

    The kernel gets an input that has row axes as `[rows, the rest]`, and any other whole. A row
    that is computed from uninitialised memory counts as uninitialised. For an input whose values
    are `Groups` it gets each row's group, and rows in no group stay unwritten.
    """

    rows: ClassVar[str] = "..."
    """The leading axes that count rows. An input may have 1 for some of them."""

    @functools.cached_property
    def _by_row(self) -> list[str]:
        first = self.rows.split()[0]
        return [name for name, tensor in self.inputs.items() if first in tensor.axes.split()[:1]]

    def _as_rows(self, array: Any, grid: Shape, xp: Any = np) -> Any:
        rest = array.shape[len(grid) :]
        return xp.broadcast_to(array, grid + rest).reshape(-1, *rest)

    def _apply(self, call: Call, sizes: Sizes, arrays: Sequence[Any]) -> list[Any]:
        grid = pattern(self.rows).shape(sizes)
        arrays = [
            self._as_rows(array, grid, jnp) if name in self._by_row and array is not None else array
            for name, array in zip(self.inputs, arrays, strict=True)
        ]
        return super()._apply(call, sizes, arrays)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Mapping[str, Write]:
        grid, program = pattern(self.rows).shape(plan), self._program(call, plan)
        rows = {n: self._as_rows(read(call, n), grid) for n in self._by_row if n in call}
        grids = {name: call[name].shape[: len(grid)] for name in rows}
        for name, tensor in self.inputs.items():
            if isinstance(tensor.values, Groups) and name in call:
                rows[name] = tensor.values.owners(call, name)
        shared = {name: self._operand(call, name) for name in self.inputs if name not in rows}

        def step(*parts: Bits) -> Any:
            operands = shared | dict(zip(rows, parts, strict=True))
            return program([operands[name] for name in self.inputs])

        if not (count := min(map(len, rows.values()))):
            return {}
        write = written if count == math.prod(grid) else leading
        results = self._results(call, map_rows(step, [each[:count] for each in rows.values()]))
        return {n: write(data, self._taint(call, n, grid, **grids)) for n, data in results.items()}


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _opened(operand: Bits) -> jax.Array:
    dtype = jnp.dtype(operand.dtype)
    if dtype.kind == "b":
        return operand.array != 0
    return lax.bitcast_convert_type(operand.array, dtype) if dtype.kind in "iu" else widen(operand)


@functools.partial(jax.jit, static_argnums=range(4))
def _run(
    kernel: Any,
    static: tuple[tuple[str, Any], ...],
    raw: tuple[bool, ...],
    dtypes: tuple[np.dtype, ...],
    traced: Mapping[str, float],
    operands: Sequence[Bits | None],
) -> list[Any]:
    arrays = (x if x is None or keep else _opened(x) for x, keep in zip(operands, raw, strict=True))
    results = _listed(kernel(*arrays, **dict(static), **traced))
    if len(results) != len(dtypes):
        raise TypeError(f"The kernel gives {len(results)} arrays for {len(dtypes)} outputs.")
    narrowed = (dtype.itemsize <= 4 and dtype.kind != "b" for dtype in dtypes)
    return [
        narrow(result, dtype) if fits and not isinstance(result, Bits) else result
        for result, dtype, fits in zip(results, dtypes, narrowed, strict=True)
    ]
