"""Linear attention."""

from sim_npu.torch_backend import absent

causal_conv1d_fn = absent.function(f"{__name__}.causal_conv1d_fn")
causal_conv1d_update = absent.function(f"{__name__}.causal_conv1d_update")
chunk_gated_delta_rule_fwd = absent.function(f"{__name__}.chunk_gated_delta_rule_fwd")
chunk_kda_fwd = absent.function(f"{__name__}.chunk_kda_fwd")
recurrent_gated_delta_rule = absent.function(f"{__name__}.recurrent_gated_delta_rule")
recurrent_kda = absent.function(f"{__name__}.recurrent_kda")
