import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels.core import programs
from sim_npu.kernels.core.programs import by_platform, jit
from tests.cards import as_on_a_card, on_the_host

UNKNOWN = {"xla_cpu_no_such_option": True}


def routed(traced):
    def route(name, function):
        return lambda x: traced.append(name) or function(x)

    inner = jax.jit(lambda x: by_platform(route("host", jnp.sin), route("card", jnp.cos), x))
    return jit(lambda x: inner(x))


@on_the_host
def test_an_eager_call_traces_only_its_platforms_route_and_never_reuses_the_others():
    kernel = routed(traced := [])
    assert (kernel(0.0), traced) == (0, ["host"])
    with as_on_a_card():
        assert kernel(0.0) == 1
    assert (kernel(0.0), traced) == (0, ["host", "card"])


@pytest.mark.parametrize(("platform", "kept"), [("cpu", "sine"), ("cuda", "cosine")])
def test_inside_a_users_jit_the_platform_that_is_lowered_for_decides(platform, kept):
    kernel = routed([])
    kernel(0.0)
    exported = jax.export.export(jax.jit(kernel), platforms=[platform])(0.0)
    assert re.findall(r"stablehlo\.(\w*sine)", exported.mlir_module()) == [kept]


@on_the_host
def test_options_reach_xla_only_for_a_whole_program():
    square = jit(lambda x: x * x, UNKNOWN)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        square(3.0)
    assert (jax.jit(square)(3.0), jax.grad(square)(3.0)) == (9, 6)
    np.testing.assert_array_equal(jax.vmap(square)(np.arange(3)), [0, 1, 4])


def test_the_users_flags_win(monkeypatch):
    jax.devices()  # XLA reads the variable as it starts.
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_no_such_option=false")
    square = jit(lambda x: x * x, UNKNOWN)
    monkeypatch.undo()
    assert square(3.0) == 9


def test_dispatch_is_made_inline_only_on_request_and_unless_the_user_objects():
    program = """if True:
        import os, jax
        from sim_npu.kernels.core.threads import dispatch_inline

        name = "jax_cpu_enable_async_dispatch"
        assert jax.config.read(name)
        dispatch_inline()
        assert not jax.config.read(name) and not jax._src.xla_bridge._backends
        jax.config.update(name, True)
        dispatch_inline()
        assert jax.config.read(name)
        os.environ[name.upper()] = "True"
        dispatch_inline.__wrapped__()
        assert jax.config.read(name)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_jax_remembers_of_shapes_is_dropped_after_about_a_hundred_sizes(monkeypatch):
    swept, double = [], jit(lambda x: 2 * x)
    monkeypatch.setattr(programs, "_drops", itertools.count(1))
    monkeypatch.setattr(jax, "clear_caches", lambda: swept.append(size))
    for size in range(200):
        programs.make_room(double, (size,))
    assert swept == [96, 192]
