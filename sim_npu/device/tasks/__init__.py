"""The one contract for all work on a device, and the clocks that order it."""
