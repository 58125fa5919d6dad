"""Lifted limits, `fit`, operators of one's own, and the gate under `jit`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import Decode, check, found, mla, refused

import sim_npu as npu
from sim_npu import catalogue, cli, testing
from sim_npu.device.limits import LIFTABLE
from sim_npu.ops.define import registry
from sim_npu.serving.sizing.architecture import built_in

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_operator.py"


@pytest.mark.parametrize("cache", ["krope_ctkv", "nzcache"])
def test_each_refusal_names_the_limit_to_lift_and_the_rest_stays(cache):
    params, lifted = mla(5, cache_mode=cache), []
    inputs = testing.make_inputs(params, lengths=[700, 1], latent=96, rope=16, block_size=48)
    for rule in ("mla.heads", "mla.widths", "mla.block-size"):
        with pytest.raises(npu.LaunchError, match=rule):
            testing.launch(params, inputs, npu.Device(relax=lifted))
        lifted.append(rule)
    device = npu.Device(relax=lifted, sanitize="strict")
    check(params, inputs, device)
    with refused("TENSOR_DIM", "infer_shape", match="kvCache"):
        testing.launch(params, inputs | {"query": inputs["query"][..., :80]}, device)
    inputs["blockTables"][0, 14] = 99
    with found("paged.block-id"):
        testing.launch(params, inputs, device)


def test_only_limits_can_be_lifted():
    assert set(catalogue.by_rule_name()) >= LIFTABLE
    for name in ("mla.head", "mla.cache-shape"):
        with pytest.raises(ValueError, match=r"mla\.heads"):
            npu.Device(relax=[name])


def test_the_gate_under_jit_points_to_the_kernels(device):
    it = Decode(device)
    for body in (lambda q: it.op(*it.inputs), lambda q: it.op(q), device.tensor):
        with pytest.raises(npu.UnsupportedError, match=r"sim_npu\.kernels"):
            jax.jit(body)(it.arrays["query"])
    testing.assert_close(it.op(*it.inputs), it.expected)


def run(capsys, *argv):
    return cli.main([*map(str, argv), "--json"]), json.loads(capsys.readouterr().out)


def test_fit(tmp_path, capsys):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(built_in()["deepseek-v3"] | {"n_routed_experts": 8}))
    axes = "--tensor_parallel=8,32,3", "--batch=2,300,8193", "--context_len=4000"
    status, report = run(capsys, "fit", config, *axes)
    assert status == 0
    assert [row["rule"] for row in report["rows"]] == [
        *(None, "memory.capacity", "mla.batch-limit"),
        *["mla.heads"] * 3,
        *["model.head-split"] * 3,
    ]
    assert report["rows"][0]["cache_bytes"] == 61 * 2 * 4096 * 576 * 2
    flags = "--cache_mode=int8_nzcache", "--relax=mla.heads", "--memory_utilization=1"
    _, report = run(capsys, "fit", config, *axes, *flags)
    assert [row["accepted"] for row in report["rows"][:6]] == [True, True, False] * 2
    assert report["rows"][0]["cache_bytes"] == 61 * 2 * 4096 * (512 + 128)
    assert run(capsys, "fit", config, "--batch=0")[0] == run(capsys, "fit")[0] == 2


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))
    yield f"--plugin={EXAMPLE}"
    sys.modules.pop("own_operator", None)


def test_an_operator_of_ones_own_works_everywhere(plugin, capsys, tmp_path, device):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    assert run(capsys, "run", plugin, "--op=CappedAttention", "--param=cap=5")[0] == 0
    assert "capped-attention.shapes" in str(run(capsys, "explain", plugin, "CappedAttention"))
    header = (Path(npu.__file__).parent / "configs/cases/mla.csv").read_text().splitlines()[0]
    row = "1|x|CappedAttentionOperation|{{}}|2|bf16;bf16|nd;nd|2,8;{}|1|bf16|nd|2,8|||||||||{}"
    rows = row.format("5,8", "NO_ERROR"), row.format("5,9", "I:ACLNN_ERR_PARAM_INVALID")
    (tmp_path / "own.csv").write_text("\n".join([header, *rows]))
    _, report = run(capsys, "cases", plugin, tmp_path / "own.csv")
    assert [each["verdict"] for each in report["rows"]] == ["pass", "pass"]

    testing.check_operator(registry.find("CappedAttention"))
    params, builder = npu.ops.from_json("CappedAttention", {}), npu.graph.GraphBuilder("twice")
    query, latents = builder.input("q", "bf16", (4, 64)), builder.input("k", "bf16", ("L", 64))
    graph = builder.build(*builder.add(params, *builder.add(params, query, latents), latents))
    inputs = list(testing.make_inputs(params).values())
    with device.trace() as trace:
        (out,) = testing.launch(graph, inputs, device)
    (want,) = testing.launch(params, [*testing.launch(params, inputs), inputs[1]])
    np.testing.assert_array_equal(out, want)
    assert "CappedAttention" in str(trace.summary())


def test_a_plugin_that_does_not_load_is_bad_usage(capsys):
    for name in ("no_such_module", "no_such_file.py"):
        assert run(capsys, "explain", f"--plugin={name}")[0] == 2
