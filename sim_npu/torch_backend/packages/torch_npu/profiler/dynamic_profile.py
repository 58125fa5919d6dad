"""Clients import these without calling them."""

from sim_npu.torch_backend import absent

_INSTEAD = "Record a trace with sim-npu's --trace."
init = absent.function(f"{__name__}.init", _INSTEAD)
step = absent.function(f"{__name__}.step", _INSTEAD)
