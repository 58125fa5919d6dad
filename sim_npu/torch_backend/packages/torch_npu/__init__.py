"""sim-npu's stand-in for `torch_npu`.

Its calls, such as `npu_rms_norm`, are put here from their declarations; docs/calls.md lists them.
"""

__version__ = "2.13.0"
__sim_npu__ = True

from sim_npu.torch_backend.processes import entry

entry.load()  # First: this may be imported before PyTorch.

from sim_npu.torch_backend import absent
from sim_npu.torch_backend.calls.formats import (
    Format,
    empty_with_format,
    get_npu_format,
    get_storage_size,
    npu_format_cast,
)
from torch_npu import (
    _C,
    _inductor,
    atb,
    contrib,
    distributed,
    multiprocessing,
    npu,
    op_plugin,
    optim,
    profiler,
    utils,
)

hifloat8, float8_e8m0fnu, float4_e2m1fn_x2 = 290, 293, 296


def _apply_all_patches() -> None:
    """The import has made all of its changes to PyTorch, so none is left to make."""


__getattr__ = absent.guard(__name__)
