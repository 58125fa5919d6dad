import dataclasses
import random
from importlib import resources

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.files.case_table import COLUMNS, read_table
from sim_npu.gate import Signature, Slot
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.tensor import Buffer, DType, TensorDesc
from sim_npu.testing import compare
from sim_npu.testing.cases import Options, judge
from sim_npu.testing.cases.tensors import describe, uniform

ROWS = read_table(resources.files("sim_npu.configs") / "cases" / "mla.csv")
DECODE = ROWS[0]
STATUS_ONLY = Options(status_only=True)


@pytest.fixture
def device():
    return npu.Device(sanitize="warn")


def edit(row=DECODE, **cells):
    return dataclasses.replace(row, cells={**row.cells, **cells})


def entry(column, index, text):
    entries = DECODE[column].split(";")
    entries[index] = text
    return {column: ";".join(entries)}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["CaseName"])
def test_shipped_rows_pass(row, device):
    if not row.runs_on("Ascend910B"):
        assert judge(row, device).verdict == "skip"
        device = npu.Device("Ascend310P3", sanitize="warn")
    result = judge(row, device)
    assert result.accepted, result.detail
    assert (result.verdict == "undefined") == (row["Accept"] == "undefined")
    if row["CaseName"].startswith("ok_"):
        assert (result.verdict, result.findings) == ("pass", [])
        assert result.comparisons


def test_status_only_touches_no_device_data(device, monkeypatch):
    for method in ("write", "peek", "bits"):
        monkeypatch.delattr(Buffer, method)
    huge = edit(InShape=DECODE["InShape"].replace("7,128", "1000000,128"))
    rows = [huge, *(row for row in ROWS if row.runs_on("Ascend910B"))]
    assert {judge(row, device, STATUS_ONLY).verdict for row in rows} == {"pass"}
    for result in judge(huge, device), judge(DECODE, device, Options(max_flops=1)):
        assert (result.verdict, result.accepted, result.comparisons) == ("unchecked", False, ())


@pytest.mark.parametrize(
    ("cells", "verdict", "actual"),
    [
        ({"ExpectedError": "I:ERROR_INVALID_PARAM", "OutShape": "[]"}, "fail", "I:NO_ERROR"),
        ({"ExpectedError": "S:NO_ERROR"}, "pass", "S:NO_ERROR"),
        ({"ExpectedError": "C:NO_ERROR", "InDType": "string"}, "pass", "C:NO_ERROR"),
        ({"OpParam": '{"headNum":"8"}'}, "fail", "C:ERROR_INVALID_PARAM"),
        ({"OpName": "MultiLatentAttentionOperation_2"}, "pass", "NO_ERROR"),
        ({"OpName": "X"}, "unsupported", None),
        (
            {"OpName": "X", "ExpectedError": "C:ERROR_INVALID_PARAM"},
            "pass",
            "C:ERROR_INVALID_PARAM",
        ),
        ({"InNum": "0", "InShape": ""}, "fail", "I:ERROR_INVALID_IN_TENSOR_NUM"),
        ({"InNum": "7"}, "malformed", None),
        ({"InShape": DECODE["InShape"] + ";x;"}, "pass", "NO_ERROR"),
        (entry("InShape", 0, "3,0,512"), "fail", "I:ERROR_INVALID_TENSOR_DIM"),
        ({"InNum": "1", "InShape": "1,1,1,1,1,1,1,1,1"}, "fail", "I:ERROR_INVALID_TENSOR_DIM"),
        (entry("InFormat", 0, "n4d"), "malformed", None),
        (entry("InDType", 0, "int4"), "malformed", None),
        (entry("DataGenRange", 0, "1.5"), "malformed", "NO_ERROR"),
        ({"TestType": "Generalization", "OutNum": "reserved"}, "pass", "NO_ERROR"),
        ({"InTensorFile": ";;cache.bin"}, "unsupported", None),
        ({"ExpectedError": ""}, "malformed", None),
        ({"Accept": "fail"}, "malformed", None),
        ({"ExpectedError": "", "SocVersion": "NO_ERROR"}, "skip", None),
    ],
)
def test_outcomes(device, cells, verdict, actual):
    result = judge(edit(**cells), device, STATUS_ONLY)
    assert (result.verdict, result.actual) == (verdict, actual), result.detail


def test_descriptors_are_what_pytorch_makes_of_them():
    row = edit(InNum="3", InDType="uint64;float32;double", InFormat="nchw;nhwc;nd", InShape="2;0;1")
    assert describe(row, "In") == [
        TensorDesc("int64", [2]),
        TensorDesc("float", [], "nhwc"),
        TensorDesc(DType.UNDEFINED, [1], "nd"),
    ]


def test_uniform_data():
    def values(dtype, *bounds):
        return uniform(np.random.default_rng(0), TensorDesc(dtype, [999]), *bounds)

    assert set(values("int32", -2, 3)) == {-1, 0, 1, 2}
    assert values("int32", 2**23, 2**23 + 2).max() == 2**23 + 1
    assert set(values("int32", 2**24 + 1, 2**24 + 1)) == {2**24 + 1}
    assert np.isnan(values("float16", np.nan, np.nan)).all()


def test_a_finding_is_reported_for_its_row_alone(device):
    stray = judge(edit(**entry("DataGenRange", 4, "99,99")), device)
    assert (stray.verdict, stray.comparisons) == ("undefined", ())
    assert stray.findings
    assert judge(DECODE, device).findings == []


def test_mangled_rows_get_a_verdict(device):
    rng = random.Random(0)
    junk = ["", "0", "-1", "1e99,nan", "9" * 19, "99999999", "double", "bool", "[]", "null", "2,2"]
    for row in rng.choices(ROWS, k=1500):
        column = rng.choice(COLUMNS)
        entries = row[column].split(";")
        entries[rng.randrange(len(entries))] = rng.choice(junk)
        result = judge(edit(row, **{column: ";".join(entries)}), device, STATUS_ONLY)
        assert not result.detail.startswith("Unexpected"), result.row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulate(Operator):
    """total += x * gain, with every case-table hook in use."""

    def signature(self):
        inputs = Slot("x", "N"), Slot("total", "N"), Slot("gain", "1", DType.INT32, host=True)
        return Signature(self.name, inputs, (Slot("sum", "N", in_place="total"),))

    def infer(self, call):
        return [call["total"]]

    def compute(self, call, plan, spoiled):
        return {"sum": call.array("sum").ravel() + call.array("x") * int(call.host("gain")[0])}

    def reference(self, inputs):
        assert (inputs["x"].tolist(), inputs["gain"].tolist()) == ([0, 1, 2, 3], [3])
        return [inputs["total"] + inputs["x"].astype(float) * 3]

    def case_descs(self, case):
        return {"x": TensorDesc("float16", case.declared["x"].shape)}

    def case_host_data(self, case, slots):
        return {"gain": np.array(case.json["gain"], np.int32)}

    def case_data(self, case):
        return {"x": np.arange(4, dtype=np.float16)} if case.kind("x") == "customize" else {}


@pytest.mark.parametrize(
    ("shape", "total", "verdict"),
    [("4", "one", "pass"), ("2,2", "zero", "pass"), ("2,2", "one", "fail")],
    ids=["in place", "another shape", "not in place, so wrong"],
)
def test_an_operator_brings_its_own_conventions(device, monkeypatch, shape, total, verdict):
    monkeypatch.setitem(registry._OPERATORS, "accumulate", Accumulate)
    row = edit(
        OpName="AccumulateOperation",
        OpParam='{"gain":[3]}',
        InNum="3",
        InDType="int8;float16;int32",
        InShape="4;4;1",
        OutShape=shape,
        DataGenType=f";{total}",
        TestType="Performance",
    )
    result = judge(row, device)
    assert (result.verdict, result.actual, len(result.comparisons)) == (verdict, "NO_ERROR", 1)
    assert result.seconds is not None


@pytest.mark.parametrize(
    ("got", "expected", "tolerance", "passed"),
    [
        ([101, 0], [100, 0], Tolerance(1, "absolute"), True),
        ([102, 0], [100, 0], Tolerance(1, "absolute"), False),
        ([2**60 + 1], [2**60], Tolerance(0), False),
        ([3.0, 4.049], [3.0, 4.0], Tolerance(0.01, "rms"), True),
        ([3.0, 4.051], [3.0, 4.0], Tolerance(0.01, "rms"), False),
        ([3.0, np.nan], [3.0, 4.0], Tolerance(0.01, "rms"), False),
        ([1e-9], [0.0], Tolerance(0.01, "rms"), False),
        ([np.nan, 0.0], [np.inf, np.nan], Tolerance(0, nonfinite_as_zero=True), True),
        ([np.nan], [1.0], Tolerance(0.5, nonfinite_as_zero=True), False),
    ],
)
def test_tolerances(got, expected, tolerance, passed):
    assert compare(got, expected, tolerance=tolerance).passed == passed
