"""MlaProlog, behind `cann_ops_transformer.mla_prolog`."""

from dataclasses import replace

from sim_npu.ops.cache import prolog_calls
from sim_npu.ops.cache.prolog_v3 import MlaPrologV3
from sim_npu.ops.define import Require, Rules, Tensors, register


@register
class MlaProlog(MlaPrologV3):
    """MlaPrologV3 for any number of heads up to 128, whose rotation may be left out.

    Without ropeSin and ropeCos, the 64 RoPE channels reach queryRope and the cache unrotated and
    in their own order. cacheIndex may also be int32.
    """

    head_rule = Require("head-count", "heads <= 128", "Split the heads over more devices.")
    prefix, torch = "mla-prolog", prolog_calls.V4

    @property
    def inputs(self) -> Tensors:
        inputs = dict(super().inputs)
        for name in ("ropeSin", "ropeCos") if self.rope_dim else ():
            inputs[name] = replace(inputs[name], optional=True)
        if "cacheIndex" in inputs:
            inputs["cacheIndex"] = replace(inputs["cacheIndex"], dtype=("int64", "int32"))
        return inputs

    @property
    def rules(self) -> Rules:
        tables = Require("tables", "(not ropeSin) == (not ropeCos)", "Pass both or neither.")
        return [*super().rules, *[tables] * bool(self.rope_dim)]
