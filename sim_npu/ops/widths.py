"""DeepSeek's widths, which the device's fused operators have built in."""

LATENT, ROPE, PLAIN, QUERY_RANK = 512, 64, 128, 1536
COMPRESSED, HEAD = LATENT + ROPE + QUERY_RANK, PLAIN + ROPE
FIXED_HIDDEN, FIXED_EPSILON = 7168, 1e-6
"""Those of MlaPreprocess's fixed route, which can use no others."""
