"""Profiling that a daemon or a watched file starts. Clients import these without calling them."""

from sim_npu.torch_backend import absent

_INSTEAD = "Use torch_npu.profiler.profile, or sim-npu's --trace."
init = absent.function(f"{__name__}.init", _INSTEAD)
start = absent.function(f"{__name__}.start", _INSTEAD)
step = absent.function(f"{__name__}.step", _INSTEAD)
