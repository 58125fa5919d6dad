import jax
import pytest

from sim_npu.cli.arguments import presets
from sim_npu.ops import MultiLatentAttention

on_a_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="It needs a GPU.")


@pytest.mark.parametrize("mode", MultiLatentAttention.modes)
def test_each_mode_has_a_preset_that_runs(cli, mode):
    assert f"--mode={mode}" in presets()[f"mla-{mode}"].read_text().splitlines()
    small = "--lengths=130,17", "--repeats=1"
    outcome = cli("run", f"--preset=mla-{mode}", *small, "--sanitize=strict", "--json")
    assert outcome.status == 0, outcome.out
    assert outcome.json["ok"]


@on_a_gpu
@pytest.mark.parametrize("preset", presets())
def test_every_preset_is_right_on_a_gpu(cli, preset):
    outcome = cli("run", f"--preset={preset}", "--platform=gpu", "--sanitize=strict", "--json")
    assert outcome.status == 0, outcome.out
    assert outcome.json["ok"] and '"platform": "gpu"' in outcome.out


@on_a_gpu
def test_a_mesh_of_one_gpu_is_right(cli):
    outcome = cli("run", "--preset=mla-decode", "--mesh=batch=1", "--platform=gpu", "--json")
    assert outcome.status == 0 and outcome.json["ok"], outcome
