"""Graphs through `Operation`: refusals, findings, and agreement with their nodes run singly."""

import dataclasses
import itertools

import numpy as np
import pytest
from helpers import Decode, found, mla, refused

import sim_npu as npu
from sim_npu import testing
from sim_npu.graph import GraphBuilder, plan_memory, raw_tensors
from sim_npu.graph.planner import ALGORITHMS

X = np.arange(32, dtype=np.float16).reshape(4, 8)


def join(parts=1, axis=0):
    return npu.ops.ConcatD(n=parts, concat_dim=axis)


def begin(name="g"):
    builder = GraphBuilder(name)
    return builder, builder.input("x", "float16", ("T", 8))


def doubled_then(view, **options):
    """x, twice over, as the internal `y`; then a copy of some view of `x` or `y`."""
    builder, x = begin()
    builder.add(join(2), x, x, outputs=["y"])
    return builder.build(*builder.add(join(), view(builder), name="out"), **options)


def random_graph(rng, depth=0):
    """Returns a graph on rows of 8, and the function that runs its nodes singly."""
    (builder, x), program = begin(), []
    names = [x]
    for _ in range(rng.integers(1, 8)):
        if depth < 2 and rng.random() < 0.2:
            operator, singly = random_graph(rng, depth + 1)
            sources = [names[rng.integers(len(names))]]
        else:
            sources = [names[i] for i in rng.integers(len(names), size=rng.integers(1, 3))]
            operator = join(len(sources))
            singly = lambda *arrays, op=operator: testing.launch(op, arrays)[0]  # noqa: E731
        names += builder.add(operator, *sources)
        program.append((singly, sources, names[-1]))

    def run(array):
        values = {x: array}
        for singly, sources, name in program:
            values[name] = singly(*(values[source] for source in sources))
        return values[names[-1]]

    return builder.build(names[-1]), run


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_equal_their_nodes_and_live_tensors_never_overlap(device, seed):
    rng = np.random.default_rng(seed)
    graph, singly = random_graph(rng)
    x = rng.normal(size=(int(rng.integers(1, 90)), 8)).astype(np.float16)
    np.testing.assert_array_equal(testing.launch(graph, [x], device)[0], singly(x), strict=True)
    np.testing.assert_array_equal(testing.reference(graph, [x])[0], singly(x))
    for algorithm in ALGORITHMS:
        plan = plan_memory(graph, algorithm=algorithm, T=len(x))
        assert all(p.offset + p.tensor.nbytes <= plan.intermediate_bytes for p in plan.placements)
        for a, b in itertools.combinations(plan.placements, 2):
            together = a.first <= b.last and b.first <= a.last
            assert not (together and -b.size < b.offset - a.offset < a.size)


def test_the_token_axis_is_bound_at_setup_and_the_workspace_follows(device):
    graph = doubled_then(lambda b: b.reshape("y", ("d0*2", -1)))
    op = npu.Operation(graph, device)
    for tokens in (4, 100):
        x = device.tensor(np.ones((tokens, 8), np.float16))
        (desc,) = op.infer_shape([x.desc])
        assert desc.shape == (4 * tokens, 4)
        workspace = op.setup(npu.VariantPack([x], [npu.Tensor(desc)]))
        assert workspace == plan_memory(graph, T=tokens).workspace_bytes == -(-tokens // 16) * 512
    assert raw_tensors(graph)["x"].symbolic_shape == ("T", 8)
    assert str(graph).splitlines()[2:5] == [
        '  <-1 x 8 x DT_FP16> @2"y" = ConcatD(@0"x", @0"x") {n=2}',
        '  <-1 x 4 x DT_FP16> @1"out" = ConcatD(@2"y" as [d0*2, -1])  // out',
        '  return @1"out"',
    ]


def test_what_creation_refuses(device):
    good = doubled_then(lambda b: "y")
    first, second = good.nodes
    for rule, changes in [
        ("graph.name", {"title": "a-b"}),
        ("graph.size", {"nodes": (first,) * 1024 + (second,)}),
        ("graph.order", {"nodes": (second, first)}),
        ("graph.unwritten", {"nodes": (first,)}),
        ("graph.node-slots", {"nodes": (dataclasses.replace(first, inputs=()), second)}),
        ("graph.names", {"outputs": ("x",)}),
    ]:
        with refused("INVALID_GRAPH", "create", rule):
            npu.Operation(dataclasses.replace(good, **changes), device)
    builder, x = begin()
    with refused("INVALID_PARAM", "create", "mla.heads", r"g node 0 \(attend: "):
        builder.add(mla(20), x, name="attend")
    with refused("INVALID_PARAM", "create", "graph.operator"):
        builder.add(None, x)
    for index in range(256):
        builder.input(f"more{index}", "float16", (1,))
    with refused("IN_TENSOR_NUM", "create"):
        builder.build(*builder.add(join(), x))


@pytest.mark.parametrize("infer", [lambda descs: 1 / 0, lambda descs: [npu.TensorDesc()]])
def test_an_infer_function_that_fails(infer):
    with refused("GRAPH_INFERSHAPE_FUNC_FAIL", "infer_shape"):
        testing.launch(doubled_then(lambda b: "y", infer=infer), [X])


def test_chunks(device):
    graph = doubled_then(lambda b: b.chunk("y", 4, 3), infer="chunks")
    np.testing.assert_array_equal(testing.launch(graph, [X], device)[0], X[2:])
    with refused("INVALID_PARAM", "infer_shape", "graph.chunk-count", "node 1"):
        testing.launch(graph, [X[:3]])
    with found("tensor.output-shape", "warning"):  # By default infer-shape ignores chunks.
        testing.launch(doubled_then(lambda b: b.chunk("y", 4, 3)), [X], device)
    with found("graph.chunk-index"):
        testing.launch(doubled_then(lambda b: b.chunk("y", 4, 4), infer="chunks"), [X], device)
    graph = doubled_then(lambda b: b.chunk("x", 2, 1), infer="chunks")
    np.testing.assert_array_equal(testing.launch(graph, [X])[0], X[:2])
    with found("graph.input-chunk", "warning", "part 0, not 1"):
        testing.launch(graph, [X], device)


def test_a_reshape_that_changes_the_size(device):
    with found("graph.reshape-size", "warning", "64 elements to 6"):
        testing.launch(doubled_then(lambda b: b.reshape("y", (2, 3))), [X], device)
    with found("tensor.overrun", match="node 1"):
        testing.launch(doubled_then(lambda b: b.reshape("y", (9, 8))), [X])


def test_a_second_execute_needs_a_setup_but_a_replay_does_not(device):
    op, x = npu.Operation(doubled_then(lambda b: "y"), device), device.tensor(X)
    pack = npu.VariantPack([x], [device.empty(npu.TensorDesc("float16", (8, 8)))])
    op.setup(pack)
    with device.stream().capture() as recording:
        op.execute(pack)
    recording.replay()
    recording.replay()
    np.testing.assert_array_equal(pack.outputs[0].numpy(), np.vstack([X, X]))
    with found("graph.second-execute"):
        op.execute(pack)
    pack.outputs[0] = device.empty(x.desc)
    op.setup(pack)
    with found("tensor.overrun"):
        op.execute(pack)


def test_errors_name_the_node_and_a_repeated_failed_setup_is_a_finding(device):
    it, builder = Decode(device), GraphBuilder("layer")
    names = [builder.input(name, array.dtype, array.shape) for name, array in it.arrays.items()]
    op = npu.Operation(builder.build(*builder.add(it.params, *names, name="attend")), device)
    testing.assert_close(op(*it.inputs), it.expected)
    node = r"layer node 0 \(attend: MultiLatentAttention\) input"
    with refused("INVALID_PARAM", "setup", "mla.host-lengths", node):
        op(*it.inputs[:5], device.tensor([1, 1]))
    with found("paged.table-width", match=node):
        op(*it.inputs[:5], npu.host_tensor([999, 1]))
    it.pack.inputs[5] = npu.host_tensor([1])
    with refused("TENSOR_DIM", "setup", "mla.lengths", node):
        op.setup(it.pack)
    op.setup(it.pack)
    with found("launch.failed-setup"):
        op.execute(it.pack)
