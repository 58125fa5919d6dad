"""msProbe dumps a small Qwen3 and a few calls of torch_npu's, and `replay` reruns them."""

import json

import torch
from clients.forks import alone

from sim_npu import cli


def dump(folder):
    import torch_npu
    import transformers
    from msprobe.pytorch import PrecisionDebugger

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(num_hidden_layers=1, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config).to("npu", torch.bfloat16)
    ids, x = torch.randint(64, (2, 8)).npu(), torch.randn(1, 8, 2, 64).bfloat16().npu()
    settings = {"task": "tensor", "level": "mix", "risk_level": "ALL", "tensor": {}}
    (path := folder / "config.json").write_text(json.dumps(settings))
    debugger = PrecisionDebugger(config_path=str(path), dump_path=str(folder / "dump"))
    debugger.start(model)
    model(ids, labels=ids).loss.backward()
    y = torch_npu.npu_rms_norm(x, x[0, 0, 0])[0]
    y = torch_npu.npu_rotary_mul(y, x[:, :, :1].cos(), x[:, :, :1].sin())
    torch_npu.npu_swiglu(torch_npu.npu_fusion_attention(y, x, x, 2, "BSND", scale=0.125)[0])
    torch.ops._C_ascend.npu_gemma_rms_norm(x, x[0, 0, 0], 1e-6)
    debugger.stop()
    debugger.step()


def test_a_dump_replays_clean_and_a_changed_output_is_named(tmp_path, capfd):
    def replay():
        capfd.readouterr()
        status = cli.main(["replay", str(moved), "--json"])
        return status, json.loads(capfd.readouterr().out)

    alone(dump, tmp_path)
    moved = (tmp_path / "dump").rename(tmp_path / "moved")
    status, report = replay()
    matched = {x["path"].split(".")[1] for x in report["operations"] if x["verdict"] == "match"}
    assert (status, set(report["counts"])) == (0, {"match", "ignored"})
    assert {"linear", "to", "scaled_dot_product_attention", "cross_entropy"} <= matched
    assert sum(name.startswith("npu_") for name in matched) == 5

    (file,) = moved.glob("*/*/*/Functional.silu.0.forward.output.0.pt")
    values = torch.load(file, "cpu", weights_only=True)
    values[1, 2, 3] += values.abs().mean() / 4
    torch.save(values, file)
    status, report = replay()
    first = report["first_failure"]
    assert (status, report["counts"]["diverged"]) == (1, 2)  # The module repeats the call.
    assert first["path"].endswith("/Functional.silu.0.forward")
    assert first["outputs"][0]["index"] == [1, 2, 3]
    assert "layers.0.mlp.act_fn" in first["module"]
    assert "activations.py" in first["line"]
