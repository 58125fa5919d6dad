"""No shortcut changes a result or a finding, and each is really taken."""

import collections
import cProfile
import pstats
import random
from functools import partial

import numpy as np
import pytest

import sim_npu as npu
from sim_npu import _shortcuts, ops, testing
from sim_npu.ops.define import repeats
from tests.helpers import SHORTCUTS, found, line_of
from tests.torch_backend.test_poison import marks

torch = pytest.importorskip("torch")
ROWS, WIDTH = 24, 32


class Program:
    """Graphs in one pool, whose results are kept, dropped or weakly held, replayed in any order."""

    def __init__(self, seed):
        import torch_npu

        self.rng, self.calls = random.Random(seed), torch_npu
        self.weak = torch_npu._C._weak_ref_tensor
        torch.manual_seed(seed)
        self.weight, self.gain = self.whole_numbers(WIDTH, WIDTH), self.whole_numbers(WIDTH)
        rows = self.whole_numbers(ROWS, WIDTH)
        self.values = [rows, rows[:1].repeat(ROWS, 1), rows[:2].repeat_interleave(ROWS // 2, 0)]
        self.streams = [torch.npu.current_stream(), torch.npu.Stream()]
        self.pool, self.graphs, self.seen = torch.npu.graph_pool_handle(), [], []

    def whole_numbers(self, *shape):
        return torch.randint(-1, 2, shape).bfloat16().npu()

    def padded(self, x):
        out, rows = torch.empty_like(x), self.rng.choice([8, 20, ROWS])
        out[:rows] = x[:rows]
        return out

    def operation(self, x, y):
        return self.rng.choice(
            [
                lambda: x + y,
                lambda: x.sign() @ self.weight.T,
                lambda: x.float().neg().bfloat16(),
                lambda: torch.cat([x[:, 8:], y[:, :8]], 1),
                lambda: x.mul_(-1),
                lambda: x.clamp(min=0) * y,
                lambda: torch.empty_like(x).add_(y),
                lambda: x[:8].copy_(y[8:16]).repeat(3, 1),
                lambda: self.padded(x),
                lambda: self.calls.npu_rms_norm(x, self.gain)[0],
                lambda: self.calls.npu_swiglu(torch.cat([x, y], 1)),
            ]
        )()

    def capture(self):
        rng, alive = self.rng, self.rng.sample(self.values, 2)
        with torch.npu.graph(graph := torch.npu.NPUGraph(), self.pool):
            for _ in range(rng.randint(2, 8)):
                alive[rng.randrange(2)] = self.operation(*rng.sample(alive, 2))
            self.values.append(rng.choice([self.weak, lambda x: x])(alive[0] * 1))
            alive.clear()
        self.graphs.append(graph)

    def replay(self):
        stream = self.streams[self.rng.random() < 0.1]
        with torch.npu.stream(stream):
            self.rng.choice(self.graphs).replay()
        if self.rng.random() < 0.5:
            self.streams[0].wait_stream(stream)

    def look(self):
        x = self.rng.choice(self.values)
        self.seen.append((x.cpu().view(torch.int16).tolist(), marks(x).tolist()))

    def compute(self):
        self.values.append(self.operation(*self.rng.sample(self.values, 2)))

    def drop(self):
        if len(self.values) > 3:
            del self.values[self.rng.randrange(len(self.values))]

    def run(self):
        self.capture()
        steps = [self.capture, self.replay, self.look, self.compute, self.drop]
        for step in self.rng.choices(steps, [2, 8, 5, 1, 0.5], k=30):
            step()
        return self.seen


def outcomes(seeds):
    for seed in seeds:
        device = npu.torch_backend.install(npu.Device(sanitize="warn"))
        seen = Program(seed).run()
        yield seen, [(each.rule, each.message) for each in device.findings]
        device.sanitizer.clear()


def test_random_graphs_give_the_same_with_each_shortcut_off(monkeypatch):
    want = list(outcomes(range(40)))
    rules = collections.Counter(rule for _, found in want for rule in {rule for rule, _ in found})
    assert rules.keys() >= {"memory.overwritten-by-graph", "memory.reused-too-soon", "stream.race"}
    assert rules["replay.replaced-buffer"] and not all(found for _, found in want)
    for name in SHORTCUTS:
        with monkeypatch.context() as patch:
            patch.setattr(_shortcuts, name, False)
            for seed, got in enumerate(outcomes(range(40))):
                assert got == want[seed], (name, seed)


def calls(function):
    for _ in range(2):
        function()
    (profile := cProfile.Profile()).runcall(function)
    return pstats.Stats(profile).total_calls


def test_a_clear_replay_skips_its_checks(monkeypatch):
    x = torch.ones(4).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = x
        for _ in range(50):
            y = y + 1
    flat = calls(graph.replay)
    monkeypatch.setattr(_shortcuts, "flat_replays", False)
    assert flat < 50 * 55 and flat < 0.7 * calls(graph.replay)


def test_a_failure_in_a_replay_names_its_own_line_and_the_rest_runs():
    x, at = torch.ones(4).npu(), torch.zeros(1, dtype=torch.int64).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        before = x + 1
        picked = before[at]
        after = x * 3
    for _ in range(3):
        graph.replay()
    at.copy_(torch.empty_like(at))
    x.fill_(2)
    with found("memory.poisoned-index") as caught:
        graph.replay()
    place = line_of(test_a_failure_in_a_replay_names_its_own_line_and_the_rest_runs, "before[at]")
    assert place in str(caught.value)
    assert (picked.tolist(), after.tolist()) == ([2], [6] * 4)


def test_a_rehearsal_is_not_taken_for_one_that_differs():
    x, rows = torch.arange(6).view(2, 3).npu(), torch.arange(6).view(2, 3)
    variants = [
        *(lambda x, n=n: x * n for n in (1, 1.0, True, torch.tensor(1.0).half())),
        *(lambda x, n=n: x.sum(n) for n in (0, 1)),
        lambda x: x.T * 1,
        lambda x: x.int() * 1,
    ]
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        results = [each(x) for each in variants * 2]
    graph.replay()
    for result, variant in zip(results, variants * 2, strict=True):
        torch.testing.assert_close(result.cpu(), variant(rows), check_stride=True)


@pytest.mark.parametrize("seed", range(20))
def test_runs_are_found_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    counts = np.insert(rng.integers(1, 4, 4), 2, 40)
    kinds = np.array([[0.0, 1], [-0.0, 1], [np.nan, 1], [np.nan, 2], [0, 1]], np.float32)
    wide, narrow = kinds.repeat(counts, 0), np.zeros((counts.sum(), 3), np.uint8)
    firsts, lengths = repeats.equal_runs([narrow, wide])
    assert lengths.tolist() == counts.tolist()
    assert repeats.repeated(wide[firsts], lengths).tobytes() == wide.tobytes()
    assert repeats.equal_runs([wide, np.arange(len(wide))]) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 3, 4, 5, 40])
@pytest.mark.parametrize("columns", [24, 33_000])
def test_every_route_of_a_product_is_exact_on_whole_numbers(monkeypatch, dtype, rows, columns):
    monkeypatch.setattr("sim_npu.torch_backend.aten.products.has_bfloat16", lambda: False)
    torch.manual_seed(rows)
    weight, bias = torch.randint(-1, 2, (columns, 64)), torch.randint(-9, 9, (columns,))
    varied = torch.randint(-2, 3, (rows, 64))
    for x in (varied, varied[:1].repeat(rows, 1), varied[torch.arange(rows).clamp(max=5)]):
        got = torch.nn.functional.linear(*(each.to(dtype).npu() for each in (x, weight, bias)))
        assert got.is_contiguous() and torch.equal(got.cpu().long(), x @ weight.T + bias)


def test_equal_rows_are_computed_once(device):
    shapes = []

    class Counted(ops.Rowwise):
        inputs, outputs = {"x": ops.T("rows width")}, {"y": ops.T("rows width")}
        rows = "rows"

        def kernel(x):
            shapes.append(x.shape)
            return 2 * x

    x = np.ones((900, 2048), np.float16)
    x[-1] = 3
    (y,) = npu.Operation(Counted(), device)(device.tensor(x))
    assert shapes == [(4, 2048)] and np.array_equal(y.numpy(), 2 * x)


@pytest.mark.parametrize("width", [64, 576, 3072])
def test_equal_rows_are_summed_in_the_order_of_any_others(width):
    import torch_npu

    torch.manual_seed(0)
    x, gain = torch.randn(1000, width).npu(), torch.randn(width).npu()
    want = torch_npu.npu_rms_norm(x, gain)[0].cpu()
    for row in range(12):
        assert (torch_npu.npu_rms_norm(x[row].repeat(1000, 1), gain)[0].cpu() == want[row]).all()


def test_the_next_layer_is_checked_anew_when_its_indices_differ(device, shortcut):
    params = ops.FusedInferAttentionScore(**ops.FusedInferAttentionScore.modes["gqa"])
    inputs = testing.make_inputs(params, dtype="float16")
    op = npu.Operation(params, device)
    lengths = next(name for name in inputs if name.endswith("Kv"))
    for change in (0, 0, 1, 1, 0):
        changed = inputs | {lengths: np.maximum(inputs[lengths] - change, 1)}
        (got,) = op(*testing.to_device(params, changed, device))
        testing.assert_close(got, params.reference(changed)[0], tolerance=ops.Tolerance(2**-10))
    stray = inputs["blockTable"].copy()
    stray[0, 0] = len(inputs["key"])
    with found("paged.block-id"):
        op(*testing.to_device(params, inputs | {"blockTable": stray}, device))
    with pytest.raises(npu.LaunchError, match="a column for each page"):
        op(*testing.to_device(params, inputs | {lengths: inputs[lengths] + 9999}, device))


@pytest.mark.parametrize("gap", [0, 64], ids=["whole blocks", "odd gaps"])
def test_steps_on_interleaved_caches_agree_with_float64(shortcut, gap):
    """Keys and values take turns in one pool. Most requests are padding, as in a dummy run."""
    import torch_npu

    torch.manual_seed(0)
    pool = torch.zeros(6, 2 * 128 * 64 + gap).half().npu()
    keys, values = (x.view(6, 128, 1, 64) for x in pool[:, : 2 * 128 * 64].chunk(2, 1))
    scatter = partial(torch_npu.npu_scatter_pa_kv_cache, cache_mode="Norm")
    table, history = torch.tensor([[3], [1], *[[5]] * 22]).int(), []
    for step in range(4):
        q, k, v = (torch.randn(3, n, 64).half()[torch.arange(24).clamp(max=2)] for n in (2, 1, 1))
        slots = torch.where(torch.arange(24) < 3, 128 * table[:, 0] + step, -1).int()
        history.append((k, v))
        options = {"block_table": table.npu(), "block_size": 128, "input_layout": "TND"}
        options |= {"actual_seq_lengths": [*range(1, 25)], "actual_seq_lengths_kv": [step + 1] * 24}
        scatter(k.npu(), v.npu(), keys, values, slots.npu())
        got, _ = torch_npu.npu_fused_infer_attention_score(
            q.npu(),
            keys.flatten(2),
            values.flatten(2),
            num_heads=2,
            num_key_value_heads=1,
            **options,
        )
        k, v = (torch.cat(each, 1).double() for each in zip(*history, strict=True))
        want = (q.double() @ k.mT).softmax(-1) @ v
        torch.testing.assert_close(got.cpu().double(), want, atol=2**-9, rtol=2**-10)
    with found("cache.repeated-slot", "warning"):
        scatter(*[q[:, :1].npu()] * 2, keys, values, 0 * slots.npu())
