"""Linear attention: the gated delta rule, and the short convolution that comes before it."""
