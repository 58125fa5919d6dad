"""What the specialisations of a kernel share: one run of the front end, and one program."""

import hashlib
import threading

from triton.compiler import ASTSource
from triton.runtime.jit import compute_cache_key

from sim_npu._forks import freed_in_child
from sim_npu.device.chips import Chip
from sim_npu.errors import Finding, LaunchError
from sim_npu.torch_backend.triton import dialect, limits
from sim_npu.torch_backend.triton.compiler import machine, reading
from sim_npu.torch_backend.triton.modules import MLIRCompilationError

_ONE_AT_A_TIME = freed_in_child(threading.RLock())


class Translation:
    """A kernel's IR for some types and constants. Alignment, device and options play no part."""

    def __init__(self, source: ASTSource) -> None:
        self.name = source.name
        self.text = dialect.emit(source)
        self.hash = hashlib.sha256(self.text.encode()).hexdigest()
        self._tree = reading.read(self.text, dialect.is_library)
        self._findings: dict[tuple[Chip, bool], list[Finding]] = {}
        self._program: machine.Program | None = None

    def check(self, chip: Chip, multibuffer: bool) -> list[Finding]:
        """Raises where the device's compiler refuses the kernel, and returns what it may refuse."""
        if (key := (chip, multibuffer)) not in self._findings:
            try:
                found = limits.check(self._tree, self.name, chip, multibuffer=multibuffer)
            except LaunchError as x:
                raise MLIRCompilationError(x.message, x.status, x.phase, x.rule) from None
            self._findings[key] = found
        return self._findings[key]

    @property
    def program(self) -> machine.Program:
        """It is built for the first launch, since clients warm up more than they ever launch."""
        if self._program is None:
            with _ONE_AT_A_TIME:
                if self._program is None:
                    self._program = machine.build(self.text, self._tree)
        return self._program


def translate(source: ASTSource) -> Translation:
    """The kernel keeps its translations, so they last as long as it does, whatever the device."""
    kernel = source.fn
    parts = [*source.signature.items(), *source.constants.items()]
    key = compute_cache_key({}, parts, kernel.cache_key)
    with _ONE_AT_A_TIME:
        known = vars(kernel).setdefault("translations", {})
        if key not in known:
            known[key] = Translation(ASTSource(kernel, source.signature, source.constants))
        return known[key]
