"""From Triton's IR to machine code that checks every access. It needs neither Triton nor torch."""
