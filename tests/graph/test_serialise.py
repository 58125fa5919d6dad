"""Saved graphs: the round trip, the version 1 file, and what is refused."""

import copy
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.files import graphs
from sim_npu.graph import GraphBuilder, serialise
from sim_npu.graph.graph import GraphOperator
from sim_npu.graph.nodes import Node, View

VERSION_1 = Path(__file__).with_name("version_1.json")  # Never regenerate it.
COPY = npu.ops.ConcatD(n=1)


def example():
    inner = GraphBuilder("second_half")
    a, b = (inner.input(name, "float16", ("T", 16)) for name in "ab")
    (both,) = inner.add(npu.ops.Concat(concat_dim=0), a, b, name="both")
    (out,) = inner.add(npu.ops.Transpose(perm=(1, 0)), inner.chunk(both, 2, 1), name="out")
    outer = GraphBuilder("example")
    x, weight = outer.input("x", "float16", ("T", 2, 8)), outer.input("w", "float16", (32, 16))
    flat = outer.reshape(x, ("d0", -1))
    (wide,) = outer.add(npu.ops.Linear(has_bias=False), flat, weight, name="wide")
    halves = outer.add(npu.ops.Split(split_dim=1, split_num=2), wide, outputs=["left", "right"])
    return outer.build(*outer.add(inner.build(out, infer="chunks"), *halves, name="y"))


def single(view=lambda x: x, **options):
    builder = GraphBuilder("single")
    x = builder.input("x", "float16", ("T", 16))
    return builder.build(*builder.add(COPY, view(x), name="y"), **options)


@pytest.fixture
def document():
    return json.loads(VERSION_1.read_text())


def test_the_version_1_file_loads_and_computes():
    graph = npu.load_graph(VERSION_1)
    assert graph == example()
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-4, 5, shape).astype(np.float16) for shape in [(3, 2, 8), (32, 16)])
    (y,) = npu.testing.launch(graph, [x, w])
    np.testing.assert_array_equal(y, w[16:] @ x.reshape(3, 16).T, strict=True)


def test_round_trip(tmp_path):
    npu.save_graph(tmp_path / "g.json", example())
    assert npu.load_graph(tmp_path / "g.json") == example()
    saved = json.loads((tmp_path / "g.json").read_text())["graph"]["tensors"]
    assert [record["symbol"] for record in saved] == ["x", "w", "y", "wide", "left", "right"]


def test_an_operator_that_builds_a_graph_is_saved_as_that_graph():
    @dataclass(frozen=True, kw_only=True)
    class Single(GraphOperator):
        def graph(self):
            return single()

    assert serialise.from_dict(serialise.to_dict(Single())) == single()


@pytest.mark.parametrize(
    "options", [{"infer": list}, {"view": lambda x: GraphBuilder.reshape(x, tuple)}]
)
def test_code_is_refused_and_the_old_file_kept(tmp_path, options):
    builder = GraphBuilder()
    graph = builder.build(*builder.add(single(**options), builder.input("x", "float16", (4, 16))))
    (tmp_path / "g.json").write_text("old")
    with pytest.raises(ValueError, match=r"single cannot be saved.*Python code"):
        npu.save_graph(tmp_path / "g.json", graph)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_size_limit_holds_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="at most 100 bytes"):
        npu.save_graph(tmp_path / "g.json", single())
    with pytest.raises(ValueError, match="at most 100 bytes"):
        npu.load_graph(VERSION_1)


def put(document, path, value):
    for key in path[:-1]:
        document = document[key]
    document[path[-1]] = value


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["version"], 2, "expected format version 1, got 2. Upgrade"),
        (["version"], True, "version: expected an integer"),
        (["format"], "onnx", "Expected a saved graph"),
        (["graph", "infer"], "os.system", "graph.infer: expected"),
        (["graph", "nodes", 0, "operator"], "os.system", "Unknown operator"),
        (["graph", "nodes", 0, "params", "hasbias"], True, "unknown key 'hasbias'"),
        (["graph", "nodes", 1, "params", "splitNum"], 2**32 + 2, "would be read as 2"),
        (["graph", "nodes", 0, "inputs", 0, "reshape"], ["exit()"], "A reshape takes"),
        (["graph", "nodes", 0, "inputs", 0], "left", "no cycles"),
        (["graph", "nodes", 2, "graph", "outputs"], ["z"], r"nodes\[2\].graph: .*graph.unwritten"),
        (["graph", "tensors", 3, "rawshape"], [-1, 33], r"tensors\[3\]: rawshape is \[-1, 33\]"),
        (["graph", "tensors"], [], "expected 6 records"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, document, path, value, cause):
    put(document, path, value)
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"bad.json: .*{cause}"):
        npu.load_graph(tmp_path / "bad.json")


def test_a_graph_written_by_hand_needs_no_records(document):
    del document["graph"]["tensors"]
    assert serialise.from_dict(document) == example()


@pytest.mark.parametrize(
    ("width", "levels", "cause"), [(1, 16, "over 16 levels"), (50, 15, "at most 4096 nodes")]
)
def test_deep_and_exponential_nesting_is_refused(width, levels, cause):
    graph, document = single(), serialise.to_dict(single())
    for _ in range(levels):
        graph = replace(graph, nodes=(Node(graph, (View("x"),), ("y",)),) * width)
        node = {"graph": document["graph"], "inputs": ["x"], "outputs": ["y"]}
        document["graph"] = document["graph"] | {"nodes": [node] * width}
    with pytest.raises(ValueError, match=cause):
        serialise.to_dict(graph)
    with pytest.raises(ValueError, match=cause):
        serialise.from_dict(document)


def test_a_graph_that_holds_itself_is_refused(document):
    document["graph"]["nodes"][2]["graph"] = document["graph"]
    with pytest.raises(ValueError, match="levels deep"):
        serialise.from_dict(document)


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def test_fuzzed_documents_are_refused_or_survive_a_round_trip(document):
    junk = [None, True, 0, 1, -1, 3, 2**31, 2**62, 2**70, 0.5, float("nan"), "", "x", "T", "d7"]
    junk += ["self", "both", "int8", "fractal_nz", "Concat", "\ud800", [], [0], [[]], ["x"], {}]
    rng, places, loaded = random.Random(0), list(paths(document)), 0
    for _ in range(400):
        mutant = copy.deepcopy(document)
        put(mutant, rng.choice(places), rng.choice(junk))
        if rng.random() < 0.5 and isinstance(mutant["graph"], dict):
            mutant["graph"].pop("tensors", None)
        try:
            graph = serialise.from_dict(mutant)
        except (ValueError, npu.UnsupportedError):
            continue
        loaded += 1
        assert serialise.from_dict(serialise.to_dict(graph)) == graph
    assert 10 < loaded < 200


@pytest.mark.parametrize("kind", npu.ops.operators())
def test_every_operators_parameters_survive(kind):
    for values in () if issubclass(kind, GraphOperator) else kind.modes.values():
        node = serialise._node_dict(Node(kind(**values), (), ()), None)
        read = serialise._operator(serialise._Value(json.loads(json.dumps(node)), "node"))
        assert read == kind(**values)


def test_grouped_parameters_may_be_partial_but_not_misspelt():
    def read(**group):
        node = {"operator": "RmsNorm", "params": {"layerType": 1, "normParam": group}}
        return serialise._operator(serialise._Value(node, "node"))

    assert read(epsilon=0.5) == npu.ops.RmsNorm(layer_type=1, epsilon=0.5)
    with pytest.raises(ValueError, match="normParam: unknown key 'eps'"):
        read(eps=0.5)
