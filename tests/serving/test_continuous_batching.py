"""The example's loop against transformers' DeepseekV3Attention. `-s` prints the errors."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu

PATH = Path(__file__).parents[2] / "examples" / "continuous_batching.py"
spec = importlib.util.spec_from_file_location(PATH.stem, PATH)
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)

REQUESTS = example.make_requests(2048)


@pytest.fixture(scope="module")
def expected(make_model):
    return {request: make_model().forward(request.hidden).output for request in REQUESTS}


def token_errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def run(packed, requests, *, pages=7, chunk=64):
    engine = example.Engine(npu.Device(sanitize="strict"), packed, pages)
    steps = list(example.serve(engine, requests, chunk=chunk))
    assert (engine.device.findings, engine.pages.free_pages) == ([], pages)
    return steps


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"cache_mode": "krope_ctkv"}, 0.005),
        ({"cache_mode": "nzcache"}, 0.005),
        ({"cache_mode": "int8_nzcache"}, 0.06),
        ({"cache_mode": "int8_nzcache", "quantise": "per_tensor"}, 0.13),
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else None,
)
def test_every_step_matches_transformers(make_model, expected, options, bound):
    steps, errors = run(make_model().pack(**options), REQUESTS), []
    positions = {request.name: [] for request in REQUESTS}
    for step, outputs in enumerate(steps):
        for work, got in outputs.items():
            rows = range(work.start, work.start + work.accepted)
            positions[work.request.name] += rows
            errors += list(token_errors(got, expected[work.request][rows]))
            assert np.max(errors) < bound, f"step {step}, {work.request.name}"
    print(f"{len(steps)} steps, mean {np.mean(errors):.3%}, worst {np.max(errors):.3%}")

    assert len(steps) >= 40
    assert np.mean(errors) < bound / 2
    for request in REQUESTS:  # Each token once, but for the shared page.
        first = 128 if request.prefix else 0
        assert positions[request.name] == list(range(first, len(request.hidden)))
    decodes = {(len(w.hidden), w.accepted) for step in steps for w in step if not w.prefill}
    assert decodes >= {(1, 1), (4, 1), (4, 4)}
    assert any({work.prefill for work in step} == {True, False} for step in steps)


@pytest.mark.parametrize("cache_mode", ["krope_ctkv", "int8_nzcache"])
def test_chunking_changes_only_the_rounding(make_model, cache_mode):
    packed = make_model().pack(cache_mode=cache_mode)
    request = example.Request("only", REQUESTS[0].hidden[:303], prompt=300)
    whole, *chunked = (
        np.vstack([x for step in run(packed, [request], chunk=chunk) for x in step.values()])
        for chunk in (300, 299, 128, 37)
    )
    worst = np.max([token_errors(outputs, whole) for outputs in chunked])
    print(f"worst {worst:.3%}")
    assert worst < 0.002


def test_requests_wait_for_pages(make_model, expected):
    requests = [example.Request(r.name, r.hidden[:20], prompt=18) for r in REQUESTS[2:]]
    steps = run(make_model().pack(), requests, pages=1)
    assert [len(step) for step in steps] == [1] * 9
    got = np.vstack([x for step in steps for x in step.values()])
    assert token_errors(got, np.vstack([expected[r][:20] for r in REQUESTS[2:]])).max() < 0.005
    with pytest.raises(npu.serving.OutOfPagesError, match="long"):
        run(make_model().pack(), REQUESTS, pages=2)


def test_a_token_that_was_never_cached_is_found(make_model):
    engine = example.Engine(npu.Device(sanitize="strict"), make_model().pack(), pages=1)
    request = example.Request("gap", REQUESTS[0].hidden[:2], prompt=1)
    engine.pages.allocate("gap", 1)
    with pytest.raises(npu.SanitizerError) as error:
        engine.step([example.Work(request, 1, request.hidden[1:], 1)])
    assert {finding.rule for finding in error.value.findings} == {"cache.unwritten-slot"}


def test_the_demonstration_runs(capsys):
    example.main("krope_ctkv", chunk=64)
    assert capsys.readouterr().out.endswith("\n0 findings\n")


def test_a_finished_request_leaves_nothing_to_attend_to():
    packed = npu.serving.pack_attention(example.make_layer())
    engine, hidden = example.Engine(npu.Device(), packed, pages=2), REQUESTS[0].hidden[:3]
    list(example.serve(engine, [example.Request("first", hidden, prompt=3)]))
    engine.pages.allocate("second", 2)  # As if its prompt were cached.
    with pytest.raises(npu.SanitizerError, match=r"position 0 .* is stale"):
        engine.step([example.Work(example.Request("second", hidden, prompt=2), 2, hidden[2:], 1)])
