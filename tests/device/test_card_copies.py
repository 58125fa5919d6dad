"""Copies that begin and end on a card are made there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sim_npu as npu
from sim_npu.tensor.shadow import Mark
from tests.cards import as_on_a_card, downloads

EVERY_BF16 = np.arange(1 << 16, dtype=np.uint16).reshape(2, -1).view(jnp.bfloat16)


@pytest.fixture
def card():
    with as_on_a_card():
        yield npu.Device(sanitize="strict")


@pytest.mark.parametrize("values", [EVERY_BF16, np.arange(3) > 0], ids=["bf16", "bool"])
def test_an_array_goes_in_across_and_out_with_its_bits(card, values):
    given = jnp.asarray(values)
    with downloads() as seen:
        source = card.tensor(given)
        given.delete()
        card.copy(target := card.empty(source.desc), source)
        result = target.jax()
    assert not seen
    for tensor in (source, target):
        card.copy(tensor, np.zeros(1, np.uint8))
    assert (result.dtype, result.shape) == (values.dtype, values.shape)
    assert np.asarray(result).tobytes() == values.tobytes()


def test_a_shorter_copy_leaves_the_rest_and_brings_its_poison(card):
    source, target = card.empty(npu.TensorDesc("int64", (2,))), card.tensor(jnp.arange(6))
    with downloads() as seen:
        card.copy(source, card.tensor(jnp.array([7, 8])))
        card.copy(target, source)
    assert not seen
    assert target.numpy().tolist() == [7, 8, -1, -1, 4, 5]
    assert np.flatnonzero(target.buffer.shadow.read(4, np.arange(6)) & Mark.POISON).tolist() == [
        2,
        3,
    ]


def test_a_copy_of_what_the_host_wrote_stays_known_to_it(card):
    source = card.tensor([3, 4])
    card.copy(target := card.empty(source.desc), source)
    with downloads() as seen:
        assert target.numpy().tolist() == [3, 4]
    assert not seen


def test_jax_waits_for_a_copy_that_is_queued(card):
    target = card.zeros(npu.TensorDesc("int32", (2,)))
    card.copy(target, card.tensor(jnp.array([5, 6])), stream=card.default_stream)
    assert target.jax().tolist() == [5, 6]


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_jax_inside_a_jit_gives_a_constant_and_spares_the_tensor(card, kind):
    tensor = card.tensor(kind(np.int32([5, 6])))
    add = jax.jit(lambda x: x + tensor.jax())
    assert add(1).tolist() == [6, 7]
    card.copy(tensor, card.tensor(jnp.array([0])))
    assert (tensor.numpy().tolist(), add(2).tolist()) == ([0, 6], [7, 8])
