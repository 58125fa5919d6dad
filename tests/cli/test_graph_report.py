"""`inspect` on saved graphs and RawTensor records."""

import json
from pathlib import Path

import pytest

from sim_npu.cli.commands.inspect import command as inspection
from sim_npu.graph.planner import ALGORITHMS

GRAPH = Path(__file__).parents[1] / "graph" / "version_1.json"
RECORD = {"datatype": 6, "format": 0, "kind": 0, "rawmagic": 7, "rawshape": [2, 128], "symbol": "q"}
OLDER = {"actual_rawmagic": 3, "datatype": 1, "kind": 0, "rawmagic": 9, "rawshape": [-1, 512]}
OLDEST = {"datatype": "DT_FP32", "rawmagic": 0, "rawshape": [], "symbol": ""}


def written(document):
    Path("t.json").write_text(json.dumps(document))
    return "t.json"


@pytest.mark.parametrize(("allocator", "last"), [("first-fit", 0), ("no-reuse", 4096)])
def test_lifetimes_and_offsets(cli, allocator, last):
    report = cli("inspect", GRAPH, "--size", "T=32", f"--allocator={allocator}", "--json").json
    keys = "name", "offset", "bytes", "first", "last"
    assert [tuple(row[key] for key in keys) for row in report["tensors"]] == [
        ("wide", 0, 2048, 0, 1),
        ("left", 2048, 1024, 1, 2),
        ("right", 3072, 1024, 1, 2),
        ("y/both", last, 2048, 2, 3),
    ]
    assert report["workspace_bytes"] - report["scratch_bytes"] == max(4096, last + 2048)


def test_every_allocator_is_offered():
    assert inspection._ALLOCATORS == ALGORITHMS


def test_the_listing_and_the_default_size_are_shown(cli):
    out = cli("inspect", GRAPH).out
    assert '<-1 x 2 x 8 x DT_FP16> @0"x" = input' in out
    assert "graph second_half {" in out
    assert "T=16 (default)" in out


def test_plot_takes_names_as_text(cli):
    pytest.importorskip("matplotlib")
    document = json.loads(GRAPH.read_text().replace('"wide"', r'"$\\bad$\u001b"'))
    outcome = cli("inspect", written(document), "--plot=plan.svg")
    assert outcome.status == 0 and "\x1b" not in outcome.out
    assert r"$\bad$\x1b" in Path("plan.svg").read_text()


@pytest.mark.parametrize("size", ["N=4", "T", "T=0", "T=1.5"])
def test_a_bad_size_is_refused(cli, size):
    assert cli("inspect", GRAPH, f"--size={size}").status == 2


def test_records(cli):
    assert cli("inspect", written(RECORD)).out == '<2 x 128 x DT_FP16> @7"q"  512 B\n'
    views = [{"rawtensor": 7}, {"rawtensor": RECORD}, {"rawtensor": OLDEST}]
    dump = {"functions": [{"rawtensors": [RECORD, OLDER], "tensors": views}]}
    for document in ([RECORD, OLDER, OLDEST], dump):
        rows = cli("inspect", written(document), "--json").json["tensors"]
        assert [(row["ssa"], row["bytes"]) for row in rows] == [
            ('<2 x 128 x DT_FP16> @7"q"', 512),
            ("<-1 x 512 x DT_INT8> @3", None),
            ("<DT_FP32> @0", 4),
        ]
    assert "is for a saved graph" in cli("inspect", "t.json", "--size=T=8").err


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"hidden_size": 8}, "expected a saved graph, a RawTensor record"),
        ([RECORD, RECORD | {"kind": 1}], "[1]: RawTensor key 'kind'"),
        ({"functions": [{"rawtensors": [3]}]}, "functions[0].rawtensors[0]: "),
        ({"format": "sim-npu-graph", "version": 2}, "Upgrade"),
    ],
)
def test_other_json_is_refused(cli, document, cause):
    outcome = cli("inspect", written(document))
    assert outcome.status == 2 and cause in outcome.err
