"""Low-rank adapters (LoRA): products in which each row chooses its own matrix."""
