"""Copies by bare address, and what must be known of the host's memory to check them."""
