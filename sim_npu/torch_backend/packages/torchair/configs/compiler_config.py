"""The settings of `torchair`. Most choose among passes, which change no result."""

from npugraph_ex.configs._settings import OFF, ON, CompilerSettings, Fixed, Setting

_KNOWN = {
    "mode": Setting("max-autotune", "max-autotune", "reduce-overhead"),
    "debug": {
        "run_eagerly": OFF,
        "aclgraph": {
            "disable_reinplace_inplaceable_ops_pass": OFF,
            "disable_reinplace_input_mutated_ops_pass": OFF,
            "disable_mempool_reuse_in_same_fx": OFF,
            "enable_output_clone": OFF,
            "clone_input": ON,
        },
        **{name: {"type": Fixed(None)} for name in ("graph_dump", "data_dump", "fx_summary")},
    },
    "experimental_config": {
        **dict.fromkeys(("enable_view_optimize", "remove_noop_ops", "pattern_fusion_pass"), ON),
        "tiling_schedule_optimize": OFF,
        "topology_sorting_strategy": Setting("DFS", "BFS", "DFS", "RDFS", "StableRDFS"),
        "keep_inference_input_mutations": ON,
        "enable_ref_data": OFF,
        "frozen_parameter": OFF,
        "aclgraph": {
            "_aclnn_static_shape_kernel": OFF,
            "_aclnn_static_shape_kernel_sym_value_range": Setting(None),
        },
    },
    "inference_config": {"dynamic_gears_merge_policy": Setting("zip", "zip", "product")},
    "dump_config": {"enable_dump": Fixed(False)},
    "fusion_config": {"fusion_switch_file": Fixed(None)},
}


class CompilerConfig(CompilerSettings):
    def __init__(self) -> None:
        super().__init__("torchair.CompilerConfig", _KNOWN)

    def _captures(self) -> bool:
        return self.mode == "reduce-overhead" and not self.debug.run_eagerly

    def _freezes(self) -> bool:
        return self.experimental_config.frozen_parameter and not self.debug.run_eagerly
