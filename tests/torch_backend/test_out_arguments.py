"""Results that land in the caller's tensors: values, and what counts as written."""

import pytest

from tests.helpers import found

torch = pytest.importorskip("torch")


def unwritten(size, dtype=torch.int64):
    return torch.empty(size, dtype=dtype, device="npu")


def test_every_out_gets_its_result_when_one_must_grow():
    values, order = unwritten(3, torch.float32), unwritten(1)
    with pytest.warns(UserWarning, match="resized"):
        torch.sort(torch.tensor([2.0, 0.0, 1.0]).npu(), out=(values, order))
    assert (values.tolist(), order.tolist()) == ([0, 1, 2], [1, 2, 0])


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_that_outgrows_its_storage_keeps_the_marks_of_the_rest():
    table, written, garbage = torch.arange(8).npu(), torch.arange(8).npu(), unwritten(8)
    for whole in (written, garbage):
        torch.add(table[:4], 0, out=whole[6:])
    assert table[written].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    with found("memory.poisoned-index"):
        table[garbage[:6]]


def test_a_clean_tensor_that_is_updated_from_poison_is_poison():
    table = torch.arange(8).npu()
    bounded = torch.ones(8).long().npu().clamp_(max=unwritten(8))
    mask = torch.zeros(8).bool().npu().bitwise_or_(unwritten(8, torch.bool))
    both = torch.ones(8).bool().npu().logical_and_(unwritten(8) > 0)
    product = torch.ones(8).long().npu().mul_(unwritten(8) + 1)
    assert table[torch.zeros(8).long().npu().mul_(unwritten(8))].tolist() == [0] * 8
    for index in (bounded, mask, both, product):
        with found("memory.poisoned-index"):
            table[index]


def test_a_masked_fill_may_look_at_padding_and_a_masked_read_may_not():
    x = unwritten((2, 2), torch.float32)
    x[0] = torch.tensor([-1.0, 3.0])
    x[x < 0] = 0
    assert x[0].tolist() == [0, 3]
    with found("memory.poisoned-index"):
        x[x < 0]
