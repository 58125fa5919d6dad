"""What a sequence keeps on one device: keys, values and states."""

from sim_npu.serving.sizing.deployment import Deployment, Stage, share
from sim_npu.serving.sizing.parts import Compressed, Delta, Grouped, Latent, Mixer


def _layer_bytes(d: Deployment, mixer: Mixer) -> int:
    slots = share(d.context_len, d.block_size) * d.block_size
    match mixer:
        case Grouped() as m:
            return slots * 4 * d.split(m.kv_heads) * m.width
        case Latent() as m:
            latent = m.rank * (1 if d.cache_mode == "int8_nzcache" else 2)
            return slots * (latent + 2 * m.rope + (2 * m.indexer.width if m.indexer else 0))
        case Compressed() as m:
            return 2 * m.width * (m.window + (m.ratio and slots // m.ratio))
        case Delta() as m:
            return 4 * d.split(m.heads) * m.key_width * m.width


def cache_bytes(d: Deployment, stage: Stage) -> int:
    """Of one sequence."""
    return sum(_layer_bytes(d, layer.mixer) for _, layer in stage)
