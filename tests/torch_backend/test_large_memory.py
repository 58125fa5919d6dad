"""A device that is larger than the host: memory is taken only where it is written."""

import os
import pickle
import sys
from pathlib import Path

import pytest
from helpers import found

import sim_npu as npu

torch = pytest.importorskip("torch")
npu.torch_backend.install()

import torch_npu  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

MIB, GIB = 1 << 20, 1 << 30
BLOCKS = 40_000
"""Of 128 tokens. The latents are then more than 2**31 elements, and more than 2**32 bytes."""


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.fixture
def growth():
    start = resident()
    return lambda: resident() - start


def test_a_tensor_can_be_most_of_the_device(growth):
    for make, byte in ((torch.zeros, 0), (torch.empty, -1)):
        for size in (GIB, 48 * GIB):  # The first size fails harmlessly if memory is taken.
            x = make(size, dtype=torch.int8, device="npu")
            assert growth() < 100 * MIB
        x[:: 64 * MIB] = 7
        assert x[-2:].tolist() == [byte, byte] and x[40 * GIB :][:2].tolist() == [7, byte]
        assert growth() < 100 * MIB
        del x


CLEARS = {
    "zero_": lambda x: x.zero_(),
    "fill_": lambda x: x.fill_(0),
    "fill_ from a tensor": lambda x: x.fill_(torch.tensor(0.0, device="npu")),
    "assignment": lambda x: x.__setitem__(slice(None), 0) or x,
    "transposed": lambda x: x.t().zero_().t(),
    "zeros_like": torch.zeros_like,
    "new_zeros": lambda x: x.new_zeros(x.shape),
}


@pytest.mark.parametrize("clear", CLEARS.values(), ids=CLEARS)
def test_clearing_takes_no_memory(clear, growth):
    x = torch.empty(1 << 14, 1 << 14, device="npu")
    x[5] = 1
    assert not clear(x)[[0, 5, -1]].any() and growth() < 100 * MIB


def test_clearing_a_part_gives_its_pages_back_and_spares_its_neighbours():
    x = torch.full((64 * MIB,), 3, dtype=torch.int8, device="npu")
    full = resident()
    x[5:-7].zero_()
    assert resident() < full - 48 * MIB
    assert x[:6].tolist() == [3] * 5 + [0] and x[-8:].tolist() == [0] + [3] * 7
    assert x.count_nonzero() == 12


def test_only_a_run_of_zero_bytes_is_cleared_by_pages():
    x = torch.ones(16 * MIB, device="npu")
    x[::2].zero_()
    assert x[:4].tolist() == [0, 1, 0, 1]
    assert x.fill_(-0.0)[MIB].signbit()
    x.view(-1, 2).copy_(torch.tensor([0.0, 2.0]))
    assert x[-2:].tolist() == [0, 2]


def test_a_captured_clearing_happens_at_each_replay():
    x, graph = torch.ones(8 * MIB, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.zero_()
    for _ in range(2):
        assert x[MIB].item() == 1
        graph.replay()
        assert x[MIB].item() == 0
        x[MIB] = 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
def test_a_forked_child_writes_its_own_copy(make):
    from sim_npu.torch_backend.tensors import memory

    x, other = (make(64 * MIB, dtype=torch.int8, device="npu") for _ in range(2))
    data = memory.buffer(x).memory
    before = x[0].item()
    if (child := os.fork()) == 0:
        data[0] = 5
        os._exit(0)
    os.waitpid(child, 0)
    assert x[0].item() == before
    x[0] = 6
    assert other[0].item() == x[32 * MIB].item() == before


def caches(make):
    """As vLLM lays them out: slices of one pool of bytes."""
    pool = make(BLOCKS * 128 * 576 * 2, dtype=torch.int8, device="npu")
    parts = pool.split([BLOCKS * 128 * 512 * 2, BLOCKS * 128 * 64 * 2])
    return [part.view(torch.bfloat16).view(BLOCKS, 128, 1, -1) for part in parts]


def halves(x):
    return [part.contiguous().npu() for part in x.split(512, -1)]


@pytest.mark.parametrize("make", [torch.zeros, torch.empty])
def test_launches_use_only_their_rows_of_a_pool(make, growth):
    torch.manual_seed(0)
    kv, kv_rope = caches(make)
    keys, query = torch.randn(130, 1, 576).bfloat16(), torch.randn(1, 16, 576).bfloat16()
    table = torch.tensor([[BLOCKS - 1, 3]], dtype=torch.int32, device="npu")
    slots = (table[0, :, None] * 128 + torch.arange(128, device="npu")).flatten()[:130].int()
    q, q_rope = halves(query)

    def decode(length):
        return torch_npu.atb.npu_multi_head_latent_attention(
            q, q_rope, kv, kv_rope, table, [length], q_headnum=16, qk_scale=0.1, kv_headnum=1
        )

    torch_npu._npu_reshape_and_cache(*halves(keys), kv, kv_rope, slots)
    fused, _ = torch_npu.npu_fused_infer_attention_score(
        *(q.unsqueeze(2), kv.view(BLOCKS, 1, 128, 512), kv.view(BLOCKS, 1, 128, 512)),
        query_rope=q_rope.unsqueeze(2),
        key_rope=kv_rope.view(BLOCKS, 1, 128, 64),
        num_heads=16,
        num_key_value_heads=1,
        input_layout="BNSD",
        scale=0.1,
        block_table=table,
        block_size=128,
        actual_seq_lengths_kv=[130],
    )
    exact = keys[:, 0].double()
    expected = torch.softmax(0.1 * query.double() @ exact.T, -1) @ exact[:, :512]
    for out in (decode(130), fused.squeeze(2)):
        torch.testing.assert_close(out.cpu().double(), expected, atol=3e-2, rtol=0)
    lengths = torch.tensor([130], dtype=torch.int32, device="npu")
    loaded = torch_npu.atb.npu_paged_cache_load(kv, kv_rope, table, lengths, seq_starts=0 * lengths)
    assert torch.cat(loaded, -1).cpu().equal(keys)
    if make is torch.empty:
        with found("cache.unwritten-slot", match=r"position 130 .*test_large_memory.py:\d+"):
            decode(131)

    gamma, angles = (torch.ones(n).bfloat16().npu() for n in (512, (130, 1, 1, 64)))
    *_, latents = torch_npu.npu_kv_rmsnorm_rope_cache(
        *(keys.unsqueeze(1).npu(), gamma, angles, angles, slots.long(), kv_rope, kv),
        cache_mode="PA",
        is_output_kv=True,
    )
    assert kv.view(-1, 512)[slots].equal(latents.view(130, 512))
    kv.view(-1, 1, 512)[slots] = halves(keys)[0]
    assert kv[-1].cpu().equal(keys[:128, :, :512])
    assert growth() < 400 * MIB  # Compiling takes most of this.


def test_a_full_device_raises_an_error_of_both_kinds(device):
    x = torch.ones(1024, 128, device="npu").half()
    column = torch.ones(1 << 22, 1, device="npu")
    calls = [lambda: torch.zeros(65 * GIB, dtype=torch.int8, device="npu")]
    calls += [lambda: column * column.t(), lambda: column.flatten().repeat_interleave(1 << 22)]
    calls += [lambda: torch.tril_indices(1 << 22, 1 << 22, device="npu")]
    for call in calls:
        with pytest.raises(torch.OutOfMemoryError, match="Out of device memory"):
            call()
    device.memory.capacity = device.memory.in_use
    for call in (x.clone, x.cpu().npu, x.sum, lambda: torch_npu.npu_rms_norm(x, x[0])):
        with pytest.raises(torch.OutOfMemoryError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, npu.LaunchError) and isinstance(error, torch.OutOfMemoryError)
        assert error.rule == "memory.capacity" and str(error) == str(caught.value)
