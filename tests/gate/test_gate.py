import chex
import pytest
from helpers import mla, refused

import sim_npu as npu
from sim_npu.gate import Call, Signature, Slot, shapes
from sim_npu.gate.gate import check_descs


def descs(blocks=9, **changes):
    given = {
        "query": ("float16", (2, 16, 512)),
        "queryRope": ("float16", (2, 16, 64)),
        "kvCache": ("float16", (blocks, 128, 1, 512)),
        "kvCacheRope": ("float16", (blocks, 128, 1, 64)),
        "blockTables": ("int32", (2, 4)),
        "contextLens": ("int32", (2,)),
    }
    return [npu.TensorDesc(*fields) for fields in (given | changes).values()]


def test_a_message_names_operation_slot_expected_got_and_fix(device):
    with refused("TENSOR_DIM", "infer_shape") as caught:
        npu.Operation(mla(), device).infer_shape(descs(kvCache=("float16", (9, 128, 1, 576))))
    assert str(caught.value) == (
        "MultiLatentAttention input 2 (kvCache): expected [N, S, 1, C=512], got [9, 128, 1, 576]. "
        "Keep the latent in kvCache and the rotary part in kvCacheRope, block for block. "
        "[infer_shape: ERROR_INVALID_TENSOR_DIM, rule mla.cache-shape]"
    )


@pytest.mark.parametrize(
    ("changes", "status", "rule", "message"),
    [
        ({"query": ("float16", ())}, "TENSOR_DIM", "tensor.rank", "query"),
        ({"query": ("float16", (1,) * 9)}, "TENSOR_DIM", "tensor.rank", "1 to 8"),
        ({"query": ("float32", (0, 4))}, "TENSOR_SIZE", "tensor.size", "0 B"),
        ({"query": ("float32", (4,))}, "INI_MATCH", "tensor.dtype-format", "got float"),
        ({"query": (99, (4,))}, "TENSOR_SIZE", "tensor.size", "undefined"),
        ({"query": ("string", (4,))}, "INI_MATCH", "tensor.dtype-format", "got string"),
        ({"queryRope": ("bf16", (4,))}, "INI_MATCH", "tensor.dtype-format", "queryRope.*got bf16"),
        ({"contextLens": ("uint32", (2,))}, "INI_MATCH", "tensor.dtype-format", "int32"),
        ({"contextLens": ("int32", (2,), "nchw")}, "INI_MATCH", "tensor.dtype-format", "nchw"),
        ({"query": ("float16", (2, 8192))}, "DIM_NUM", "mla.ranks", "rank 3"),
        ({"kvCache": ("float16", (9, 64, 1, 512))}, "TENSOR_DIM", "mla.block-size", "128"),
    ],
)
@pytest.mark.parametrize("asserts", [True, False])
def test_checks_run_in_order_even_with_chex_switched_off(
    device, asserts, changes, status, rule, message
):
    op = npu.Operation(mla(), device)
    if not asserts:
        chex.disable_asserts()
    try:
        with refused(status, "infer_shape", rule, message):
            op.infer_shape(descs(**changes))
    finally:
        chex.enable_asserts()


def test_infer_shape_on_200_gib_allocates_nothing(device, compilations):
    huge = descs(blocks=200 * 2**30 // (128 * 512 * 2))
    with compilations() as seen:
        assert npu.Operation(mla(), device).infer_shape(huge) == [huge[0]]
    assert (huge[2].nbytes, device.memory.peak, seen) == (200 << 30, 0, [])


def test_bf16_is_refused_on_a_chip_without_it_even_if_empty():
    signature = Signature("Op", (Slot("x", "any", optional=True),))
    with refused("TENSOR_DTYPE", "infer_shape", "tensor.bf16"):
        chip = npu.Device("Ascend310P3").chip
        check_descs(signature, chip, "infer_shape", (npu.TensorDesc("bf16", (0,)),), (True,))


def test_letters_bind_across_slots_and_alternatives(device):
    signature = Signature("Op", (Slot("a", ""), Slot("b", "")))
    rule = shapes("r", "", a="T 4 | T", b="* T")

    def problem(a, b):
        pair = [npu.TensorDesc("float16", shape) for shape in (a, b)]
        return rule.problem(Call(signature, device.chip, pair))

    assert not problem((3, 4), (7, 3))
    assert not problem((3,), (1, 3))
    assert problem((3,), (3, 5)) == " input 1 (b): expected [*, T=3], got [3, 5]"
