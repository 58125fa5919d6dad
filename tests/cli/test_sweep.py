"""`sim-npu sweep`, and commands that must not succeed in silence."""

import csv
import errno
from importlib import resources
from pathlib import Path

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
