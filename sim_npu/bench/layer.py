"""The workload that launches a whole attention layer as one graph."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from sim_npu.bench.harness import Bench, Launcher, Workload
from sim_npu.bench.report import Measurement
from sim_npu.bench.timing import Contender
from sim_npu.graph.nodes import View
from sim_npu.ops.define.protocol import Arrays
from sim_npu.runtime import Operation
from sim_npu.serving import DeepseekAttention
from sim_npu.tensor import Tensor, TensorDesc

_V2_LITE = DeepseekAttention(head_num=16, hidden_size=2048)
_BATCH, _CACHED = 8, 2048
_AGREEMENT = 0.03
"""The relative error that bfloat16 activations stay well under, and any other layer far exceeds."""


def nodes_singly(params: DeepseekAttention, launcher: Launcher) -> Contender:
    """The graph's nodes, each through an `Operation` of its own."""
    graph, device = params.graph(), launcher.op.device
    operations = [Operation(node.operator, device) for node in graph.nodes]

    def run() -> Tensor:
        tensors = dict(zip(graph.input_names, launcher.tensors, strict=True))
        for node, operation in zip(graph.nodes, operations, strict=True):
            inputs = (_viewed(tensors[v.tensor], v) if v else Tensor() for v in node.inputs)
            tensors.update(zip(node.outputs, operation(*inputs), strict=True))
        device.synchronize()
        return tensors[graph.outputs[0]]

    return run


def _viewed(tensor: Tensor, view: View) -> Tensor:
    if view.reshape is None:
        return tensor
    return Tensor(TensorDesc(tensor.desc.dtype, tuple(view.reshape(tensor.shape))), tensor.buffer)


def transformers_layer(p: DeepseekAttention, inputs: Arrays) -> Callable[[], np.ndarray]:
    """`DeepseekV3Attention` in float32 with its own cache, on our weights and cached tokens.

    The sequences must be equally long, and the layer have a full query and the default scale.
    """
    import torch
    from transformers import DynamicCache
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

    settings: dict[str, Any] = {
        "hidden_size": p.hidden_size,
        "num_attention_heads": p.head_num,
        "num_key_value_heads": p.head_num,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attn_implementation": "sdpa",
    }
    module = modeling.DeepseekV3Attention(modeling.DeepseekV3Config(**settings), 0).eval()
    given = {name: torch.from_numpy(array.astype(np.float32)) for name, array in inputs.items()}
    key, query = given["down"].tensor_split([module.kv_a_proj_with_mqa.out_features])
    weights = {
        "q_proj": query,
        "kv_a_proj_with_mqa": key,
        "kv_a_layernorm": given["latentGain"],
        "kv_b_proj": torch.cat([given["keyUp"], given["valueUp"]], 1).flatten(0, 1),
        "o_proj": given["outputWeight"],
    }
    module.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    table, cached = given["blockTables"].long(), int(inputs["contextLens"][0]) - 1
    latent, rope = (
        given[name][table].flatten(1, 3)[:, None, :cached] for name in ("kvCache", "kvCacheRope")
    )
    cache = DynamicCache()
    cache.update(latent, rope, 0)
    hidden, cos, sin = (given[name][:, None] for name in ("hidden", "cos", "sin"))

    @torch.inference_mode()
    def run() -> np.ndarray:
        output = module(hidden, (cos, sin), None, cache)[0]
        cache.crop(-1)
        return output[:, 0].numpy()

    return run


def _layer(bench: Bench) -> Measurement:
    ours = bench.launcher(_V2_LITE, lengths=[_CACHED + 1] * _BATCH)
    peers = {}
    if bench.peers and importlib.util.find_spec("transformers"):
        peers["transformers"] = transformers_layer(_V2_LITE, ours.inputs)
    singly = {"nodes singly": (nodes_singly(_V2_LITE, ours), 1.0)}
    return bench.race(ours, peers, least=5.0, error=_AGREEMENT, within=singly)


WORKLOADS = (Workload("layer", "a DeepSeek-V2-Lite attention layer, 8 x 2048 tokens", _layer),)
