"""With TRITON_INTERPRET set, `triton.jit` makes functions that would run unchecked."""

import functools
import sys

import triton
import triton.language as tl


def install() -> None:
    """Turns that off, and replaces the functions made so far, as all of Triton's library is."""
    was_set = triton.knobs.runtime.interpret
    vars(triton.knobs.runtime)["interpret"] = False  # An assignment would change the environment.
    if not was_set:
        return
    from triton.runtime.interpreter import InterpretedFunction

    @functools.cache
    def twin(kernel: InterpretedFunction) -> triton.JITFunction:
        for cell in kernel.fn.__closure__ or ():
            if type(inner := cell.cell_contents) is InterpretedFunction and inner is not kernel:
                cell.cell_contents = twin(inner)
        return triton.JITFunction(kernel.fn, **kernel.kwargs)

    InterpretedFunction.run = property(lambda kernel: twin(kernel).run)
    for module in sys.modules.copy().values():
        for name, value in dict(getattr(module, "__dict__", ())).items():
            if type(value) is InterpretedFunction:
                setattr(module, name, twin(value))
                if module is tl and hasattr(tl.tensor, name):
                    setattr(tl.tensor, name, twin(value))
