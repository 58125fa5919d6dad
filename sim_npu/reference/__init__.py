"""What each operator should compute, in float64 NumPy that shares no code with the kernels."""
