"""What `torch.npu` refuses and reports: devices, copies, events, graphs and generators."""

from sim_npu.errors import AclStatus, Check, Refusal

NO_DEVICE = Refusal(
    "device.index",
    "a device that exists",
    "Ask for more with --devices=N, --sim-npu-devices=N or install(devices=N). "
    "ASCEND_RT_VISIBLE_DEVICES must list ids in rising order.",
    AclStatus.ACL_ERROR_RT_INVALID_DEVICEID,
)
UNCHOSEN = Check(
    "device.not-set",
    "error",
    "A thread that has set no device uses the current one, in a process that works on another.",
    "Each thread starts on npu:0. Call torch.npu.set_device in it first.",
)
PROFILER_IGNORED = Check(
    "profiler.ignored",
    "warning",
    "The profiler or mstx is given a bad value, or is called out of turn.",
    "The value or the call is ignored, so the profile may lack what you wanted.",
)
REFILLED = Check(
    "copy.source-refilled",
    "error",
    "Pinned memory changes before the host has waited for a non-blocking copy from it.",
    "Record an event after the copy and synchronize it before refilling, or use a new buffer.",
)
EARLY_READ = Check(
    "copy.read-too-soon",
    "error",
    "Host memory that a non-blocking copy or a kernel writes is used before that is waited for.",
    "Synchronize its stream, or an event recorded after it, first.",
)
HOST_RELEASED = Check(
    "copy.host-released",
    "error",
    "Host memory is freed or unregistered while a copy by address may still use it.",
    "An address keeps nothing alive. Keep the memory until the host has waited for the copy, or "
    "for as long as its graph is replayed.",
)
BAD_ADDRESS = Check(
    "copy.bad-address",
    "error",
    "A copy by address names bytes outside one live allocation, or that the process cannot reach.",
    "Take each address from data_ptr() of a tensor that is kept, and count offsets and sizes in "
    "bytes.",
)
WRONG_DIRECTION = Check(
    "copy.wrong-direction",
    "error",
    "The direction of a copy by address contradicts its addresses.",
    "swap_blocks_batch takes 0 to the device, 1 to the host and 2 within the device. "
    "acl.rt.memcpy takes 1, 2 and 3 for those.",
)
OVERLAP = Check(
    "copy.overlap",
    "error",
    "A copy by address writes bytes that it, or another of its batch, also reads or writes.",
    "Nothing orders the copies of one batch. Split it, or go through a temporary.",
)
REFUSED_COPY = Check(
    "copy.refused",
    "error",
    "A copy by address, or the pinning of host memory, is refused.",
    "It fails the run even if the caller goes on, since callers then do without the copy.",
)
COPY_DIRECTION = Refusal(
    "copy.direction",
    "a known direction",
    WRONG_DIRECTION.fix,
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
COPY_SIZE = Refusal(
    "copy.size",
    "a size that is not negative, and that the destination has room for",
    "Count both in bytes.",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
COPY_LISTS = Refusal(
    "copy.lists",
    "sources, destinations and sizes as int64 tensors on the CPU, of one length",
    "Make each with torch.tensor(values, dtype=torch.int64, device='cpu').",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
COPY_STREAM = Refusal(
    "copy.stream",
    "the handle of a live stream",
    "Pass stream.npu_stream, and keep the stream.",
    AclStatus.ACL_ERROR_RT_PARAM_INVALID,
)
CAPTURED_PAGEABLE = Refusal(
    "capture.pageable-copy",
    "pinned or registered host memory in a captured copy by address",
    "Allocate it with pin_memory=True, or pass it to register_pinned_host_mmap.",
    AclStatus.ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
)
REGISTRATION = Refusal(
    "copy.register",
    "a contiguous CPU tensor with elements, on a 4096-byte boundary and not yet registered",
    "Register torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8), once.",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
UNREGISTRATION = Refusal(
    "copy.unregister",
    "the address and the size of a registration",
    "Pass the tensor that was registered, once.",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
UNUSED_UPDATE = Check(
    "capture.unused-update",
    "warning",
    "NPUGraph.update is given a keyword that no captured call has, so the old values are replayed.",
    "Use the call's own keyword, and capture MLA with output=.",
)
ERROR_MODE = Refusal(
    "capture.error-mode",
    "a known capture_error_mode",
    "Pass global, thread_local or relaxed.",
)
CAPTURE_SETTING = Refusal(
    "capture.setting",
    "neither TASK_QUEUE_ENABLE=2 nor pin_memory_expandable_segments:True",
    "Change that setting, or run without graphs.",
)
DEFAULT_STREAM = Refusal(
    "capture.default-stream",
    "a stream other than the default one",
    "Capture within torch.npu.graph(g), or enter a new torch.npu.Stream() first.",
)
SECOND_WAIT = Refusal(
    "event.second-wait",
    "one wait for each record of an external event",
    "Reset the event after each wait, or give each wait an event of its own.",
)
HOST_GENERATOR = Refusal(
    "aten.generator",
    "an npu generator for an operator on the npu",
    'Pass torch.Generator("npu"), or draw on the CPU and move the result.',
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
CAPTURED_GENERATOR = Refusal(
    "capture.generator",
    "no new generator, new seed, get_offset or set_offset in a capture",
    "Do that before the capture. Each replay draws from the generator as it is then.",
    AclStatus.ACL_ERROR_API_NOT_SUPPORT,
)
DROPPED_GRADIENTS = Refusal(
    "optim.set-to-none",
    "no zero_grad(set_to_none=True) on a fused optimizer",
    "It keeps its gradients in one tensor. Pass set_to_none=False, also through accelerate.",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
NO_CALLBACKS = Refusal(
    "memory.allocator-callbacks",
    "callbacks for a pluggable allocator",
    "Call vllm_ascend_C.init_module(on_malloc, on_free) before a tensor joins its pool.",
    AclStatus.ACL_ERROR_RT_MEMORY_ALLOCATION,
)
UNPAIRED_SCOPE = Refusal(
    "super-kernel.scope",
    "an end for each scope's beginning, with its name and in its capture",
    "Give super_kernel_scope_begin and super_kernel_scope_end one name, in the same capture.",
)
UNFINISHED_GRAPH = Refusal(
    "super-kernel.graph",
    "a graph whose capture has ended",
    "Optimise it after the block of torch.npu.graph(g).",
)
DETERMINISTIC_LEVEL = Refusal(
    "device.deterministic-level",
    "a deterministic level from 0 to 3",
    "Pass 0 to turn it off, or 3 for results that do not depend on the batch.",
    AclStatus.ACL_ERROR_INVALID_PARAM,
)
