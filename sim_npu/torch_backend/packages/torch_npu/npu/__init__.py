"""`torch.npu`: the names of its modules."""

from inspect import ismodule as _is_module

from sim_npu._forks import is_bad_fork as _is_in_bad_fork
from torch_npu.npu import amp, utils
from torch_npu.npu._devices import (
    _lazy_call,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
    utilization,
)
from torch_npu.npu._limits import (
    get_device_limit,
    get_stream_limit,
    reset_stream_limit,
    set_device_limit,
    set_stream_limit,
)
from torch_npu.npu._options import (
    CppWrapperCodegen,
    PythonWrapperCodegen,
    Scheduling,
    WrapperFxCodegen,
    config,
    get_amp_supported_dtype,
    get_autocast_dtype,
    get_sync_debug_mode,
    is_autocast_enabled,
    is_jit_compile_false,
    set_autocast_dtype,
    set_autocast_enabled,
    set_compile_mode,
    set_option,
    set_sync_debug_mode,
)
from torch_npu.npu._typed import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
    make_graphed_callables,
)
from torch_npu.npu.memory import (
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    get_allocator_backend,
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_host_memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_host_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_npu.npu.mstx import mstx
from torch_npu.npu.pools import MemPool, NPUPluggableAllocator, use_mem_pool
from torch_npu.npu.precision import conv, matmul, set_deterministic_level
from torch_npu.npu.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu.npu.super_kernels import super_kernel_scope_begin, super_kernel_scope_end
from torch_npu.npu.utils import clear_npu_overflow_flag, get_npu_overflow_flag

_lazy_init = init
_initialized = True  # Without it, torch.utils.checkpoint draws other numbers when it recomputes.
__all__ = sorted(
    name
    for name, member in globals().items()
    if not (name.startswith("_") or _is_module(member) or member is Scheduling)
)
