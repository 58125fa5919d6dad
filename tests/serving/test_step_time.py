"""The work that `fit` times, against the usual count of a transformer's arithmetic."""

import pytest

import sim_npu as npu
from sim_npu.device.timing import model as timing
from sim_npu.serving import Architecture, fit
from sim_npu.serving.sizing.architecture import built_in


def sized(name, context_len, changes=(), **options):
    model = Architecture.from_json(built_in()[name] | dict(changes))
    return fit(model, npu.Device("A3"), batch=1, context_len=context_len, **options)


@pytest.fixture
def in_petaflops(monkeypatch):
    """Makes a second of 1e15 operations, whatever their kind."""

    def estimate(_, chip, demand):
        return timing.Estimate(*[demand.flops / 1e15] * 3, "bound")

    monkeypatch.setattr(timing.Timing, "estimate", estimate)


@pytest.mark.parametrize("chunk", [1, 300, 2048, 1 << 20])
@pytest.mark.parametrize("tokens", [1000, 100_000])
def test_a_prefill_does_the_same_arithmetic_in_any_chunks(in_petaflops, tokens, chunk):
    layer, head = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 4096 * 151936
    pairs, chunks = tokens * (tokens + 1) / 2, -(-tokens // chunk)
    want = 36 * (2 * tokens * layer + 4 * pairs * 32 * 128) + 2 * chunks * head
    got = sized("qwen3-8b", tokens, max_batched_tokens=chunk).prefill_seconds
    assert 1e15 * got == pytest.approx(want, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "changes", "least", "most"),
    [
        ("llama-3.1-8b", {}, 3, 4),
        ("llama-3.1-8b", {"model_type": "mistral", "sliding_window": 1024}, 1.99, 2.01),
        ("qwen3-next-80b-a3b", {"full_attention_interval": 100}, 1.99, 2.01),
    ],
)
def test_only_full_attention_grows_with_the_square(in_petaflops, name, changes, least, most):
    short, long = (sized(name, tokens, changes).prefill_seconds for tokens in (1 << 17, 1 << 18))
    assert least < long / short < most


@pytest.mark.parametrize("name", ["qwen3-32b", "deepseek-v3", "glm-5.1", "deepseek-v4-flash"])
def test_a_prefill_takes_longer_than_a_step_and_less_than_its_tokens_one_by_one(name):
    got = sized(name, 8192, tensor_parallel=8)
    assert got.prefill_range[0] < got.prefill_seconds < got.prefill_range[1]
    assert 4 * got.step_seconds < got.prefill_seconds < 8192 * got.step_seconds / 50
    assert sized(name, 8192, tensor_parallel=2).prefill_seconds > got.prefill_seconds
