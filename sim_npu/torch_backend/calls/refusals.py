"""What the calls of `torch_npu` refuse and report."""

from functools import partial

from sim_npu.errors import AclStatus, Check, Refusal, Status

_atb = partial(Refusal, phase="setup")
_aclnn = partial(_atb, status=AclStatus.ACLNN_ERR_PARAM_INVALID)
_tiling = partial(_atb, status=AclStatus.ACLNN_ERR_INNER_TILING_ERROR)
_OPT_IN = "Set torch.npu.config.allow_internal_format = True"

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
EMPTY_INPUT = _aclnn("wrapper.empty-input", "a tensor with elements", "Skip the call for no rows.")
SHARED_STORAGE = _aclnn(
    "wrapper.shared-storage",
    "a written tensor that shares no storage with an input",
    "Allocate it on its own.",
)
POOL_LAYOUT = _aclnn(
    "state.pool-layout",
    "a pool that does not overlap itself, and whose last axis, or for Kimi last two, are dense",
    "Allocate it in the order of its axes. Slots may lie apart.",
)
BASE_FORMAT = _aclnn(
    "wrapper.base-format",
    "a tensor in a base format such as ND",
    "Convert it with npu_format_cast(tensor, 2).",
)
NZ_FORMAT = _aclnn(
    "wrapper.nz-format",
    "a weight that is stored as NZ",
    f"{_OPT_IN}, and convert it with npu_format_cast(weight, 29).",
)
NO_FORMAT = Refusal(
    "format.host-tensor", "a tensor on the device", "Only those have a format. Call .npu() first."
)
RING_LSE = _atb(
    "wrapper.ring-lse",
    "an overload with two results for calc_type_ring",
    "Pass return_lse=True.",
    Status.ERROR_INVALID_IN_TENSOR_NUM,
)
SMALL_WORKSPACE = Refusal(
    "wrapper.workspace-size",
    "a workspace as large as the call's own query gives",
    "Query it with this call's arguments, and pass all of it.",
    phase="execute",
)
NO_STARTS = _atb(
    "wrapper.seq-starts",
    "seq_starts beside an ND cache",
    "Pass int32 zeros to read each sequence from its first token.",
    Status.ERROR_INVALID_TENSOR_DIM_NUM,
)
NZ_OUTPUTS = _atb(
    "wrapper.nz-outputs",
    "key= and value= beside an NZ cache",
    "Allocate both as [tokens, heads * width], and pass them.",
    Status.ERROR_INVALID_TENSOR_DIM,
)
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

IGNORED_STRIDES = Check(
    "wrapper.ignored-strides",
    "error",
    "A kernel that takes only addresses gets a strided or NZ tensor, and so reads other elements.",
    "Pass a contiguous ND tensor.",
)
SECOND_TABLE = Check(
    "wrapper.second-rotary-table",
    "error",
    "_npu_rotary_embedding is given a second table. It keeps the first that it sees for the life "
    "of the process, and ignores later ones.",
    "For a model with two tables, use npu_mrope.",
)
SECOND_RANGE = Check(
    "wrapper.second-expert-range",
    "error",
    "npu_moe_init_routing_v2 is given a second expert_num without active_expert_range. It keeps "
    "the first default range for the life of the process.",
    "Pass active_expert_range=[0, expert_num].",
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
    NZ_FORMAT.fix,
)

DEVICE_LENGTHS = Check(
    "wrapper.device-lengths",
    "warning",
    "A list of lengths is given as a device tensor, so the host waits for the stream to read it.",
    "Keep lengths on the CPU.",
)
HOST_OPERAND = Check(
    "wrapper.host-operand",
    "warning",
    "npu_geglu is given a tensor on the CPU. It is computed here, and the device may refuse it.",
    "Move the model to the NPU.",
)
STAYS_ND = Check(
    "format.not-allowed",
    "warning",
    "A tensor is cast to NZ without opting in, so it stays ND.",
    f"{_OPT_IN} first.",
)
