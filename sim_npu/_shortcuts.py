"""Work that is spared where that changes no result and no finding. Tests turn each off."""

shared_pools = True
"""Captured tensors lie in their pool's memory, and not each in its own."""
flat_replays = True
"""A stretch of a replay is checked for lifetimes and races once, and not at each task."""
remembered = True
"""Rehearsals, views and plans are kept for the next call like the last."""
equal_rows = True
"""A run of equal rows is computed once."""
