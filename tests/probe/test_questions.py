"""Every question is asked once, and the simulator's answer is the one that its claim states."""

import json
import subprocess
import sys

import pytest

import sim_npu as npu
from sim_npu import cli
from sim_npu.probe import assembly
from sim_npu.probe.comparison import close, judge
from sim_npu.probe.script import outcomes
from sim_npu.probe.script.asking import QUESTIONS, full, written_rows

pytest.importorskip("torch")

RESULTS = {
    "window": 5,
    "sink": {"out": 0.269, "lse": 1.313},
    "empty_request": {"out": [1, 0], "lse": [1.099, "inf"]},
    "stale_tail": 1,
    "switched_off_rows": [1] * 4 + ["unwritten"] * 4,
    "unaligned_prefix": [66.5, 67, 67.5, 68],
    "padded_slot": [5],
    "indexer_ties": [0, 1, 2, 2047],
    "sparse_backward": [0, 0, 8, 0, 0, 0, 8, 0],
    "residual_rounding": {"float16": 0.99951, "bfloat16": 0.99951},
    "geglu_on_host": 0.841,
    "zero_row": {"rows": [[0, 0, 0, 0], [127, 0, 2, 2]], "scales": [0, 1]},
    "packed_scale": hex(0x3F9E0000 | 1 << 46 | (-3 & 511) << 37),
    "weight_rounding": 0,
    "large_k": 2002,
    "nz_by_default": 2,
    "nz_tag": [29, 29],
    "spare_rows": [64, 64, "unwritten", "unwritten"],
    "untransposed_x": [16, 32],
    "one_listed_weight": [64] * 4,
    "zero_weight": 1,
    "unknown_expert": {"rows": [0, -1], "counts": [0, 1, 0, 0]},
    "gating_ties": {"tied": [0, 1], "valid": True},
    "gating_renorm": [[0.5, 0.5]],
    "cast_to_double": "torch.float32",
    "int8_gather": [5],
    "mixed_product": {"dtype": "torch.float32", "value": 16},
    "overflow": "inf",
    "narrowing_cast": [44, -44],
    "float32_product": 1 + 2**-15,
    "float32_convolution": 1 + 2**-15,
    "fixed_loss_scale": {"scale": 1024, "skipped": False},
    "autocast_cache": 32,
    "total_memory": 60.96,
    "block_size": [512, 1024],
    "architecture": 2201,
    "pageable_copy": 0,
    "stream_pool": 32,
    "random_replay": True,
    "graph_count": 2048,
    "triton_maximum": 300,
    "triton_narrowing": [44, -44],
    "triton_not": [-3, -1],
    "triton_remainder": (2**40 + 1) % 1000,
    "triton_fitting_block": 1,
    "group_memory": {"device": 400, "allocator": 0},
    "dispatch_order": [0, 1, 10, 11, 1, 11],
}
FAILURES = {
    "error": """shared_angles half_scale channels_last nine_axes stray_index set_to_none
        untimed_events events_on_two_streams captured_bernoulli triton_oversized_block
        triton_empty_grid triton_large_grid list_with_gaps""",
    "undefined": """mask_contents sparse_gap second_table second_range triton_gather other_dtype
        both_send""",
    "not modelled": "double_arithmetic integer_product",
}
KINDS = {name: kind for kind, names in FAILURES.items() for name in names.split()}
PAIRED = [name for name, each in QUESTIONS.items() if each.devices == 2]


def altered(value):
    """Each value that differs from it in one place."""
    yield "altered"
    if isinstance(value, dict):
        yield from (value | {key: x} for key in value for x in altered(value[key]))
    elif isinstance(value, list):
        yield value[:-1]
        yield from (
            [*value[:i], x, *value[i + 1 :]] for i, y in enumerate(value) for x in altered(y)
        )
    elif not isinstance(value, str):
        yield value + 0.01


def check(name, answer):
    """It is as claimed, and any change to it shows as a difference."""
    question = QUESTIONS[name]
    changes = [{"kind": kind} for kind in outcomes.KINDS if kind != answer["kind"]]
    changes += [{"text": "altered"}, *({"value": x} for x in altered(answer.get("value", 0)))]
    verdicts = [judge(question, answer | x, answer, simulated=True)[0] for x in [{}, *changes]]
    assert verdicts == ["agrees"] + ["differs"] * len(changes)
    assert (answer["kind"] == "undefined") == (question.harmless is not None)
    assert "..." not in answer.get("text", "")  # Where the script lies must not show.
    assert answer["kind"] == KINDS.get(name, "value"), answer
    if answer["kind"] == "value":
        assert close(answer["value"], RESULTS[name], question.within), answer
    elif answer["kind"] != "not modelled" and ".md: " not in question.rule:
        assert answer["text"] == question.rule


@pytest.fixture
def fresh_device():
    npu.torch_backend.install(npu.Device())


@pytest.mark.parametrize("name", [name for name in QUESTIONS if name not in PAIRED])
def test_the_simulator_answers_as_claimed(name, fresh_device):
    if name.startswith("triton"):
        pytest.importorskip("triton")
    check(name, outcomes.answer(QUESTIONS[name].ask))


def test_written_rows_tells_nothing_of_memory_that_it_did_not_prepare(fresh_device):
    held = full((2, 64), 0)
    assert outcomes.answer(lambda: written_rows(lambda: held))["kind"] == "not asked"


def test_the_script_on_the_simulator_agrees_until_an_answer_is_altered(tmp_path, capfd):
    (tmp_path / "npu_probe.py").write_text(assembly.script())
    argv = ["exec", "--devices=2", "--chip=910_9382", "npu_probe.py", "total_memory", *PAIRED]
    done = subprocess.run(
        [sys.executable, "-m", "sim_npu", *argv], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "no findings" in done.stderr, done.stderr
    record = json.loads((path := tmp_path / "answers.json").read_text())
    for name in PAIRED:
        check(name, record["answers"].pop(name))
    assert record["answers"]["total_memory"]["value"] == pytest.approx(61.27, abs=0.01)
    record["answers"]["channels_last"] = {"kind": "value", "value": [60, 1, 15, 3]}
    path.write_text(json.dumps(record))

    assert cli.main(["probe", str(path)]) == 1
    shown = capfd.readouterr().out
    assert "channels_last differs" in shown and "rule     aten.memory-format" in shown
    assert "Agree: 1. Differ: 1. Open: 0." in shown and "say nothing of a device" in shown
