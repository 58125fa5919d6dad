"""What only PyTorch's side can see of the calls that pool tokens through a cache of states."""

from types import SimpleNamespace

from sim_npu.errors import UnsupportedError
from sim_npu.tensor import Format
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.refusals import STRIDED_INPUT
from sim_npu.torch_backend.calls.wrapping import check_strides, require_format
from sim_npu.torch_backend.tensors import memory


@in_earnest
def check_pooling(call: str, a: SimpleNamespace) -> None:
    """The device finds a page by the first stride, and ignores the others."""
    require_format(call, Format.ND, vars(a))
    name = "x" if "x" in vars(a) else "hidden_states"
    if 0 in vars(a)[name].shape[:-1]:
        raise UnsupportedError(
            f"{call} {name}: a batch of no tokens is not modelled. Skip the call."
        )
    cache = a.state_cache
    if cache.ndim != 3 or cache.is_contiguous() or memory.is_spaced(cache):
        return
    if len(cache) > 1 and cache.stride(0) < (page := cache.shape[1] * cache.shape[2]):
        problem = f"expected pages at least {page} elements apart, got {cache.stride(0)}"
        raise STRIDED_INPUT.error(f"{call} state_cache: {problem}", "Pages must not overlap.")
    check_strides(call, {"state_cache": cache})
