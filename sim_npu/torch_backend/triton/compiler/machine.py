"""Compiles kernels for the host with LLVM, keeps them on disk, and loads them."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from sim_npu import _compile_cache
from sim_npu._atomic import write_atomically
from sim_npu._forks import freed_in_child
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.triton.compiler import ledger, lowering
from sim_npu.torch_backend.triton.compiler.ir import Op
from sim_npu.torch_backend.triton.compiler.lowering import Interface

# These keep the interpreter's lock, and raise what a call back into Python has raised.
_KERNEL = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_COLLECT = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_DIGEST = hashlib.sha256().digest_size
_MOST_OPTIMISED = 25_000
"""Lines of LLVM's IR. Optimising takes quadratic time, so a longer kernel does without."""


class Program(NamedTuple):
    run: Callable[..., None]
    interface: Interface
    collect: Callable[..., int]
    """The ledger's routine of that name."""
    library: Any
    """The code is unloaded with this."""


class _Machine(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.lock = freed_in_child(threading.RLock())
        self._names = itertools.count()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._host = {
            "cpu": llvm.get_host_cpu_name(),
            "features": llvm.get_host_cpu_features().flatten(),
        }
        self._jit = llvm.create_lljit_compiler()
        self._folder = _compile_cache.triton_folder()
        sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self._version = f"{llvmlite.__version__} {self._host}".encode() + b"".join(sources)

    def _compile(self, source: str, level: int) -> bytes:
        """Level 2 also unrolls, which would treble a kernel's time to compile for little gain."""
        target = llvm.Target.from_default_triple()
        # The linker may put code and its constants gigabytes apart, which needs the large model.
        machine = target.create_target_machine(opt=level, codemodel="large", jit=True, **self._host)
        options = llvm.create_pipeline_tuning_options(speed_level=2 if level else 0)
        options.loop_unrolling = options.slp_vectorization = level == 2
        options.loop_vectorization = options.loop_interleaving = False
        # Left to the garbage collector, the context might go before its module.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            with llvm.create_pass_builder(machine, options) as passes:
                passes.getModulePassManager().run(module, passes)
            return machine.emit_object(module)

    def _cached(self, key: str, make: Callable[[], Any]) -> Any:
        """An entry starts with a digest of the rest, since damaged code would crash the process."""
        if self._folder is None:
            return make()
        path = self._folder / f"{hashlib.sha256(self._version + key.encode()).hexdigest()}-cache"
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if data[:_DIGEST] == hashlib.sha256(data[_DIGEST:]).digest():
                return pickle.loads(data[_DIGEST:])
        data = pickle.dumps(made := make())
        with contextlib.suppress(OSError, ValueError), write_atomically(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
        return made

    @functools.cached_property
    def _ledger(self) -> Any:
        code = self._cached("ledger", lambda: self._compile(ledger.source(), 2))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in ("PyObject_CallFunction", "Py_DecRef"):
            builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        return builder.export_symbol("collect").link(self._jit, "ledger")

    def build(self, text: str, kernel: Op) -> Program:
        def make() -> tuple[bytes, Interface]:
            source, interface = lowering.lower(kernel)
            level = 0 if source.count("\n") > _MOST_OPTIMISED else 1
            return self._compile(source, level), interface

        code, interface = self._cached(text, make)
        collect = _COLLECT(self._ledger["collect"])
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_jit_library("ledger")
        builder.add_current_process().export_symbol("kernel")
        library = builder.link(self._jit, f"kernel{next(self._names)}")
        return Program(_KERNEL(library["kernel"]), interface, collect, library)


def build(text: str, kernel: Op) -> Program:
    """`kernel` was read from `text`."""
    machine = backend.state(_Machine)
    with machine.lock:
        return machine.build(text, kernel)
