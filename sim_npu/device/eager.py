"""The device works on concrete values, and says so when JAX is tracing."""

import jax
from jax.extend.core import get_opaque_trace_state

from sim_npu.errors import UnsupportedError

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def require_eager(what: str) -> None:
    if get_opaque_trace_state() != _EAGER:
        raise UnsupportedError(
            f"{what} cannot run under jit, vmap, scan or grad: the gate and the sanitizer read "
            "concrete values, and buffers change in place. Use the plain JAX functions in "
            "sim_npu.kernels there, such as kernels.mla_decode."
        )
