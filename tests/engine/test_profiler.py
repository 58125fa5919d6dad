"""vLLM's `start_profile` and `stop_profile`, round the second of three requests."""

import collections
import json

import pytest

from tests.engine import models, runs


def counted(path):
    events = json.loads(path.read_text())["traceEvents"]
    kinds = collections.defaultdict(collections.Counter)
    for event in events:
        kinds[event.get("cat")][event["name"]] += event["ph"] != "E"
    return kinds


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_profile_has_the_launches_of_its_requests(tmp_path, mode):
    """The graph's run has a trace of its own too."""
    config, whole = models.deepseek(), tmp_path / "whole.json"
    model = models.save(config, tmp_path)
    run = runs.generate(
        tmp_path,
        [[runs.request(5, text=text)] for text in range(3)],
        flags=[f"--trace={whole}"] * (mode == "graph"),
        profiled=[1],
        profiler_config={"profiler": "torch", "torch_profiler_dir": str(tmp_path / "profiles")},
        enforce_eager=mode == "eager",
        **runs.SMALL,
    )
    assert run.status == 0, run.output
    runs.assert_findings(run.output)
    runs.assert_greedy(model, run.results)
    (path,) = tmp_path.glob("profiles/*rank0*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    kinds = counted(path)
    attention = "FusedInferAttentionScore" + " (replay)" * (mode == "graph")
    decoding = 7 * config.num_hidden_layers
    assert decoding <= kinds["launch"][attention] < 2 * decoding, kinds["launch"]
    assert kinds["estimate"][f"{attention} (estimated)"] == kinds["launch"][attention]
    assert any(name.startswith("npu::") for name in kinds["cpu_op"])
    assert bool(kinds["cpu_op"]["NPUGraph.replay"]) == (mode == "graph")
    if mode == "graph":
        operators = json.loads(whole.read_text())["otherData"]["operators"]
        assert operators["FusedInferAttentionScore"]["count"] >= 3 * decoding
