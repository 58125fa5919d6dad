"""Declared operators whose arithmetic is a plain JAX function of float32 arrays."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.gate import Call, by_shapes
from sim_npu.gate.axes import Sizes, pattern
from sim_npu.kernels.core.bits import Bits, aligned_empty, from_bits, narrow, widen
from sim_npu.kernels.core.programs import jit
from sim_npu.ops.define.declared import Declared
from sim_npu.ops.define.groups import Groups
from sim_npu.ops.define.protocol import Arrays, Taint, Write
from sim_npu.ops.define.rows import as_operand, in_tiles, leading, row_taint, tile_bounds, written
from sim_npu.ops.define.values import read
from sim_npu.tensor.buffer import Data

Shape = tuple[int, ...]
_Static = tuple[tuple[str, Any], ...]
_INT32 = np.dtype(np.int32)


class _Input(NamedTuple):
    name: str
    shape: Shape
    """As the kernel gets it, but for padding."""
    dtype: np.dtype
    bits: np.dtype | None
    """The unsigned type as which it is read where it lies, if it can be."""


class _Program(NamedTuple):
    """A kernel, set up for one call's descriptors. Arrays come and go as unsigned bits."""

    run: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    """From the inputs that are `shared` and those in `rows`, to every output."""
    shared: list[_Input]
    rows: list[_Input]
    grid: Shape
    outputs: Sequence[tuple[int, str, Callable[[Data], Data]]]
    """Those that are written: each one's position and name, and what gives it its dtype."""


class Whole(Declared):
    """Its kernel gets the inputs whole, so each new shape compiles once."""

    kernel: ClassVar[Any]
    """It gets what `oracle` gets, but as float32 and int32, and gives an array for each output.
    It is jitted here, with float parameters traced, and its results are rounded once."""

    def unwritten(self, call: Call) -> Collection[str]:
        """The outputs that the device leaves as they are, whatever the kernel gives for them."""
        return ()

    def gradients(self, call: Call, arrays: Arrays, grads: Sequence[Any]) -> Arrays:
        """Those of the float32 inputs among `arrays`, from those of the leading outputs.

        An output that has no gradient has `None` in `grads`.
        """
        sizes = self.axes(call)
        (static, traced), (grid, rows) = self._keywords(call, sizes), self._rows(call, sizes)
        run = functools.partial(_pull_back, type(self).kernel, static, tuple(self.inputs), traced)
        if not rows:
            return run(dict(arrays), list(grads))
        cut = {each.name: _as_rows(arrays[each.name], grid) for each in rows}
        grads = [x if x is None else x.reshape(math.prod(grid), -1) for x in grads]
        parts = collections.defaultdict(list)
        for start, stop, size in tile_bounds([*cut.values()]):
            # Padding repeats a row, since zeros might give NaN, and gets no gradient.
            tile = {name: _padded(x[start:stop], size, x[start]) for name, x in cut.items()}
            own = [x if x is None else _padded(x[start:stop], size, 0) for x in grads]
            for name, part in run({**arrays, **tile}, own).items():
                parts[name].append(np.asarray(part)[: stop - start] if name in cut else part)
        return {
            name: _from_rows(each, grid, arrays[name].shape) if name in cut else np.sum(each, 0)
            for name, each in parts.items()
        }

    def _keywords(self, call: Call, sizes: Sizes) -> tuple[_Static, dict[str, float]]:
        """Those that a program is compiled for, and those that it is given."""
        dtype = call[next(iter(self.inputs))].dtype.numpy
        keywords = self.keywords(type(self).kernel, sizes, dtype)
        traced = {name: value for name, value in keywords.items() if isinstance(value, float)}
        return tuple(item for item in keywords.items() if item[0] not in traced), traced

    def _rows(self, call: Call, sizes: Sizes) -> tuple[Shape, list[_Input]]:
        """The axes that count rows, and the inputs that are cut into those."""
        return (), []

    def _input(self, call: Call, name: str) -> _Input:
        dtype = call[name].dtype.numpy
        if self.inputs[name].host or dtype.itemsize > 4:
            return _Input(name, call[name].shape, _INT32, None)
        return _Input(name, call[name].shape, dtype, np.dtype(f"u{dtype.itemsize}"))

    @by_shapes
    def _program(self, call: Call, sizes: Sizes) -> _Program:
        (static, traced), (grid, rows) = self._keywords(call, sizes), self._rows(call, sizes)
        cut = [each.name for each in rows]
        shared = [self._input(call, n) for n in self.inputs if n in call and n not in cut]
        held = {x.name: (at, x.dtype) for at, x in enumerate([*shared, *rows])}
        inputs = tuple((*held[n], t.raw) if n in held else None for n, t in self.inputs.items())
        dtypes = tuple(call[name].dtype.numpy for name in self.outputs)
        outputs = [
            (at, name, _typing(dtype))
            for at, (name, dtype) in enumerate(zip(self.outputs, dtypes, strict=True))
            if name not in self.unwritten(call)
        ]
        run = functools.partial(_run.chosen(), type(self).kernel, static, inputs, dtypes, traced)
        return _Program(run, shared, rows, grid, outputs)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Mapping[str, Write]:
        program = self._program(call, plan)
        tensors: Mapping[str, Any] = call.tensors
        shared = [
            (
                as_operand(read(call, n)) if bits is None else tensors[n].buffer.bits(bits, shape)
            ).array
            for n, shape, _, bits in program.shared
        ]
        whole = True
        if not program.rows:
            results = program.run(shared, ())
            results = results if call.on_card else [*map(np.asarray, results)]
        else:
            rows = [
                self._cut(call, n, program.grid)
                if bits is None
                else tensors[n].buffer.data(bits, shape)
                for n, shape, _, bits in program.rows
            ]
            if not (count := min(map(len, rows))):
                return {}
            if not (whole := count == program.rows[0].shape[0]):
                rows = [each[:count] for each in rows]
            results = in_tiles(functools.partial(program.run, shared), rows)
        writes = {name: typed(results[at]) for at, name, typed in program.outputs}
        if whole and not call.may_hold_poison:
            return writes
        write = written if whole else leading
        return {
            name: write(data, self._taint(call, name, program)) for name, data in writes.items()
        }

    def _cut(self, call: Call, name: str, grid: Shape) -> Data:
        """The rows of an input that cannot be read where it lies."""
        if isinstance(groups := self.inputs[name].values, Groups):
            return as_operand(groups.owners(call, name)).array
        values = read(call, name) if self.inputs[name].host else call.data(name)
        return as_operand(_as_rows(values, grid)).array

    def _taint(self, call: Call, output: str, program: _Program) -> Taint | None:
        grid, named = program.grid, self.outputs[output].made_from
        sources = self.inputs if named is None else named
        cut = (x.name for x in program.rows if not isinstance(self.inputs[x.name].values, Groups))
        grids = {name: call[name].shape[: len(grid)] for name in cut}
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

    def _rows(self, call: Call, sizes: Sizes) -> tuple[Shape, list[_Input]]:
        grid, rows = pattern(self.rows).shape(sizes), []
        for name in filter(call.__contains__, self.inputs):
            _, shape, dtype, bits = self._input(call, name)
            flat = math.prod(grid), *shape[len(grid) :]
            if isinstance(self.inputs[name].values, Groups):
                rows.append(_Input(name, flat, _INT32, None))
            elif name in self._by_row:
                rows.append(_Input(name, flat, dtype, bits if shape[: len(grid)] == grid else None))
        return grid, rows


def _as_rows(array: Any, grid: Shape) -> Any:
    rest, xp = array.shape[len(grid) :], np if isinstance(array, np.ndarray) else jnp
    return xp.broadcast_to(array, grid + rest).reshape(-1, *rest)


def _from_rows(tiles: Sequence[np.ndarray], grid: Shape, shape: Shape) -> np.ndarray:
    """The gradient of an array of this shape, from that of its `_as_rows`."""
    rows = np.concatenate(tiles).reshape(grid + shape[len(grid) :])
    repeated = tuple(axis for axis, size in enumerate(grid) if size != shape[axis])
    return rows.sum(repeated, keepdims=True) if repeated else rows


def _padded(rows: np.ndarray, size: int, fill: Any) -> np.ndarray:
    tile = aligned_empty((size, *rows.shape[1:]), rows.dtype)
    tile[: len(rows)], tile[len(rows) :] = rows, fill
    return tile


def _narrows(dtype: np.dtype) -> bool:
    return dtype.itemsize <= 4 and dtype.kind != "b"


def _typing(dtype: np.dtype) -> Callable[[Data], Data]:
    if dtype.itemsize > 4:  # JAX has no such type.
        return functools.partial(np.asarray, dtype=dtype)
    return operator.methodcaller("view" if _narrows(dtype) else "astype", dtype)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _opened(array: jax.Array, dtype: np.dtype, raw: bool) -> Any:
    if raw:
        return Bits(array, dtype)
    if dtype.kind == "b":
        return array != 0
    return (from_bits if dtype.kind in "iu" else widen)(Bits(array, dtype))


@functools.partial(jit, static_argnums=range(4))
def _run(
    kernel: Any,
    static: _Static,
    inputs: tuple[tuple[int, np.dtype, bool] | None, ...],
    dtypes: tuple[np.dtype, ...],
    traced: Mapping[str, float],
    shared: Sequence[Any],
    rows: Sequence[Any],
) -> list[Any]:
    """`inputs` has each one's position in `shared` and then `rows`, its dtype and its `raw`."""
    arrays = (each and _opened([*shared, *rows][each[0]], *each[1:]) for each in inputs)
    results = _listed(kernel(*arrays, **dict(static), **traced))
    if len(results) != len(dtypes):
        raise TypeError(f"The kernel gives {len(results)} arrays for {len(dtypes)} outputs.")
    return [*map(_closed, results, dtypes)]


def _closed(result: Any, dtype: np.dtype) -> jax.Array:
    if not _narrows(dtype):
        return from_bits(result)
    ready = isinstance(result, Bits) and result.dtype == dtype
    return (result if ready else narrow(from_bits(result), dtype)).array


@functools.partial(jit, static_argnums=range(3))
def _pull_back(
    kernel: Any,
    static: _Static,
    inputs: tuple[str, ...],
    traced: Mapping[str, float],
    arrays: Mapping[str, jax.Array],
    grads: Sequence[jax.Array | None],
) -> Any:
    def forward(varied: Mapping[str, jax.Array]) -> list[Any]:
        results = _listed(kernel(*map({**arrays, **varied}.get, inputs), **dict(static), **traced))
        pairs = zip(results, grads, strict=False)
        return [g if g is None else widen(result).reshape(g.shape) for result, g in pairs]

    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    results, backward = jax.vjp(forward, floats)
    return backward(list(grads[: len(results)]))[0]
