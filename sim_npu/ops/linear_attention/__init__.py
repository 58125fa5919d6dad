"""Linear attention: causal convolutions and the gated delta rule, over pools of states."""
