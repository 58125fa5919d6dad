"""The questions for a real device, and the comparison of its answers with the simulator's."""
