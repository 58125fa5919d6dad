"""The smaller names of `torch.npu`, and the keywords that calls take only at their defaults."""

import importlib.metadata

import pytest

import sim_npu as npu
from tests.helpers import found

torch = pytest.importorskip("torch")
MIB = 1 << 20


def test_every_devices_random_state_is_saved_and_restored():
    npu.torch_backend.install(npu.Device(), devices=2)
    try:
        states = torch.npu.random.get_rng_state_all()
        first = [torch.rand(4, device=f"npu:{index}").cpu() for index in range(2)]
        torch.npu.set_rng_state_all(states)
        again = [torch.rand(4, device=f"npu:{index}").cpu() for index in range(2)]
    finally:
        npu.torch_backend.install(npu.Device(), devices=1)
    assert len(states) == 2 and all(map(torch.equal, first, again))


def test_autocast_is_switched_by_the_devices_own_functions():
    x, before = torch.ones(2, 2, device="npu"), torch.npu.get_autocast_dtype()
    with torch.autocast("npu", enabled=False):
        torch.npu.set_autocast_dtype(torch.bfloat16)
        torch.npu.set_autocast_enabled(True)
        assert torch.npu.is_autocast_enabled() and (x @ x).dtype == torch.bfloat16
    assert not torch.npu.is_autocast_enabled() and torch.npu.get_autocast_dtype() == before


def test_a_memory_fraction_limits_the_allocator_alone(device):
    total = torch.npu.mem_get_info()[1]
    torch.npu.set_per_process_memory_fraction(64 * MIB / total)
    kept = torch.empty(40 * MIB, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="allowed"):
        torch.empty_like(kept)
    device.memory.set_aside(400 * MIB)
    assert torch.npu.mem_get_info() == (total - 400 * MIB - torch.npu.memory_cached(), total)
    assert "num_ooms: 1\n" in torch.npu.memory_summary()
    torch.npu.reset_accumulated_memory_stats()
    torch.npu.set_per_process_memory_fraction(1.0)
    torch.empty_like(kept)
    assert torch.npu.max_memory_cached() >= 80 * MIB
    assert "num_ooms: 0\n" in torch.npu.memory_summary()
    for wrong, error in ((1, TypeError), (1.5, ValueError)):
        with pytest.raises(error, match="fraction"):
            torch.npu.set_per_process_memory_fraction(wrong)


def test_only_the_environment_gives_a_capability(monkeypatch):
    monkeypatch.delenv("TORCH_NPU_DEVICE_CAPABILITY", raising=False)
    assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    assert torch.npu.get_device_capability() == (8, 0)


def test_hf32_can_be_turned_off_but_not_on_for_products():
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32) == (False, True)
    torch.npu.matmul.allow_hf32 = torch.npu.conv.allow_hf32 = False
    assert not torch.npu.conv.allow_hf32
    with pytest.raises(npu.UnsupportedError, match=r"matmul\.allow_hf32"):
        torch.npu.matmul.allow_hf32 = True
    with pytest.raises(npu.UnsupportedError, match=r"matmul\.cube_math_type"):
        print(torch.npu.matmul.cube_math_type)


def test_the_thirty_third_stream_of_a_priority_is_the_first_again():
    first, urgent = torch.npu.Stream(), torch.npu.Stream(priority=-1)
    *others, again = (torch.npu.Stream() for _ in range(32))
    assert again == first and len({x.npu_stream for x in (first, urgent, *others)}) == 33
    with first:
        x = torch.ones(2, device="npu")
    with again:
        x += 1
    with found("stream.race"), others[0]:
        x += 1


@pytest.mark.parametrize(
    "call",
    [
        torch.Tensor.cauchy_,
        torch.i0,
        lambda x: x.geometric_(0.5),
        lambda x: torch.nn.functional.huber_loss(x, x),
    ],
)
def test_operators_without_a_kernel_go_to_the_host(call, device):
    device.sanitizer.mode = "raise"
    call(torch.ones(4, device="npu"))
    assert [finding.rule for finding in device.findings] == ["aten.host-fallback"]


def test_registered_pinned_memory_is_refused_by_name(monkeypatch):
    """vLLM-Ascend asks for Triton-Ascend's version first."""
    assert importlib.metadata.version("triton-ascend") == "3.6.0"
    view = torch.ops._C_ascend.get_npu_view_from_cpu_tensor
    assert view(torch.ones(2)) is None
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "pinned_mem_register:True")
    with pytest.raises(npu.UnsupportedError, match="Remove pinned_mem_register"):
        view(torch.ones(2))


COUNTS = dict.fromkeys(("zero_expert_num", "copy_expert_num", "const_expert_num"), 0)
SHARED = COUNTS | {"elastic_info": None, "performance_info": None}
CONSTANT = "ori_x", "const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v"
DTYPES = [f"{name}_dtype" for name in ("y", "x1", "x2", "dequant_scale", "pertoken_scale")]
RARE = {
    "npu_moe_distribute_dispatch_v2": SHARED
    | dict.fromkeys(("y_dtype", "x_dtype", "scales_dtype")),
    "npu_moe_distribute_combine_v2": SHARED | dict.fromkeys(CONSTANT),
    "npu_mm_all_reduce_base": dict.fromkeys(DTYPES) | {"group_sizes": None, "comm_quant_mode": 0},
}


@pytest.mark.parametrize("name", RARE)
def test_rare_keywords_are_taken_at_their_defaults_and_otherwise_named(name):
    op, x = getattr(torch.ops.npu, name).default, torch.ones(2, 2, device="npu")
    examples = {"Tensor": x, "List": [1], "int": 2, "str": "no group"}
    values = {
        each.name: next(examples[kind] for kind in examples if kind in str(each.type))
        for each in op._schema.arguments
    }
    required = [values[each.name] for each in op._schema.arguments if not each.kwarg_only]
    with pytest.raises(npu.LaunchError, match="no group"):
        op(*required, **RARE[name])
    for keyword in RARE[name]:
        with pytest.raises(npu.UnsupportedError, match=f"does not model {keyword}"):
            op(*required, **{keyword: values[keyword]})


@pytest.mark.parametrize("name", ["dispatch", "combine"])
def test_the_older_exchanges_lack_the_newer_keywords(name):
    schema = getattr(torch.ops.npu, f"npu_moe_distribute_{name}").default._schema
    assert not {each.name for each in schema.arguments} & {*SHARED, "comm_alg"}


def test_the_overloads_of_a_cast_in_place_have_their_real_names():
    cast, x = torch.ops.npu.npu_format_cast_, torch.zeros(32, 32, device="npu")
    cast.default(cast.acl_format(x, 29), torch.ones_like(x))
    assert torch.ops.npu.get_npu_format(x) == 29 and x.sum().item() == 1024
    with pytest.raises(npu.UnsupportedError, match="input_dtype"):
        cast(x, 29, input_dtype=296)
