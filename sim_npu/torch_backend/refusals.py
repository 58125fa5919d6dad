"""What the calls of `torch_npu` refuse and report. `explain` reads this, so it needs no torch."""

from functools import partial

from sim_npu.errors import AclStatus, Check, Refusal

_atb = partial(Refusal, phase="setup")
_aclnn = partial(_atb, status=AclStatus.ACLNN_ERR_PARAM_INVALID)
_tiling = partial(_atb, status=AclStatus.ACLNN_ERR_INNER_TILING_ERROR)

ENUM = Refusal("wrapper.enum", "a string that the call knows", "Pass one of those.", phase="create")
REQUIRED = _atb("wrapper.required", "a tensor where the schema has one", "It cannot be left out.")
HUGE_LENGTH = _atb("wrapper.length-size", "lengths that fit int32", "Was it initialised?")
HOST_LENGTHS = _atb("wrapper.host-lengths", "lengths on the host", "Keep them on the CPU.")
STRIDED_OUTPUT = _atb(
    "wrapper.contiguous-output",
    "a contiguous output",
    "Allocate it on its own, not as a slice of a wider tensor.",
)
STRIDED_INPUT = _aclnn("wrapper.contiguous-input", "a contiguous tensor", "Call .contiguous().")
LOST_OUTPUT = Check(
    "wrapper.lost-output",
    "warning",
    "An output is strided, so the result goes to a temporary.",
    "Pass a contiguous tensor, and copy from it afterwards.",
)
IGNORED_RESULT = Check(
    "wrapper.ignored-result",
    "warning",
    "A ring attention call without calc_type ignores pre_out.",
    'To merge with it, pass calc_type="calc_type_default".',
)

LIST_LENGTHS = _aclnn(
    "attention-update.list-lengths",
    "one lse for each output",
    "Pass the two results of every part.",
)
LAYOUT = _aclnn("fused-attention.layout", "a known input_layout", "Pass one of those.")
OUTPUTS = _aclnn("fused-attention.outputs", "two tensors in out", "Pass out=[attention, lse].")
INT8_OFFSETS = _tiling("fused-attention.int8-offsets", "no int8 offset", "Quantise symmetrically.")
STRIDED_KEYS = _tiling(
    "fused-attention.contiguous-keys",
    "contiguous keys and values",
    "Call .contiguous() on it or, for a cache, "
    "allocate latents and rotary keys as tensors of their own.",
)
LENGTH_SIZE = _tiling("fused-attention.length-size", "int32 lengths", "Was it initialised?")

NO_DEVICE = Refusal(
    "device.index",
    "a device that exists",
    "Ask for more with --devices=N, --sim-npu-devices=N or install(devices=N). "
    "ASCEND_RT_VISIBLE_DEVICES must list ids in rising order.",
    AclStatus.ACL_ERROR_RT_INVALID_DEVICEID,
)
IGNORED_STRIDES = Check(
    "wrapper.ignored-strides",
    "error",
    "A kernel that takes only addresses gets a strided or NZ tensor, and so reads other elements.",
    "Pass a contiguous ND tensor.",
)
SECOND_TABLE = Check(
    "wrapper.second-rotary-table",
    "warning",
    "_npu_rotary_embedding keeps the first table that it sees for the life of the process, and "
    "ignores later ones. Here the given table is used.",
    "For a model with two tables, use npu_mrope.",
)
GROUP_TYPE = _aclnn("grouped-matmul.group-type", "group_type -1, 0 or 2", "Pass 0 for experts.")
GROUPED_LISTS = _aclnn(
    "grouped-matmul.lists",
    "one x with a group list or one for each of up to 128 weights, a bias or scale for each "
    "weight, and split_item 2 or 3 unless group_type is -1",
    "For experts, pass x=[rows], weight=[stack], split_item=2, group_type=0 and a group_list.",
)
UNTAGGED_WEIGHT = _aclnn(
    "grouped-matmul-swiglu-quant.nz-weight",
    "a weight that is stored as NZ",
    "Convert it with npu_format_cast(weight, 29).",
)

UNLISTED_DTYPE = Check(
    "aten.dtype",
    "warning",
    "One of PyTorch's operators gets a dtype that the device does not list for it, and may refuse "
    "with 161002. Here it runs.",
    "Compute in float32, float16 or bfloat16, or on the CPU.",
)
NO_DOUBLE = Check(
    "aten.double",
    "warning",
    "A tensor on the device is cast to float64, for which the device gives float32.",
    "Move it to the CPU first.",
)
MANY_AXES = Check(
    "aten.axes",
    "warning",
    "A strided copy has more than 8 axes, which the device refuses.",
    "Merge axes, or drop those of size 1, before permuting.",
)
HOST_ROUTE = Check(
    "aten.host-fallback",
    "warning",
    "One of PyTorch's operators has no kernel, so it will fall back to run on the CPU.",
    "That waits for the stream and cannot be captured. Use other operators where it matters.",
)
SLOW_ROUTE = Check(
    "aten.ai-cpu",
    "warning",
    "One of PyTorch's operators runs on the chip's AI CPU, which is many times slower.",
    "Cast the keys to float32 if they are below 2**24.",
)
UNCAPTURABLE = Check(
    "capture.uncapturable",
    "warning",
    "A capture has one of PyTorch's operators that the device refuses there.",
    "Move it out of the capture, keep indices on the device, and use torch.where for masks.",
)
REFILLED = Check(
    "copy.source-refilled",
    "warning",
    "Pinned memory changes before the host has waited for a non-blocking copy from it.",
    "Record an event after the copy and synchronize it before refilling, or use a new buffer.",
)
EARLY_READ = Check(
    "copy.read-too-soon",
    "warning",
    "The destination of a non-blocking copy to the host is used before the copy is waited for.",
    "Synchronize its stream, or an event recorded after the copy, first.",
)

REAL_CALL_REFUSES = Check(
    "wrapper.device-refuses",
    "warning",
    "The real call refuses these arguments. Here it runs.",
    "The real call refuses this.",
)
DEVICE_LENGTHS = Check(
    "wrapper.device-lengths",
    "warning",
    "A list of lengths is given as a device tensor, so the host waits for the stream to read it.",
    "Keep lengths on the CPU.",
)
STAYS_ND = Check(
    "format.not-allowed",
    "warning",
    "A tensor is cast to NZ without opting in, so the device leaves it as it is. Here it is cast.",
    "Set torch.npu.config.allow_internal_format = True first.",
)
UNUSED_UPDATE = Check(
    "capture.unused-update",
    "warning",
    "NPUGraph.update is given a keyword that no captured call has, so the old values are replayed.",
    "Use the call's own keyword, and capture MLA with output=.",
)
