"""The example back end against Hugging Face's layer, which sees each sequence whole."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import deepseek
import numpy as np
import pytest

torch = pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_backend.py"
PAGES, LENGTH = [[5, 2], [0, 3], [4]], [134, 132, 20]


@pytest.fixture(scope="module")
def model():
    layer, rng = deepseek.Layer(yarn=True), np.random.default_rng(0)
    hidden = [rng.standard_normal((n, layer.hidden_size)).astype(np.float16) for n in LENGTH]
    return layer, hidden, [layer.forward(states).output for states in hidden]


@pytest.mark.parametrize("style", ["AtbAttention", "FusedAttention"])
def test_every_kind_of_step_matches_transformers(style, model, device):
    backend = SimpleNamespace(**runpy.run_path(EXAMPLE))
    theirs, hidden, expected = model
    ours = getattr(backend, style)(theirs.hidden_size, 96, theirs.heads, theirs.scale)
    ours.load_state_dict(theirs.module.state_dict())
    cos, sin = theirs.rotary(torch.zeros(1), torch.arange(max(LENGTH))[None])
    ours.half().npu().prepare(cos[0], sin[0], pages=6)
    cached = [0] * len(PAGES)

    def step(run, new):
        """Gives each sequence in `new` that many more tokens."""
        requests = [backend.Request(PAGES[i], cached[i], count) for i, count in new.items()]
        tokens, wanted = (
            np.concatenate([source[i][cached[i] :][:count] for i, count in new.items()])
            for source in (hidden, expected)
        )
        got = run(torch.from_numpy(tokens).npu(), requests).cpu().double().numpy()
        # The whole layer is float16, which costs up to 5e-3. One key too few costs 0.4.
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-2, strict=True)
        for i, count in new.items():
            cached[i] += count

    def eager(method):
        return lambda tokens, requests: method(tokens, backend.Batch.of(requests))

    with torch.inference_mode():
        graph = backend.DecodeGraph(ours, size=4, max_pages=2)
        step(eager(ours.prefill), {0: 100, 1: 60})
        step(eager(ours.prefill), {0: 30, 2: 17, 1: 66})  # Cached prefixes round a new request.
        step(eager(ours.decode), {0: 1, 1: 1, 2: 1})
        step(graph, {0: 1, 1: 1, 2: 1})
        step(graph, {1: 1, 0: 1})  # Sequence 1 starts a page.
        step(graph, {2: 1})
    assert not device.findings
