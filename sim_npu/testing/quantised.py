"""What quantising costs: the error of a launch against the values that its inputs stand for."""

from dataclasses import replace
from typing import Any

import numpy as np

from sim_npu.device import Device
from sim_npu.ops import Operator
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.tensor import cache_to_nz
from sim_npu.testing.inputs import launch, make_inputs, reference


def _int8(values: np.ndarray, axes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric codes, and the step that makes the largest magnitude 127."""
    wide = np.nan_to_num(values.astype(np.float32))
    step = np.maximum(np.abs(wide).max(axes, keepdims=True), 1e-30) / np.float32(127)
    return np.round(wide / step).astype(np.int8), step.ravel()


def quantisation_error(params: Operator, device: Device, **generated: Any) -> float | None:
    """The root-mean-square error as a share of the output's own, if this is MLA in int8.

    Inputs are generated as `make_inputs` would for a half cache. The cache is then quantised with
    one step, and the queries with one for each head.
    """
    if not isinstance(params, MultiLatentAttention) or not params.mode.int8:
        return None
    plain = replace(params, cache_mode="krope_ctkv")
    exact = make_inputs(plain, **generated)
    (query, query_step), (cache, step) = _int8(exact["query"], (0, 2)), _int8(exact["kvCache"])
    inputs = exact | {"query": query, "kvCache": cache_to_nz(cache)}
    inputs["kvCacheRope"] = cache_to_nz(exact["kvCacheRope"])
    inputs |= {"qkDescale": query_step * step, "pvDescale": step.repeat(len(query_step))}
    got, want = launch(params, inputs, device)[0].astype(float), reference(plain, exact)[0]
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
