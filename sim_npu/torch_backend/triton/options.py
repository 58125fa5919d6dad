"""The keywords of a launch that name no parameter, and so are options for the compiler."""

import difflib
from types import SimpleNamespace
from typing import Any

from triton.runtime.jit import JITFunction

from sim_npu.torch_backend.triton import dialect

_UNSET = """
    compile_mode disable_auto_inject_block_sync disable_tightly_coupled_buffer_reuse
    enable_auto_bind_sub_block enable_graph_optimize enable_hivm_auto_cv_balance enable_linearize
    enable_mask_fallback_conversion enable_nd2nz_on_vector enable_sync_block_lock extern_libs
    force_simt_only fpsan_homomorphic_casts has_auto_blockify_blacklist_op inject_barrier_all
    inject_block_all instrumentation_mode ir_override limit_auto_multi_buffer_of_local_buffer
    limit_auto_multi_buffer_only_for_local_buffer maxnreg optimize_dynamic_offset
    set_workspace_multibuffer stream sync_solver tile_mix_cube_loop tile_mix_vector_loop unit_flag
"""
DEFAULTS: dict[str, Any] = dict.fromkeys(_UNSET.split()) | {
    "auto_blockify_size": 1,
    "debug": False,
    "enable_fp_fusion": True,
    "launch_cooperative_grid": False,
    "multibuffer": True,
    "num_ctas": 1,
    "num_stages": 2,
    "num_warps": 4,
}
"""Of these, only `debug`, `multibuffer` and `stream` change anything here."""
_FAMILIES = (
    *("auto_", "disable_", "enable_", "force_simt_", "inject_"),
    *("limit_auto_", "set_workspace_", "tile_mix_"),
)
"""Each release of Triton-Ascend adds options that start like this."""

_upstream_pack_args = JITFunction._pack_args


def is_option(name: str) -> bool:
    return name in DEFAULTS or name in dialect.OPTIONS or name.startswith(_FAMILIES)


def parse(keywords: dict[str, Any]) -> SimpleNamespace:
    given = {name: value for name, value in keywords.items() if is_option(name)}
    return SimpleNamespace(**dialect.OPTIONS | DEFAULTS | given)


def _pack_args(
    kernel: JITFunction, compiler: Any, keywords: dict[str, Any], *rest: Any
) -> tuple[Any, ...]:
    """Keeps parameters out of the options, and lets `stream` in, which upstream refuses."""
    given = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
    stream = given.pop("stream", None)
    try:
        options, *packed = _upstream_pack_args(kernel, compiler, given, *rest)
    except KeyError as error:
        for name in given:
            if not is_option(name):
                error.add_note(_hint(kernel, name))
        raise
    options.stream = stream
    return options, *packed


def _hint(kernel: JITFunction, keyword: str) -> str:
    known = {name.lower(): name for name in (*DEFAULTS, *kernel.arg_names)}
    near = difflib.get_close_matches(keyword.lower(), known, 1)
    fix = f"Did you mean {known[near[0]]}?" if near else "Leave it out."
    return f"{keyword} is no parameter of {kernel.__name__} and no option of the compiler. {fix}"


def install() -> None:
    JITFunction._pack_args = _pack_args
