"""Random loads and stores, held against a model that follows every element in Python."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from tests.torch_backend.test_poison import marks  # noqa: E402

LANES, SIZE, MASKED = 96, 3000, -(1 << 20)
DTYPES = [torch.int8, torch.int16, torch.int32, torch.int64]


@triton.jit
def move(x, sources, targets, N: tl.constexpr, MASKED: tl.constexpr):
    lanes = tl.program_id(0) * N + tl.arange(0, N)
    source, target = tl.load(sources + lanes), tl.load(targets + lanes)
    values = tl.load(x + source, mask=source != MASKED, other=-1)
    tl.store(x + target, values, mask=target != MASKED)


def draw(random, low, high):
    """A program's lanes: runs of neighbours, strides and masked lanes, with no element twice."""
    lanes = []
    while len(lanes) < LANES:
        count, step = random.choice([1, 2, 15, 16, 17, 33, LANES]), random.choice([1, 1, 1, 2, -1])
        run = random.integers(low, high) + step * np.arange(count)
        masked = random.random() < 0.3
        lanes += [MASKED if masked or x in lanes or not low <= x < high else x for x in run]
    return lanes[:LANES]


def follow(values, poison, sources, targets):
    """Runs the programs in turn on those arrays, and returns the rules that they break."""
    rules, loaded, stored, changed = set(), set(), set(), set()
    for source, target in zip(sources, targets, strict=True):
        lanes = [(-1, False) if at == MASKED else (values[at], poison[at]) for at in source]
        if changed.intersection(source):
            rules.add("triton.race")
        for at, (value, spoiled) in zip(target, lanes, strict=True):
            if 0 <= at < SIZE:
                if values[at] != value and (at in loaded or at in stored):
                    rules.add("triton.race")
                if values[at] != value or poison[at]:
                    changed.add(at)
                values[at], poison[at] = value, spoiled
            elif at != MASKED:
                rules.add("triton.stray-store")
        loaded.update(source)
        stored.update(target)
    return rules


def test_values_poison_and_findings_are_the_models(device):
    device.sanitizer.mode, seen = "warn", set()
    for seed in range(200):
        random = np.random.default_rng(seed)
        x = torch.empty(SIZE, dtype=DTYPES[seed % 4], device="npu")
        for start in random.integers(0, SIZE, 30):
            part = x[start : start + random.integers(1, 200)]
            part.copy_(torch.from_numpy(random.integers(0, 100, len(part))))
        programs, margin = range(random.integers(1, 4)), 200 * (seed % 3 == 0)
        sources = [draw(random, 0, SIZE) for _ in programs]
        targets = [draw(random, -margin, SIZE + margin) for _ in programs]
        values, poison = x.cpu().numpy(), marks(x).numpy()
        rules = follow(values, poison, sources, targets)
        indexes = torch.tensor(sources).npu(), torch.tensor(targets).npu()
        device.sanitizer.clear()
        move[(len(programs),)](x, *indexes, LANES, MASKED)
        assert {each.rule for each in device.findings} == rules, seed
        assert np.array_equal(marks(x).numpy(), poison), seed
        assert np.array_equal(x.cpu().numpy(), values), seed
        seen.add(frozenset(rules))
    assert len(seen) == 4


@pytest.mark.parametrize("programs", [1024, 1025])
def test_gaps_count_as_loaded_past_a_million_runs_but_never_as_stored(programs, device):
    @triton.jit
    def evens(x, STORES: tl.constexpr):
        at = x + 2 * (tl.program_id(0) * 1024 + tl.arange(0, 1024))
        if STORES:
            tl.store(at, 1)
        else:
            tl.load(at, volatile=True)

    device.sanitizer.mode = "warn"
    evens[(programs,)](x := torch.empty(programs * 2048, dtype=torch.int8, device="npu"), True)
    assert torch.equal(marks(x), torch.arange(len(x)) % 2 == 1)
    torch.npu.synchronize()
    evens[(programs,)](x, False)
    with torch.npu.stream(torch.npu.Stream()):
        x[1].fill_(0)
    assert [each.rule for each in device.findings] == ["stream.race"] * (programs > 1024)


def test_a_launch_may_touch_more_of_a_large_pool_than_the_ledger_has_room_for():
    @triton.jit
    def spread(pool, out, N: tl.constexpr):
        lanes = tl.program_id(0) * N + tl.arange(0, N)
        tl.store(pool + lanes * 4096, lanes, mask=lanes % 2 == 0)
        tl.store(out + lanes, tl.load(pool + lanes * 4096 + lanes % 4 // 2))

    pool = torch.empty(1 << 26, dtype=torch.int32, device="npu")
    pool[4096::16384] = -1
    spread[(8,)](pool, out := torch.empty(8 * 1024, dtype=torch.int32, device="npu"), 1024)
    assert marks(out).tolist() == [False, False, True, True] * 2048
    assert out[::4].tolist() == [*range(0, 8192, 4)]
    assert out[1::4].tolist() == [-1] * 2048
