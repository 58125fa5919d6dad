import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sim_npu import RawTensor, TensorDesc


def test_ids_come_from_a_counter_that_a_given_id_leaves_alone():
    before = RawTensor.restore_counter()
    try:
        ids = [RawTensor("float16", (1,), id=id).id for id in (-1, 7, 7, -1)]
        with ThreadPoolExecutor(8) as threads:
            drawn = set(threads.map(lambda _: RawTensor("float16", (1,)).id, range(500)))
    finally:
        RawTensor.restore_counter(before)
    assert (ids, drawn) == ([0, 7, 7, 1], set(range(2, 502)))
    tensor = RawTensor("DT_FP16", (2, -1), id=4)
    assert (tensor.memory_id, tensor.symbolic_shape) == (4, (2, -1))
    with pytest.raises(TypeError, match="identity"):
        copy.copy(tensor)


def test_reuse_shares_a_record_or_sets_an_alias():
    source = RawTensor("int8", (4, 4), id=9, alias_id=3)
    assert RawTensor("int8", (4, 4)).reuse(source) is source
    flat = RawTensor("int8", (16,), id=5)
    assert (flat.effective_id, flat.reuse(source).effective_id, flat.id) == (5, 3, 5)
    for other in (RawTensor("uint8", (16,)), RawTensor("int8", (15,))):
        with pytest.raises(ValueError, match="equal types and element counts"):
            other.reuse(source)


@pytest.mark.parametrize(
    ("dtype", "shape", "numel", "nbytes"),
    [
        ("DT_FP32", (), 1, 4),
        ("DT_FP16", (4, 0), 0, 0),
        ("DT_FP16", (-1, 8), -8, 2**63 - 1),
        ("DT_FP16", (-1, -1), 1, 2**63 - 1),
        ("DT_FP16", (-1, 0), 0, 2**63 - 1),
        ("DT_INT4", (4, 4), 16, 16),
    ],
)
def test_counts_and_sizes(dtype, shape, numel, nbytes):
    tensor = RawTensor(dtype, shape)
    assert not tensor.is_dummy
    tensor.set_dummy()
    assert (tensor.is_dummy, tensor.numel, tensor.nbytes) == (True, numel, nbytes)


def test_strings():
    q = RawTensor("float16", (2, 128), symbol="q", id=7)
    assert str(q) == '<2 x 128 x DT_FP16> @7"q"'
    assert q.ssa_string(show_type=False) == '@7"q"'
    assert q.ssa_string(show_symbol=False) == "<2 x 128 x DT_FP16> @7"
    assert q.ssa_string(show_type=False, show_symbol=False) == "@7"
    nz = RawTensor("int8", (-1, 512), "fractal_nz", id=9, alias_id=3)
    assert str(nz) == "<-1 x 512 x DT_INT8_NZ> @3"
    assert nz.desc == TensorDesc("int8", (-1, 512), "fractal_nz")
    assert str(RawTensor("float", (), "nc1hwc0", id=0)) == "<DT_FP32> @0"


def test_reference_counts_move_by_one_and_may_go_below_zero():
    tensor = RawTensor("bf16", (1,))
    assert [tensor.add_ref(step) for step in (1, -1, -1)] == [1, 0, -1]
    for step in (0, 2):
        with pytest.raises(ValueError, match=r"\+1 or -1"):
            tensor.add_ref(step)


RECORDS = [
    '{"datatype":6,"format":0,"kind":0,"rawmagic":7,"rawshape":[2,128],"symbol":"q"}',
    '{"actual_rawmagic":3,"datatype":1,"format":1,"kind":0,"rawmagic":9,"rawshape":[-1,512]}',
    '{"datatype":99,"format":42,"kind":0,"rawmagic":1,"rawshape":[]}',
]


@pytest.mark.parametrize("text", RECORDS)
def test_json_round_trips_to_the_letter(text):
    assert (
        json.dumps(RawTensor.from_json(json.loads(text)).to_json(), separators=(",", ":")) == text
    )


def test_older_records_and_bad_ones():
    record = json.loads(RECORDS[0])
    older = {key: value for key, value in record.items() if key != "format"} | {"ori_rawshape": []}
    oldest = {"datatype": "DT_FP16", "rawmagic": 7, "rawshape": [2, 128], "symbol": "q"}
    assert RawTensor.from_json(older).to_json() == RawTensor.from_json(oldest).to_json() == record
    assert RawTensor.from_json(record | {"rawmagic": -1}).id >= 0
    for key, value in [("kind", 1), ("rawshape", [1.5]), ("datatype", None), ("rawmagic", True)]:
        with pytest.raises(ValueError, match=key):
            RawTensor.from_json(record | {key: value})
    with pytest.raises(ValueError, match="0 to 23"):
        str(RawTensor.from_json(json.loads(RECORDS[2])))
