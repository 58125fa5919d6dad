"""A compiled kernel, which turns a launch into a task on a stream."""

import collections
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from sim_npu.device import Device, Stream
from sim_npu.errors import Finding, UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private, profiling
from sim_npu.torch_backend.triton.refusals import GRID
from sim_npu.torch_backend.triton.task import KernelTask
from sim_npu.torch_backend.triton.translations import translate

_MOST_PROGRAMS = 65535
_LIFTS_THE_LIMIT = "TRITON_ALL_BLOCKS_PARALLEL"


class Kernel(CompiledKernel):
    """What a launch or a warm-up returns."""

    module = function = packed_metadata = None
    n_regs = n_spills = 0

    def __init__(self, source: ASTSource, target: GPUTarget, options: SimpleNamespace) -> None:
        self.src, self.name = source, source.name
        self._layouts = _layouts(source)
        self._translation = translate(source)
        self.hash, self.asm = self._translation.hash, {"ttir": self._translation.text}
        fields = vars(options) | {"name": self.name, "hash": self.hash, "target": target}
        self.metadata = _metadata_type(tuple(fields))(**fields)
        self._checked: tuple[object, list[Finding]] = None, []
        self.check(backend.first())

    def check(self, device: Device) -> list[Finding]:
        """Raises if this device's compiler refuses the kernel. Returns its findings."""
        chip, findings = self._checked
        if chip is not device.chip:
            findings = self._translation.check(device.chip, self.metadata.multibuffer is not False)
            self._checked = device.chip, findings
        return findings

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    @private.between_graphs
    def _launch(self, grid: Sequence[int], *values: Any, stream: int | None = None) -> None:
        super().__getitem__((*grid, 1, 1)[:3])(*values, stream=stream)

    @private.between_graphs
    def run(
        self,
        x: int,
        y: int,
        z: int,
        stream: int | None,
        function: None,
        packed_metadata: None,
        launch_metadata: Any,
        enter_hook: Callable[[Any], None] | None,
        exit_hook: Callable[[Any], None] | None,
        *values: Any,
    ) -> None:
        """Triton calls this, and so do clients that find its dispatch too slow."""
        device, grid = backend.device(), self._grid(x, y, z)
        arguments = self._arguments(values)
        if findings := self.check(device):
            device.sanitizer.report(findings)
        program, debug = self._translation.program, bool(self.metadata.debug)
        task = KernelTask(self.name, program, grid, arguments, debug=debug)
        queue = _stream(device, stream if self.metadata.stream is None else self.metadata.stream)
        if enter_hook:
            enter_hook(launch_metadata)
        queue.submit(task)
        if exit_hook:
            exit_hook(launch_metadata)

    def _grid(self, *sizes: int) -> tuple[int, int, int]:
        x, y, z = map(operator.index, sizes)
        if min(x, y, z) < 1:
            problem = f"Triton kernel {self.name} has the grid {[x, y, z]}, with no program in it"
            raise GRID.error(problem, "Skip the launch when there is nothing to do.")
        if x * y * z > _MOST_PROGRAMS and os.getenv(_LIFTS_THE_LIMIT, "").lower() not in (
            "1",
            "true",
        ):
            raise GRID.error(
                f"Triton kernel {self.name} has the grid {[x, y, z]}, "
                f"which is {x * y * z} programs where {_MOST_PROGRAMS} is the most"
            )
        return x, y, z

    def _arguments(self, values: Sequence[Any]) -> list[tuple[str, Any]]:
        for value in values:
            if isinstance(value, tuple):
                values = list(_flat(values))
                break
        if (layout := self._layouts.get(len(values))) is None:
            counts = " or ".join(map(str, sorted(self._layouts)))
            raise TypeError(f"Triton kernel {self.name} takes {counts} values, got {len(values)}.")
        return [(name, values[index]) for name, index in layout]


profiling.method(Kernel, "run", operator.attrgetter("name"))


@functools.cache
def _metadata_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _flat(value)
        else:
            yield value


def _leaves(source: ASTSource, path: tuple[int, ...], kind: Any) -> Iterator[bool]:
    """For each value in a parameter, whether the program takes it, as it does no constant."""
    if path in source.constants:
        yield from (False for _ in _flat([source.constants[path]]))
    elif isinstance(kind, tuple):
        for index, each in enumerate(kind):
            yield from _leaves(source, (*path, index), each)
    elif kind.startswith("tensordesc"):
        raise UnsupportedError(
            f"Triton kernel {source.name}: {source.fn.arg_names[path[0]]} is a tensor descriptor "
            "made on the host. Pass the tensor, and call tl.make_tensor_descriptor in the kernel."
        )
    else:
        yield True


def _layouts(source: ASTSource) -> dict[int, list[tuple[str, int]]]:
    """By the number of values in a launch: the name and position of each that the program takes.

    Releases differ in whether a compiled kernel is given its `constexpr` parameters again.
    """
    every = [
        (parameter, taken)
        for parameter in source.fn.params
        for taken in _leaves(source, (parameter.num,), source.signature.get(parameter.name))
    ]
    variable = [each for each in every if not each[0].is_constexpr]
    return {
        len(given): [(each.name, index) for index, (each, taken) in enumerate(given) if taken]
        for given in (every, variable)
    }


def _stream(device: Device, handle: int | None) -> Stream:
    current = device.current_stream
    if handle is None or handle == current.id:
        return current
    if (stream := current.current.by_id.get(handle)) is None:
        raise ValueError(f"{handle!r} is no stream of this device. Pass a stream's npu_stream.")
    return stream
