"""Autotuning that times nothing: it takes the first configuration that the compiler accepts."""

import functools
import math
import threading
import weakref
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner

from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.triton import options

_ACCEPTED, _DOUBTFUL, _PASSED_OVER = 0.0, 1.0, math.inf
"""What stands for a configuration's time. Triton takes the first that has the least."""
_ADVICE = (
    *("auto_profile_dir", "dual_reduction", "hints", "low_dims"),
    *("persistent_reduction", "split_params", "tiling_params"),
)


class _Tuned(backend.State):
    def __init__(self) -> None:
        self.tuners: weakref.WeakSet[Autotuner] = weakref.WeakSet()

    def retire(self) -> None:
        """The next device may have another chip."""
        for tuner in self.tuners:
            tuner.cache.clear()


class _Search(threading.local):
    """One launch's search. Upstream keeps its arguments on the tuner, where threads share them."""

    arguments: dict[str, Any] | None = None
    over = False


def _search(tuner: Autotuner) -> _Search:
    return vars(tuner).get("search") or vars(tuner).setdefault("search", _Search())


def _start(tuner: Autotuner, arguments: dict[str, Any] | None) -> None:
    search = _search(tuner)
    search.arguments, search.over = arguments, False


def _bench(tuner: Autotuner, /, *args: Any, config: triton.Config, **keywords: Any) -> list[float]:
    """If every configuration is passed over, the first is launched, and raises its error."""
    if conflicts := keywords.keys() & config.kwargs.keys():
        raise ValueError(f"Conflicting meta-parameters: {', '.join(sorted(conflicts))}.")
    backend.state(_Tuned).tuners.add(tuner)
    if (search := _search(tuner)).over:
        return [_PASSED_OVER] * 3
    try:
        kernel = tuner.fn.run(*args, **keywords | config.all_kwargs() | {"warmup": True})
        if isinstance(kernel, triton.FutureKernel):
            kernel = kernel.result()
        search.over = kernel is None or not kernel.check(backend.first())
    except (LaunchError, CompileTimeAssertionFailure):
        return [_PASSED_OVER] * 3
    return [_ACCEPTED if search.over else _DOUBTFUL] * 3


_upstream_config, _upstream_autotune = triton.Config.__init__, triton.autotune


@functools.wraps(_upstream_config)
def _config(config: triton.Config, kwargs: dict[str, Any], *args: Any, **keywords: Any) -> None:
    """Triton-Ascend's takes the compiler's options too."""
    own = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
    more = {x: keywords.pop(x) for x in [*keywords] if options.is_option(x) and x not in own}
    _upstream_config(config, kwargs | more if more else kwargs, *args, **keywords)


class AutoTilingTuner(Autotuner):
    """One without configurations, for which the device would make some up."""

    def run(self, *args: Any, **keywords: Any) -> Any:
        try:
            return super().run(*args, **keywords)
        except TypeError as error:
            if not str(error).startswith("dynamic_func() missing"):  # That is Triton's binder.
                raise
            raise UnsupportedError(
                f"triton.autotune: choosing the block sizes of {self.base_fn.__name__} is not "
                f"modelled ({str(error).partition(' ')[2]}). List some in `configs`."
            ) from None


@functools.wraps(_upstream_autotune)
def autotune(configs: list[triton.Config], key: Any, *args: Any, **keywords: Any) -> Any:
    """Triton-Ascend's may have a name for each axis in its key, and advice on tiling."""
    names = list(key.values()) if isinstance(key, dict) else key
    known = {name: value for name, value in keywords.items() if name not in _ADVICE}

    def decorate(kernel: Any) -> Autotuner:
        tuner = _upstream_autotune(configs, [], *args, **known)(kernel)
        tuner.keys = names  # Only the latest upstream refuses one that is no parameter.
        if not configs:
            tuner.__class__ = AutoTilingTuner
        return tuner

    return decorate


def install() -> None:
    Autotuner.nargs = property(lambda tuner: _search(tuner).arguments, _start)
    Autotuner._bench = _bench
    Autotuner.check_disk_cache = lambda tuner, key, configs, choose: choose()
    triton.Config.__init__ = _config
    triton.autotune = triton.runtime.autotune = autotune
    private.untraced(Autotuner.run)
