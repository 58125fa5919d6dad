"""The `npu` device itself: tensors, memory, streams and graphs."""

import copy
import io
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import found, mla, refused

import sim_npu as npu
from sim_npu import testing

torch = pytest.importorskip("torch")
npu.torch_backend.install()

import torch_npu  # noqa: E402

from sim_npu.torch_backend.calls import bridge  # noqa: E402

F = torch.nn.functional


def assign(x):
    x[1, ::2] = 7
    x[0, 0] = x[2, 1]
    x.t()[3].add_(1)
    x[x > 9] = 0
    x[torch.tensor([0])] *= 2
    return x


def backward(x):
    (x.requires_grad_().square() @ x.t()).sum().backward()
    return x.grad


def set_data(x):
    parameter = torch.nn.Parameter(torch.zeros_like(x))
    parameter.data = x
    return parameter.detach()


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


def module(x):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.LayerNorm(5), torch.nn.GELU())
    return copy.deepcopy(layers.to(x.device))(x)


def seeded(x):
    torch.manual_seed(1)
    return torch.randn(3, device=x.device)


IDIOMS = [
    *(assign, backward, set_data, saved, module, seeded, copy.deepcopy),
    lambda x: (x * 2 + torch.tensor(1.0)).softmax(-1),
    lambda x: x.t().contiguous().view(-1)[2:],
    lambda x: x.unsqueeze_(0).transpose_(1, 2),
    lambda x: torch.cat(x.split([1, 3], -1)[::-1], -1),
    lambda x: torch.einsum("ij,kj->ik", x, x),
    lambda x: torch.add(x, x, out=x.new_empty(0)),
    lambda x: torch.cumsum(x, 0, out=x.new_empty(0)),
    lambda x: x.resize_(4, 4)[:3],
    lambda x: x.nonzero(),
    lambda x: x.topk(2).indices,
    lambda x: x.bfloat16().view(torch.int16),
    lambda x: x.to("cpu", non_blocking=True).to(x.device, non_blocking=True),
    lambda x: torch.tensor(x.tolist(), device=x.device) + x[0, 1].item(),
    lambda x: torch.arange(5, device=x.device) + torch.eye(5, device=x.device),
    lambda x: torch.linspace(0, 1, 3, device=x.device) * torch.randperm(1, device=x.device),
    lambda x: torch.full((4, 4), 2.0, device=x.device).triu(1),
    lambda x: torch.repeat_interleave(x, torch.tensor([1, 0, 2], device=x.device), 0),
    lambda x: F.pad(x, (0, 2)).masked_fill(torch.ones(6, device=x.device).bool(), -1),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    lambda x: F.conv1d(x[None], x[None, :, :2]),
    lambda x: F.rms_norm(x, (4,)) + F.embedding(x[:, 0].long() % 3, x),
    lambda x: torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * 1j),
    lambda x: x.index_copy_(0, torch.tensor([1], device=x.device), x[:1].clone()),
    lambda x: torch.where(x > 3, x, 0).sum(dim=(0, 1)),
    lambda x: x[:0].sum(0) + torch.equal(x, x),
]


@pytest.mark.parametrize("idiom", IDIOMS, ids=range(len(IDIOMS)))
def test_everyday_idioms_match_the_cpu(idiom):
    want, got = (idiom(torch.arange(12.0).view(3, 4).to(place)) for place in ("cpu", "npu"))
    assert got.device == torch.device("npu:0") and got.stride() == want.stride()
    torch.testing.assert_close(got.cpu(), want)


def test_tensors_print_and_work_in_inference_mode():
    with torch.inference_mode():
        x = torch.ones(2).npu()[None].mul_(2)
    assert repr(x) == "tensor([[2., 2.]], device='npu:0')"
    assert x.is_npu and type(x) is torch.Tensor


def test_mixing_devices_fails_as_on_hardware():
    x, y = torch.ones(2, device="npu"), torch.ones(2)
    for mixed in (lambda: x + y, lambda: y @ x, lambda: torch.cat([x, y]), lambda: y.add_(x)):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="npu"):
        x.numpy()
    with pytest.raises(RuntimeError, match="is 1 device"):
        torch.ones(1, device="npu:1")


def test_memory_is_counted_and_empty_is_poison():
    x = torch.empty(1024, device="npu")
    assert x.cpu().isnan().all() and torch.npu.memory_allocated() == 4096 + 512
    view = x[1:]
    del x
    free, total = torch.npu.mem_get_info()
    assert (total - free, total) == (2 << 20, 65_455_259_648)
    del view
    assert torch.npu.memory_allocated() == 0 < torch.npu.max_memory_allocated()
    with refused("RT_MEMORY_ALLOCATION", "runtime"):
        torch.empty(65 << 30, dtype=torch.uint8, device="npu")


def test_pinned_memory():
    for pinned in (torch.zeros(3, pin_memory=True), torch.tensor([0.0] * 3).pin_memory()):
        assert pinned.is_pinned() and pinned[1:].is_pinned() and not pinned.clone().is_pinned()
        assert pinned.to("npu", non_blocking=True).tolist() == [0, 0, 0]


def test_the_format_tag():
    x = torch.arange(4.0).npu().view(2, 2)
    nz = torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ)
    assert [torch_npu.get_npu_format(each) for each in (x, nz, nz[1:])] == [2, 29, 29]
    assert nz.tolist() == x.tolist()


def test_unknown_names_are_unsupported_and_absent():
    assert not hasattr(torch_npu, "npu_nms_rotated") and not hasattr(torch.npu, "nothing")
    with pytest.raises(npu.UnsupportedError, match="npu_nms_rotated"):
        torch_npu.npu_nms_rotated()


def test_streams_race_unless_ordered():
    x, side = torch.ones(2, device="npu"), torch.npu.Stream()
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side
        with found("stream.race"):
            x + 1
        side.wait_stream(torch.npu.default_stream())
        y = x + 1
    side.record_event().wait()
    assert (y + 1).tolist() == [3, 3]


def test_a_graph_records_every_operator_and_reads_buffers_at_replay():
    x, host, graph = (
        torch.ones(3, device="npu"),
        torch.zeros(3, pin_memory=True),
        torch.npu.NPUGraph(),
    )
    with torch.npu.graph(graph):
        y = torch.cat([x, host.to("npu", non_blocking=True)]).cumsum(0).max(0).values
        x[0] = 5
        with refused("RT_CAPTURE_MODE_NOT_SUPPORT", "runtime"):
            y.item()
    assert y.isnan() and x[0] == 1
    for step in (1, 2):
        x.fill_(step)
        host.fill_(10)
        graph.replay()
        assert (y.item(), x[0].item()) == (3 * step + 30, 5)
    x = x.clone()
    with found("replay.replaced-buffer"):
        graph.replay()


def test_later_work_stays_behind_a_replay_that_waits():
    x, graph, event = torch.ones(1, device="npu"), torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph):
        event.wait(torch.npu.current_stream())
        x.add_(1)
    graph.replay()
    y = x * 10
    threading.Timer(0.05, event.record, [torch.npu.Stream()]).start()
    assert y.item() == 20


def decode_inputs():
    arrays = testing.make_inputs(mla(), dtype="float16", lengths=[130, 5])
    *tensors, lengths = (torch.from_numpy(array) for array in arrays.values())
    return [*(each.npu() for each in tensors), lengths], testing.reference(mla(), arrays)


def test_kernels_read_torch_memory_where_it_lies_and_copy_only_what_is_strided():
    inputs, expected = decode_inputs()
    cache = bridge.memory.buffer(inputs[2][1:])
    bits = cache.bits(np.dtype("float16"), inputs[2][1:].shape)
    assert np.asarray(bits.array).ctypes.data == inputs[2][1:].data_ptr()
    fused = torch.cat(inputs[:2], -1)
    out = torch.zeros(16, 2, 512, dtype=torch.float16, device="npu").transpose(0, 1)
    bridge.launch(mla(), [*fused.split([512, 64], -1), *inputs[2:]], [out])
    testing.assert_close(out.cpu().numpy(), expected)


def test_one_storage_is_read_in_each_layout_and_dtype_that_views_give_it():
    def reads(x):
        views = [x, x.t(), x[1:], x[:-1], x, x.view(torch.int32), x]
        sums = [view + 1 for view in views]
        return [*sums, x.t_() + 0, x.resize_(2, 2) + 0, x.add_(x) + 0]

    host = torch.arange(16.0).view(4, 4)
    for got, want in zip(reads(host.npu()), reads(host.clone()), strict=True):
        torch.testing.assert_close(got.cpu(), want)


def test_a_cpu_kernel_that_reshapes_its_input_leaves_the_tensor_alone():
    x, weight = torch.ones(2, 3, 3, device="npu") + 0, torch.ones(2, 2, 2, 2, device="npu")
    torch.ops.aten.slow_conv_transpose2d(x, weight, [2, 2])
    torch.testing.assert_close(x.sum(0).cpu(), torch.full((3, 3), 2.0))


def test_parameters_that_are_only_equal_are_not_taken_for_each_other():
    logits = torch.zeros(1, 8, device="npu")
    for factor, negative in ((0.0, False), (-0.0, True)):
        weights, *_ = torch_npu.npu_moe_gating_top_k(logits, 2, routed_scaling_factor=factor)
        assert weights.cpu().signbit().tolist() == [[negative] * 2]


def test_poison_follows_views_and_copies_until_torch_writes():
    inputs, expected = decode_inputs()
    tables = torch.empty(3, 4, dtype=torch.int64, device="npu")
    tables[1, :2] = inputs[4][0]
    with found("memory.poisoned-index", match=r"sequence 1, position 0 .*test_device.py:\d+"):
        bridge.launch(mla(), [*inputs[:4], tables[1:, :2].int(), inputs[5]])
    tables[2, 0] = inputs[4][1, 0]
    (out,) = bridge.launch(mla(), [*inputs[:4], tables.int()[1:], inputs[5]])
    testing.assert_close(out.cpu().numpy(), expected)


@pytest.mark.parametrize(
    "script",
    [
        "sys.modules['torch_npu'] = sys\ntry: install()\n"
        "except NpuError as e: print('already' in str(e))",
        "install(); import torch; from torch_npu.contrib import transfer_to_npu\n"
        "print(torch.ones(1, device='cuda').is_npu and torch.ones(1).cuda().is_npu)",
    ],
)
def test_in_a_fresh_process(script):
    start = "import sys; from sim_npu import NpuError; from sim_npu.torch_backend import install\n"
    done = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
