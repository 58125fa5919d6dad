"""The Hopper kernel on a real card."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sim_npu.kernels.attention import backends
from sim_npu.kernels.core.platforms import is_hopper
from tests.kernels.attention.hopper import TOLERANCES, Problem, decode

pytestmark = pytest.mark.skipif(not is_hopper(), reason="It needs a Hopper GPU.")

EDGES = [0, 1, 63, 64, 65, 129, 9000, 0, 700, 128, 2]
MANY = np.random.default_rng(0).integers(0, 300, 300).tolist()
CASES = [
    *itertools.product(TOLERANCES, (8, 16, 32, 64, 128), (1, 2, 3, 4), [EDGES]),
    ("bfloat16", 12, 3, EDGES, 256, 64),
    ("float16", 1, 1, EDGES, 128, 256),
    ("bfloat16", 100, 1, EDGES, 128, 192),
    ("bfloat16", 16, 1, [70001]),
    ("float16", 128, 1, [40000]),
    ("bfloat16", 128, 1, [0]),
    ("bfloat16", 16, 1, MANY),
    ("float16", 128, 2, MANY),
]
LIMITS = [("float16", 8, 16, EDGES), ("bfloat16", 8, 1, [1, 70] * 4096, 128, 64)]


def name(case):
    return "-".join(str(len(x) if isinstance(x, list) else x) for x in case)


@pytest.mark.parametrize("case", CASES + LIMITS, ids=name)
def test_it_matches_float64_with_the_same_bits_every_time(case):
    problem = Problem(*case)
    arguments = jax.device_put(problem.arguments)
    with backends.using("pallas") as names:
        first, *again = jax.device_get([decode(*arguments) for _ in range(5)])
    assert names == {"pallas"}
    problem.check(*first)
    assert all(x.tobytes() == y.tobytes() for run in again for x, y in zip(run, first, strict=True))


@pytest.mark.parametrize("heads", [16, 128])
def test_a_sequence_that_leaves_its_table_or_the_pool_gets_nan(heads):
    problem = Problem("bfloat16", heads, 2, [300, 9000, 40, 9000, 700, 0])
    problem.table[0, 2], problem.table[1, 30], problem.table[2, 0] = -1, 2**31 - 1, 10**4
    problem.table[3], problem.seen[3], problem.seen[5] = problem.table[3, 0], 2**31 - 1, -(2**31)
    problem.spoil(slice(4))
    problem.check(*decode(*problem.arguments, backend="pallas"))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="There it must be asked for.")
def test_it_is_the_default_but_not_for_arrays_on_the_host():
    problem = Problem("bfloat16", 16, 1, [130, 5])
    assert "mosaic_gpu" in jax.jit(decode).lower(*problem.arguments).as_text()
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        problem.check(*decode(*jax.device_put(problem.arguments, device)))


def test_pages_beyond_four_gigabytes_are_found():
    problem, skipped = Problem("bfloat16", 128, 1, [700, 5]), 40_000
    q, q_rope, *pools, table, seen = problem.arguments
    pools = (jnp.pad(pool, [(skipped, 0), (0, 0), (0, 0), (0, 0)]) for pool in pools)
    problem.check(*decode(q, q_rope, *pools, table + skipped, seen, backend="pallas"))


def test_a_call_waits_for_the_one_whose_output_it_takes():
    """Its kernels are launched while the earlier ones still run."""
    q, *others = jax.device_put(Problem("bfloat16", 64, 1, EDGES).arguments)

    def chain(wait, q):
        for _ in range(8):
            q = wait(decode(q, *others, backend="pallas")[0])
        return q

    wanted = chain(jax.block_until_ready, q)
    for run in (partial(chain, lambda x: x), jax.jit(partial(chain, lambda x: x))):
        np.testing.assert_array_equal(run(q), wanted)


def test_a_scan_over_layers_stacks_whole_outputs():
    """The first sequence is cut and joined, and the second is not."""
    problem = Problem("bfloat16", 16, 1, [130, 5])
    *floats, table, seen = problem.arguments
    layers = [np.stack([0 * x, x]) for x in floats]
    out, lse = jax.lax.map(lambda own: decode(*own, table, seen, backend="pallas"), layers)
    problem.check(out[1], lse[1])


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="It has no rule for `vmap` there.")
def test_it_works_under_vmap_grad_and_x64():
    problem = Problem("float16", 16, 1, [130, 5])
    q, *others = problem.arguments
    with jax.enable_x64(True):
        out, lse = jax.vmap(lambda q: decode(q, *others, backend="pallas"))(np.stack([0 * q, q]))
    problem.check(out[1], lse[1])

    def gradient(backend):
        return jax.grad(lambda q: decode(q, *others, backend=backend)[0].astype("float32").sum())(q)

    np.testing.assert_allclose(gradient("pallas"), gradient("xla"), rtol=2**-7, atol=2**-7)
