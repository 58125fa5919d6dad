"""The device works on concrete values, and says so when JAX is tracing."""

from sim_npu.errors import UnsupportedError
from sim_npu.kernels.core.threads import is_eager


def require_eager(what: str) -> None:
    if not is_eager():
        raise UnsupportedError(
            f"{what} cannot run under jit, vmap, scan or grad: the gate and the sanitizer read "
            "concrete values, and buffers change in place. Use the plain JAX functions in "
            "sim_npu.kernels there, such as kernels.mla_decode."
        )
