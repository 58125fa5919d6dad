"""The simulated device: a chip's memory, streams and sanitizer, on top of one JAX device."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from copy import copy as shallow_copy
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sim_npu._atomic import check_writable
from sim_npu._forks import use_device
from sim_npu.device.chips import DEFAULT_CHIP, Chip, find_chip
from sim_npu.device.eager import require_eager
from sim_npu.device.limits import relaxed
from sim_npu.device.memory.accounts import Memory
from sim_npu.device.refusals import COPY_KIND, COPY_NULL, COPY_ROOM
from sim_npu.device.sanitizer.reports import Sanitizer
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.streams.stream import CurrentStream, Stream
from sim_npu.device.tasks.activity import Observer
from sim_npu.device.tasks.copy import Copy
from sim_npu.device.timing.trace import MAX_EVENTS, Trace
from sim_npu.errors import Finding
from sim_npu.kernels.attention import backends
from sim_npu.kernels.core.threads import dispatch_inline
from sim_npu.tensor import Tensor, TensorDesc, host_tensor
from sim_npu.tensor.buffer import POISON, Data, aligned_copy, bits_dtype, detached
from sim_npu.tensor.card import CardBuffer, is_on_card
from sim_npu.tensor.tensor import as_array


class _Platform:
    """Gives the JAX device. Finding it starts JAX, so the usual ones wait for their first use."""

    def __init__(self, wanted: Any) -> None:
        dispatch_inline()
        self._wanted = wanted
        self._found = None if wanted in (None, "cpu") else self._find()

    def __call__(self) -> Any:
        use_device()
        self._found = self._found or self._find()
        return self._found

    def _find(self) -> Any:
        if self._wanted is not None and not isinstance(self._wanted, str):
            return self._wanted
        try:
            return jax.local_devices(backend=self._wanted)[0]
        except RuntimeError:
            default = jax.default_backend()
            raise ValueError(
                f"JAX has no {self._wanted!r} platform here; its default is {default!r}."
            ) from None


class Device:
    """A simulated NPU. Any number of threads may use it at once.

    Args:
      chip: a profile's name, or a `Chip`.
      jax_device: where the numbers are computed: a JAX device or a platform such as `"gpu"`.
      sanitize: `"raise"` raises errors and logs warnings, `"strict"` raises both, `"warn"` logs
        both and gives NaN for what is undefined, and `"off"` does the same in silence.
      relax: the chip's limits to lift, by rule name, such as `"mla.heads"`.
      backend: which kernel computes paged attention; see `kernels.mla_decode`.
    """

    def __init__(
        self,
        chip: str | Chip = DEFAULT_CHIP,
        *,
        jax_device: Any = None,
        sanitize: str = "raise",
        relax: Iterable[str] = (),
        backend: str = "auto",
    ) -> None:
        self.chip = chip if isinstance(chip, Chip) else find_chip(chip)
        self.relax = relaxed(relax)
        self.sanitizer = Sanitizer(sanitize)
        self._platform = _Platform(jax_device)
        self.backend = backends.check(backend)
        if backend == "pallas":
            backends.require_hopper(self.jax_device)
        self._scheduler = Scheduler(self.sanitizer, self.chip)
        self._equip(0)

    def _equip(self, index: int) -> None:
        self.memory = Memory(self.chip.memory_bytes, self._platform, self._scheduler, index)
        self._streams = CurrentStream(self._scheduler, self.memory)

    def _sibling(self, index: int) -> "Device":
        """Another device of this host. It shares the sanitizer, and so findings and traces."""
        twin = shallow_copy(self)
        twin._equip(index)
        return twin

    def __repr__(self) -> str:
        return f"Device({self.chip.name!r})"

    @functools.cached_property
    def jax_device(self) -> Any:
        return self._platform()

    @property
    def findings(self) -> list[Finding]:
        """What the sanitizer has found so far, without repeats and bounded for each rule."""
        return self.sanitizer.findings

    def tensor(self, array: Any, *, format: Any = "nd", host: bool = False) -> Tensor:
        """Copies a NumPy or JAX array to the device.

        `format` labels the bytes as they are given. `host=True` keeps a host copy too.
        """
        require_eager("device.tensor")
        if not (isinstance(array, jax.Array) and is_on_card(array, self.jax_device)):
            array = as_array(array)
        desc = TensorDesc(array.dtype, array.shape, format)
        if not array.size:
            return Tensor(desc)
        tensor = self._allocate(desc, array.nbytes, 0)
        upload = functools.partial(tensor.overwrite, detached(array))
        self._scheduler.run_blocking(Copy(array.nbytes, None, tensor.buffer, upload))
        tensor.host = np.array(array, order="C") if host else None
        return tensor

    def empty(self, desc: TensorDesc) -> Tensor:
        """An uninitialised tensor.

        Its bytes are poison: NaN as floats and -1 as integers. The sanitizer follows them, and
        says where they were allocated if they reach an index, a length or an attended key.
        """
        return self._filled(desc, POISON)

    def zeros(self, desc: TensorDesc) -> Tensor:
        return self._filled(desc, 0)

    def _filled(self, desc: TensorDesc, fill: int) -> Tensor:
        if not isinstance(desc, TensorDesc):
            raise TypeError(f"Expected a TensorDesc(dtype, shape), got {type(desc).__name__}.")
        return Tensor(desc) if desc.is_empty else self._allocate(desc, desc.nbytes, fill)

    def _allocate(self, desc: TensorDesc, nbytes: int, fill: int) -> Tensor:
        buffer = self.memory.allocate(nbytes, fill=fill)
        tensor = Tensor(desc, buffer)
        if not self.current_stream.recording:  # Otherwise it is the recording's to keep.
            buffer.holder = weakref.ref(tensor)
        return tensor

    def free(self, tensor: Tensor) -> None:
        """Releases the tensor's buffer now, for every handle. Dropping them all does the same."""
        with self._scheduler.lock:
            self.memory.free(tensor.buffer)

    def copy(self, destination: Tensor, source: Any, *, stream: Stream | None = None) -> None:
        """Copies the bytes of a tensor or an array over the start of `destination`.

        Each side means its device buffer if it has one, and its host array otherwise. The host
        waits for the copy, unless it is queued on a `stream`.
        """
        source = source if isinstance(source, Tensor) else host_tensor(source)
        nbytes, target = source.data_size, destination.buffer or destination.host
        if not nbytes:
            return
        if target is None or not source.has_data:
            raise COPY_NULL.error("Cannot copy into or from a tensor without memory")
        if nbytes > target.nbytes:
            raise COPY_ROOM.error(f"Cannot copy {nbytes} bytes into {target.nbytes}")
        into, out_of = (Tensor(t.desc, t.buffer, t.host) for t in (destination, source))
        copy = Copy(nbytes, out_of.buffer, into.buffer, functools.partial(_copy, into, out_of))
        if stream is None:
            return self._scheduler.run_blocking(copy)
        if not copy.operands:
            raise COPY_KIND.error("A stream cannot copy from host to host")
        stream.submit(copy)

    @property
    def default_stream(self) -> Stream:
        return self._streams.default

    @property
    def current_stream(self) -> Stream:
        """Where this thread's launches go: the default stream, unless inside `with stream:`."""
        return self._streams.get()

    def stream(self) -> Stream:
        """A new stream, unordered with the others."""
        return Stream(self._scheduler, self._streams)

    def synchronize(self) -> None:
        """Waits for all work on every stream."""
        self._scheduler.wait_for_device(self.default_stream.queue)

    def observe(self, observer: Observer) -> contextlib.AbstractContextManager[None]:
        """Tells `observer` of everything that the device does in the block."""
        return self._scheduler.observers.including(observer)

    @contextlib.contextmanager
    def trace(
        self, path: str | Path | None = None, *, max_events: int = MAX_EVENTS
    ) -> Iterator[Trace]:
        """Records what the device does in the block. It is saved to `path` even on a failure."""
        if path is not None:
            check_writable(path)
        trace = Trace(self.chip, self.memory.in_use, max_events)
        try:
            with self.observe(trace):
                yield trace
        except Exception as error:
            trace.failed(error)
            raise
        finally:
            if path is not None:
                trace.save(path)


def _contents(source: Tensor, target: object) -> Data:
    """A copy of its bytes, which is made on the card if they stay there."""
    buffer, desc = source.buffer, source.desc
    if not (isinstance(buffer, CardBuffer) and isinstance(target, CardBuffer)):
        return aligned_copy(source.peek())
    if buffer.jax_device != target.jax_device or min(desc.shape, default=0) <= 0:
        return aligned_copy(source.peek())
    bits = bits_dtype(desc.dtype.numpy)
    words = desc.dtype.numpy.itemsize // bits.itemsize
    return detached(buffer.nearest(bits, (*desc.shape[:-1], desc.shape[-1] * words)))


def _copy(destination: Tensor, source: Tensor) -> None:
    if source.buffer is not None and source.buffer is destination.buffer:
        return
    data = _contents(source, destination.buffer)
    destination.overwrite(data)
    if destination.buffer and source.buffer:
        destination.buffer.shadow.copy_from(source.buffer.shadow, data.nbytes)
