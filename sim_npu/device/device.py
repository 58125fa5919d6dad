"""The simulated device: a chip's memory and a sanitizer, on top of one JAX device."""

import threading
from typing import Any

import jax

from sim_npu.device.chips import DEFAULT_CHIP, Chip, find_chip
from sim_npu.device.memory import Memory
from sim_npu.device.sanitizer import Sanitizer
from sim_npu.device.stream import Stream
from sim_npu.errors import AclStatus, Finding, LaunchError
from sim_npu.tensor import Tensor, TensorDesc
from sim_npu.tensor.buffer import POISON, aligned_copy
from sim_npu.tensor.tensor import as_array


def _find_jax_device(wanted: Any) -> Any:
    if wanted is not None and not isinstance(wanted, str):
        return wanted
    try:
        return jax.local_devices(backend=wanted)[0]
    except RuntimeError:
        raise ValueError(
            f"JAX has no {wanted!r} platform here; its default is {jax.default_backend()!r}."
        ) from None


class Device:
    """A simulated NPU.

    Args:
      chip: a profile's name, or a `Chip`.
      jax_device: where the numbers are computed: a JAX device or a platform such as `"gpu"`.
      sanitize: `"raise"` raises errors and logs warnings, `"strict"` raises both, `"warn"` logs
        both and gives NaN for what is undefined, and `"off"` does the same in silence.
    """

    def __init__(
        self, chip: str | Chip = DEFAULT_CHIP, *, jax_device: Any = None, sanitize: str = "raise"
    ) -> None:
        self.chip = chip if isinstance(chip, Chip) else find_chip(chip)
        self.sanitizer = Sanitizer(sanitize)
        self.jax_device = _find_jax_device(jax_device)
        self.memory = Memory(self.chip.memory_bytes, self.jax_device)
        self._lock = threading.RLock()
        self.default_stream = Stream(self._lock)

    def __repr__(self) -> str:
        return f"Device({self.chip.name!r}, jax_device={self.jax_device!r})"

    @property
    def findings(self) -> list[Finding]:
        """What the sanitizer has found so far, without repeats and bounded for each rule."""
        return self.sanitizer.findings

    def tensor(self, array: Any, *, format: Any = "nd", host: bool = False) -> Tensor:
        """Copies a NumPy or JAX array to the device.

        `format` labels the bytes as they are given. `host=True` keeps a host copy too.
        """
        array = as_array(array)
        desc = TensorDesc(array.dtype, array.shape, format)
        if not array.size:
            return Tensor(desc)
        tensor = Tensor(desc, self.memory.allocate(array.nbytes), array.copy() if host else None)
        assert tensor.buffer is not None
        tensor.buffer.write(aligned_copy(array))
        return tensor

    def empty(self, desc: TensorDesc) -> Tensor:
        """An uninitialised tensor. Its bytes are poison: NaN as floats, -1 as integers."""
        return self._allocate(desc, POISON)

    def zeros(self, desc: TensorDesc) -> Tensor:
        return self._allocate(desc, 0)

    def _allocate(self, desc: TensorDesc, fill: int) -> Tensor:
        if not isinstance(desc, TensorDesc):
            raise TypeError(f"Expected a TensorDesc(dtype, shape), got {type(desc).__name__}.")
        if desc.is_empty:
            return Tensor(desc)
        return Tensor(desc, self.memory.allocate(desc.nbytes, fill=fill))

    def copy(self, destination: Tensor, source: Any) -> None:
        """Copies the bytes of a tensor or an array over the start of `destination`.

        Each side means its device buffer if it has one, and its host array otherwise.
        """
        data = source.peek() if isinstance(source, Tensor) else as_array(source)
        target = destination.buffer or destination.host
        if not data.size:
            return
        if isinstance(source, Tensor) and source.buffer and source.buffer is target:
            return
        if target is None:
            message = f"Cannot copy into a tensor without memory ({destination}). Allocate it."
            raise LaunchError(message, AclStatus.ACL_ERROR_INVALID_PARAM, "runtime", "copy.null")
        if data.nbytes > target.nbytes:
            message = f"Cannot copy {data.nbytes} bytes into {target.nbytes}. Allocate more room."
            status = AclStatus.ACL_ERROR_RT_PARAM_INVALID
            raise LaunchError(message, status, "runtime", "copy.capacity")
        with self._lock:
            destination.overwrite(aligned_copy(data))
            origin = source.buffer if isinstance(source, Tensor) else None
            if destination.buffer and origin:
                destination.buffer.shadow.copy_from(origin.shadow, data.nbytes)

    def synchronize(self) -> None:
        """Waits for all work that has been launched."""
        with self._lock:
            self.memory.wait()
