"""What building and resolving a graph refuses, beside the rules of its structure."""

from functools import partial

from sim_npu.errors import Refusal, Status

_create = partial(Refusal, phase="create")

NOT_AN_OPERATOR = _create("graph.operator", "an operator or a graph for a node", "Pass one.")
TOO_MANY_NAMES = _create(
    "graph.size",
    "few enough names of each kind in a builder",
    "Nest a part of it.",
    Status.ERROR_INVALID_IN_TENSOR_NUM,
)
INFER_FUNCTION = Refusal(
    "graph.infer-function",
    "an infer function that describes every output",
    "It must give each output a shape, a dtype and a format.",
    Status.ERROR_GRAPH_INFERSHAPE_FUNC_FAIL,
    "infer_shape",
)
CHUNK_COUNT = Refusal(
    "graph.chunk-count",
    "a chunk count that divides axis 0",
    "It is the axis before any reshape that must divide.",
    phase="infer_shape",
    also="setup",
)
