"""The private names of PyTorch's that the stand-in uses outside this folder, and most others.

Importing this module looks them all up, so a version that lacks one fails here and not mid-run.
"""

import re
import sys
from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter, methodcaller, or_
from types import FrameType
from typing import Any

import torch
from torch._prims_common import suggest_memory_format as _suggested_format
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.jit import _builtins
from torch.utils import _device, _pytree, backend_registration


def _keys(*names: str) -> Any:
    sets = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return reduce(or_, sets)


# The device.
backend_name = torch._C._get_privateuse1_backend_name
set_up_backend = backend_registration._setup_privateuseone_for_python_backend
DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)
Stream, Event, Generator = torch._C.Stream, torch._C.Event, torch._C.Generator
device_in_cpp = torch._C._accelerator_getDeviceIndex
LIBRARY_PATH = torch._C.__file__

# Memory.
new_storage = torch._C.StorageBase.__new__
storage_at = torch._C._construct_storage_from_data_pointer
storage_address = generator_address = attrgetter("_cdata")
_create_tensor, _wrapper = torch._C._acc.create_empty_tensor, torch.Tensor._make_wrapper_subclass
swap_memory = torch._C.StorageBase._swap_data_ptr_
negative_view = torch.Tensor._neg_view

# The dispatcher.
CPU_KERNEL = _keys("CPU")
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
below_autograd = torch._C._AutoDispatchBelowAutograd
no_dispatch_modes, no_function_modes = torch._C._DisableTorchDispatch, torch._C.DisableTorchFunction
parse_schema, schema_of = torch._C.parse_schema, attrgetter("_schema")
dispatcher_of = attrgetter("_op")
takes_numbers = torch._C._should_allow_numbers_as_tensors
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
reshape_alias = torch.ops.aten._reshape_alias.default
to_copy = torch.ops.aten._to_copy.default
copy_from = torch.ops.aten._copy_from.default
local_scalar = torch.ops.aten._local_scalar_dense.default
efficient_zeros = torch.ops.aten._efficientzerotensor.default
shallow_copy_test = torch.ops.aten._has_compatible_shallow_copy_type.default
lstm_cell = torch.ops.aten._thnn_fused_lstm_cell.default
gru_cell = torch.ops.aten._thnn_fused_gru_cell.default
without_autocast = partial(torch._C._ExcludeDispatchKeyGuard, _keys("AutocastPrivateUse1"))
_ABOVE_KERNELS = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView", "AutocastCPU")
kernels_only = partial(torch._C._ExcludeDispatchKeyGuard, _keys(*_ABOVE_KERNELS))
inference = partial(torch._C._InferenceMode, True)
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

kernels_for = torch._C._dispatch_get_registrations_for_dispatch_key
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
base_of = attrgetter("_base")

# Autograd.
any_requires_grad = torch._C._any_requires_grad
backward_node = torch._C._current_autograd_node
nodes_made, number_of = torch._C._autograd._get_sequence_nr, methodcaller("_sequence_nr")
unscale_gradients = torch.amp.GradScaler._unscale_grads_
run_backward = torch.autograd.graph._engine_run_backward
view_origin = torch._C._autograd._get_creation_meta
set_view_origin = torch._C._autograd._set_creation_meta
ORDINARY_VIEW = torch._C._autograd.CreationMeta.DEFAULT
keeping_versions = torch.autograd._unsafe_preserve_version_counter
version_of = torch.Tensor._version.__get__

# Compilers.
device_constructors = _device._device_constructors
register_builtin = _builtins._register_builtin
_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)

# What is told from the text of an error, or from the frames on the stack.
HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
CANNOT_GROW = "not resizable"
NOT_DETERMINISTIC = "does not have a deterministic implementation"
PRINTING = "torch._tensor_str"
"""It computes in float64, but torch_npu prints a copy on the host."""
COMPARING = "torch.testing._comparison"
"""It is how a test looks at its results, and no part of the program that is judged."""
CALLING = type(torch.ops.aten.add).__module__
_CALLS = {type(op).__call__.__code__ for op in (torch.ops.aten.add, torch.ops.aten.add.Tensor)}


class _Placeholder(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


def empty_tensor(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One without elements. Only a subclass can be made on a later device, but not its views."""
    if not device.index:
        return _create_tensor((0,), dtype)
    placeholder = _wrapper(_Placeholder, (0,), dtype=dtype, device=device)
    return torch.ops.aten.view.default.redispatch(CPU_KERNEL, placeholder, (0,))


def on_cpu_kernel(op: Any) -> Callable[..., Any]:
    """`op` as the CPU runs it, whatever its tensors say, and with no Python in between."""
    return partial(op._handle.redispatch_boxed, CPU_KERNEL)


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of a kernel that runs between graphs, and out of what it calls."""
    if code := getattr(kernel, "__code__", None):
        _frames.set_code_exec_strategy(code, _SKIP)
    return kernel


def between_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `torch.compile` end its graph at a call, as it would at one of compiled code."""
    vars(function)["_torchdynamo_disable"] = True
    return untraced(function)


def typed_keywords() -> set[str]:
    """Those of the call in `torch.ops` that led here. The dispatcher drops any at its default."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code not in _CALLS:
        frame = frame.f_back
    return set(frame.f_locals["kwargs"]) if frame else set()


def takes_over_dispatch(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def looks_like(tensor: torch.Tensor, memory_format: torch.memory_format) -> bool:
    """Whether its strides are in that order, with gaps or without."""
    return _suggested_format(tensor) == memory_format


def has_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_autocast_on_cuda(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and _has_kernel(op.name(), "AutocastCUDA")


def accelerator_function(name: str) -> Callable[..., Any]:
    return getattr(torch._C, f"_accelerator_{name}")


def replace_accelerator_function(name: str, function: Callable[..., Any]) -> None:
    # `torch.compile` fails if it meets one function under two names.
    setattr(torch._C, f"_accelerator_{name}", untraced(lambda *args: function(*args)))
