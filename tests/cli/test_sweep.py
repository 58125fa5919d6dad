"""`sim-npu sweep`, and commands that must not succeed in silence."""

import csv
import errno
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu
from sim_npu._atomic import write_atomically

SMALL = "--batch=1", "--repeats=1"


def test_a_study_of_int8(cli):
    pytest.importorskip("matplotlib")
    flags = "--mode=decode,decode-int8", "--context_len=64,300", "--output=s.csv", "--plot=s.png"
    done = cli("sweep", *flags, *SMALL, "--json")
    rows = done.json["rows"]
    assert [(row["mode"], row["context_len"]) for row in rows] == [
        (mode, length) for mode in ("decode", "decode-int8") for length in (64, 300)
    ]
    assert done.status == 0 and rows[0]["quantisation_error"] is None
    assert 0.005 < rows[3]["quantisation_error"] < 0.05
    with open("s.csv", encoding="utf-8-sig") as file:
        assert [float(row["error"]) for row in csv.DictReader(file)] == [x["error"] for x in rows]
    assert Path("s.png").stat().st_size


def test_a_refused_combination_is_a_row_and_a_typing_mistake_stops_all(cli):
    done = cli("sweep", "--mode=decode", "--vary=headNum=16,20", "--context_len=5", *SMALL)
    assert done.status == 1 and "passed" in done.out and "headNum=20: " in done.out
    assert cli("sweep", "--mode=decode,int8").status == cli("sweep", "--batch=1,x").status == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--lengths=20 --context_len=16,300", "context_len=300 would be the same run. --lengths"),
        ("--ragged=0.5,1 --lengths=20", "--lengths overrides"),
        ("--size=lengths=20 --batch=1,2", "--size overrides"),
        ("--q_len=1,2 --size=q_lengths=1", "--size overrides"),
        ("--batch=1,2 --batch=3", "--batch overrides"),
        ("--heads=16,32 --vary=headNum=16,32", "overrides"),
        ("--vary=qkScale=0.1,0.2 --param=qk_scale=0.3", "--param overrides"),
        ("--mode=decode,decode-nz --param=cacheMode=nzcache", "--param overrides"),
        ("--context_len=16,32 --preset=deepseek-v3", "in deepseek-v3.flags overrides"),
        ("--op=SelfAttention --heads=4,8 --param=headNum=8", "overrides --heads"),
        ("--chip=A2,910B2", "mean the same"),
    ],
)
def test_a_list_that_is_overridden_is_refused(cli, flags, said):
    done = cli("sweep", *flags.split())
    assert done.status == 2 and said in done.err


def test_lists_that_override_others_are_run(cli):
    Path("study.flags").write_text("--mode=decode\n--lengths=20\n--batch=1,2\n--heads=128")
    flags = "--heads=16", "--context_len=5,9", *SMALL, "--json"
    first, second = cli("sweep", "--flagfile=study.flags", *flags).json["rows"]
    assert "batch" not in first and first["ok"] and first["error"] != second["error"]


def test_a_value_that_has_no_effect_is_not_shown_as_a_result(cli, monkeypatch):
    def problems(*flags):
        rows = cli("sweep", *flags, "--repeats=1", "--json").json["rows"]
        assert all(row["ok"] == (row["error"] is not None) for row in rows)
        return [row["problem"] for row in rows]

    assert (
        problems("--mode=decode", "--heads=16", "--lengths=5", "--backend=auto,loop") == [None] * 2
    )
    assert "no effect" in problems("--op=RmsNorm", "--backend=auto,xla")[1]
    sample = npu.ops.RmsNorm.sample
    monkeypatch.setattr(
        npu.ops.RmsNorm, "sample", lambda op, rng, _: sample(op, rng, np.dtype("f2"))
    )
    first, second = problems("--op=RmsNorm", "--dtype=float16,bfloat16")
    assert first is None and "dtype=float16 makes the same inputs" in second


@pytest.mark.parametrize(("soc", "status"), [("Ascend910B2", 0), ("ascend910b", 0), ("A100", 1)])
def test_cases_fails_if_no_row_runs(cli, soc, status):
    lines = (resources.files("sim_npu.configs") / "cases/mla.csv").read_text().splitlines()
    Path("one.csv").write_text("\n".join(lines[:2]).replace("Ascend910B", soc))
    done = cli("cases", "one.csv", "--status_only")
    assert done.status == status and (f"SocVersion is {soc}" in done.out) == bool(status)


def test_a_dumped_graph_replays_node_by_node_and_without_nodes_fails(cli):
    graph = npu.load_graph(Path(__file__).parents[1] / "graph" / "version_1.json")
    with npu.dump_launches(device := npu.Device(), "d") as run:
        npu.testing.launch(graph, npu.testing.make_inputs(graph), device)
    done = cli("replay", "d", "--json")
    assert done.status == 0 and done.json["compared"] >= len(graph.nodes)
    for node in list(run.glob("*/*Operation")):
        node.rename(node.with_name(f".{node.name}"))
    done = cli("replay", "d")
    assert done.status == 1 and "Nothing was compared" in done.out


def test_a_failed_write_names_its_file(tmp_path):
    with pytest.raises(OSError, match=r"out\.bin"), write_atomically(tmp_path / "out.bin"):
        raise OSError(errno.ENOSPC, "No space left on device")
