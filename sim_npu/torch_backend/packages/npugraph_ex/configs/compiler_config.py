"""The settings of `npugraph_ex`. Most choose among passes, which change no result."""

from collections.abc import Mapping
from typing import Any

from npugraph_ex.configs._settings import OFF, ON, CompilerSettings, Setting, Settings

_KNOWN = {
    **dict.fromkeys(("force_eager", "static_kernel_compile", "super_kernel_optimize"), OFF),
    **dict.fromkeys(("inplace_pass", "input_inplace_pass", "pattern_fusion_pass"), ON),
    **dict.fromkeys(("remove_noop_ops", "remove_cat_ops", "reuse_graph_pool_in_same_fx"), ON),
    "clone_input": ON,
    **dict.fromkeys(("clone_output", "disable_static_kernel_compile_cache"), OFF),
    "frozen_parameter": OFF,
    "_vllm_aclnn_static_kernel_sym_range": Setting(None),
}


class CompilerConfig(CompilerSettings):
    def __init__(self) -> None:
        super().__init__("npugraph_ex.CompilerConfig", _KNOWN)

    def _captures(self) -> bool:
        return not self.force_eager

    def _freezes(self) -> bool:
        return self.frozen_parameter and not self.force_eager


def _process_kwargs_options(config: Settings, kwargs: Mapping[str, Any]) -> None:
    for name, value in (kwargs.get("options") or {}).items():
        setattr(config, name, value)
