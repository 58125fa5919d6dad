"""Graphs as JSON files."""

import json
from pathlib import Path

from sim_npu._atomic import write_atomically
from sim_npu.device import Device
from sim_npu.files.text import read_json
from sim_npu.graph import serialise
from sim_npu.graph.graph import Graph, GraphOperator

MAX_BYTES = 16 << 20


def save_graph(path: str | Path, graph: GraphOperator, device: Device | None = None) -> None:
    """Writes the whole file or nothing, and only what `load_graph` would read back.

    Weights are inputs, and so are not in it. `device` is as for `GraphBuilder`.
    """
    document = serialise.to_dict(graph, device)
    serialise.from_dict(document, device)
    data = (json.dumps(document, indent=1, allow_nan=False) + "\n").encode()
    if len(data) > MAX_BYTES:
        raise ValueError(
            f"{path}: a graph file holds at most {MAX_BYTES:,} bytes, and this needs "
            f"{len(data):,}. Save its parts separately."
        )
    with write_atomically(path) as file:
        file.write(data)


def load_graph(path: str | Path, device: Device | None = None) -> Graph:
    """Reads a saved graph, which runs no code. A bad file is a `ValueError` with its cause."""
    document = read_json(path, limit=MAX_BYTES)
    try:
        return serialise.from_dict(document, device)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
