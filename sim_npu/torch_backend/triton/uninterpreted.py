"""With TRITON_INTERPRET set, `triton.jit` makes functions that would run unchecked."""

import gc
import sys

import triton
import triton.language as tl


def install() -> None:
    """Turns that off, and mends the functions made so far, which include Triton's own library."""
    was_set = triton.knobs.runtime.interpret
    vars(triton.knobs.runtime)["interpret"] = False  # An assignment would change the environment.
    if not (was_set and (interpreter := sys.modules.get("triton.runtime.interpreter"))):
        return
    for each in gc.get_objects():
        if type(each) is interpreter.InterpretedFunction:
            function, keywords, each.__class__ = each.fn, each.kwargs, triton.JITFunction
            triton.JITFunction.__init__(each, function, **keywords)
            if hasattr(tl.tensor, name := each.__name__) and getattr(tl, name, None) is each:
                setattr(tl.tensor, name, each)
