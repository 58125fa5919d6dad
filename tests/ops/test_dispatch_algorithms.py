"""The limits of dispatch and combine that depend on `comm_alg`."""

from sim_npu import ops
from tests.ops.limits import A3, Limits, f16, i32

limits = Limits()
LAYERED, V2 = {"algorithm": "hierarchy"}, {"algorithm": "fullmesh_v2"} | A3


@limits(
    ("algorithm", "fullmesh", "fullmesh_v2", "moe-distribute.a2-algorithm"),
    ("algorithm", "fullmesh_v1", "fullmesh", "moe-distribute.a3-algorithm", A3),
    ("tokens", 512, 513, "moe-distribute.a2-tokens", LAYERED),
    ("tokens", 256, 257, "moe-distribute.a2-tokens", {"algorithm": "fullmesh"}),
    ("width", 10240, 10272, "moe-distribute.a2-width", LAYERED),
    ("experts", 512, 528, "moe-distribute.experts", LAYERED),
    ("tokens", 256, 257, "moe-distribute.a3-tokens", LAYERED | A3),
    ("tokens", 256, 257, "moe-distribute.a3-tokens", V2),
    ("tokens", 512, 513, "moe-distribute.a3-tokens", {"algorithm": "fullmesh_v1"} | A3),
    ("choices", 12, 13, "moe-distribute.a3-choices", V2),
    ("choices", 16, 17, "moe-distribute.choices", LAYERED | A3),
)
def dispatch(algorithm="", experts=32, tokens=5, choices=2, width=1024):
    params = ops.MoeDistributeDispatch(
        ep_world_size=16, moe_expert_num=experts, buffer_bytes=2**32, comm_alg=algorithm
    )
    return params, [f16(16 * tokens, width), i32(16 * tokens, choices)]


test_limit = limits.as_test()
