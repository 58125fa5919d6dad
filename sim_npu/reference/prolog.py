"""ACL's fused steps before attention: norm, rotation and the write to the cache."""

from collections.abc import Mapping

import numpy as np

from ._layout import lanes
from .matmul import transpose_batch_matmul
from .norm import rms_norm
from .quant import dynamic_quant
from .rope import interleave_rope


def kv_rms_norm_rope(
    inputs: Mapping[str, np.ndarray], epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows meant for the RoPE cache and for the latent cache, not yet quantised."""
    kv, gamma, cos, sin = (inputs[name] for name in ("kv", "gamma", "cos", "sin"))
    normed, _ = rms_norm(kv[..., : gamma.size], gamma, epsilon)
    if "v" not in inputs:
        return interleave_rope(kv[..., gamma.size :], cos, sin), normed
    normed[..., :64] = interleave_rope(normed[..., :64], cos, sin)
    return normed, inputs["v"].astype(float)


def store(
    cache: np.ndarray, rows: np.ndarray, index: np.ndarray, mode: str, scale: np.ndarray | None
) -> np.ndarray:
    """`cache` after `rows [b, 1, s, D]` are written one by one, in a mode such as `PA_BLK_NZ`."""
    result, size, strip = cache.astype(float), cache.shape[1], lanes(cache)
    if scale is not None:
        rows = np.rint(rows * scale.astype(float)).clip(-128, 127)
    index = index.reshape(len(rows), -1)
    for request, _, token in np.ndindex(rows.shape[:3]):
        values = rows[request, 0, token]
        entry = index[request, token // size if "BLK" in mode else token]
        page, row = entry // size, (token if "BLK" in mode else entry) % size
        if entry == -1:
            continue
        if mode == "NORM":
            result[request, 0, entry] = values
        elif mode.endswith("NZ"):
            result[page].reshape(-1, size, strip)[:, row] = values.reshape(-1, strip)
        else:
            result[page, row, 0] = values
    return result


def mla_prolog(
    inputs: Mapping[str, np.ndarray], mode: str, epsilon_cq: float, epsilon_ckv: float
) -> list[np.ndarray]:
    """The query, its RoPE part, both caches and the query's scale, from dequantised operands."""
    *lead, hidden = inputs["tokenX"].shape
    x = inputs["tokenX"].reshape(-1, hidden) * inputs["dequantScaleX"].astype(float)
    cos, sin = (inputs[name].reshape(len(x), 1, -1) for name in ("ropeCos", "ropeSin"))
    factor = inputs["quantScaleCkv"][0, :1].astype(float)

    def weight(name: str) -> np.ndarray:
        return inputs[f"weight{name}"] * inputs[f"dequantScaleW{name}"].astype(float)

    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(cos.dtype).astype(float)

    normed, _ = rms_norm(x @ weight("Dq"), inputs["rmsnormGammaCq"], epsilon_cq)
    steps, step = dynamic_quant(normed * inputs.get("smoothScalesCq", 1))
    heads = ((steps * step[:, None]) @ weight("UqQr")).reshape(len(x), len(inputs["weightUk"]), -1)
    absorbed = transpose_batch_matmul(rounded(heads[..., :-64]), inputs["weightUk"], (1, 0, 2), 1)
    query, scale = dynamic_quant(rounded(absorbed))
    scale = scale[..., None]
    query_rope = rounded(interleave_rope(heads[..., -64:], cos, sin)) * factor
    query_rope /= np.where(scale == 0, 1, scale)

    kv = {"kv": (x @ weight("DkvKr"))[:, None], "gamma": inputs["rmsnormGammaCkv"]}
    key, latent = kv_rms_norm_rope(kv | {"cos": cos, "sin": sin}, epsilon_ckv)
    return [
        query.reshape(*lead, *query.shape[1:]),
        query_rope.reshape(*lead, *query_rope.shape[1:]),
        store(inputs["kvCache"], latent[:, None], inputs["cacheIndex"], mode, factor),
        store(inputs["krCache"], key[:, None], inputs["cacheIndex"], mode, None),
        scale,
    ]
