"""Status tables, findings and the three kinds of failure."""

import dataclasses
import pickle

import pytest

from sim_npu.errors import (
    AclStatus,
    Finding,
    LaunchError,
    NpuError,
    SanitizerError,
    Status,
    UnsupportedError,
)

ATB_ERRORS = """
    INVALID_PARAM INVALID_GRAPH INTERNAL_ERROR RT_FAIL INVALID_IN_TENSOR_NUM
    INVALID_TENSOR_DTYPE INVALID_TENSOR_FORMAT INVALID_TENSOR_DIM INVALID_TENSOR_SIZE
    OPERATION_NULL_RUNNER GRAPH_INFERSHAPE_FUNC_FAIL CANN_ERROR INVALID_TENSOR_INI_MATCH
    INVALID_TENSOR_ADDR INVALID_TENSOR_NUM INVALID_TENSOR_DIM_NUM INVALID_SINGLE_OPERATION_PARAM
    GRAPH_NODE_RESHAPE_FUNC_FAIL INVALID_GRAPH_NODE_CHUNK INVALID_CONTEXT_ADDR INVALID_STREAM
    INVALID_WORKSPACE_SIZE INVALID_WORKSPACE_ADDR INVALID_OPERATION_ADDR HCCL_FAIL
    OUT_OF_DEVICE_MEMORY OUT_OF_HOST_MEMORY COMM_EMPTY COPY_HOST_MEMORY_FAIL
"""
ACL_ERRORS = {
    100000: "INVALID_PARAM",
    100021: "OP_INPUT_NOT_MATCH",
    100022: "OP_OUTPUT_NOT_MATCH",
    100024: "OP_NOT_FOUND",
    100026: "UNSUPPORTED_DATA_TYPE",
    100027: "FORMAT_NOT_MATCH",
    107000: "RT_PARAM_INVALID",
    107001: "RT_INVALID_DEVICEID",
    107002: "RT_CONTEXT_NULL",
    107027: "RT_STREAM_CAPTURED",
    107028: "RT_EVENT_CAPTURED",
    107029: "RT_STREAM_NOT_CAPTURED",
    107030: "RT_CAPTURE_MODE_NOT_SUPPORT",
    200001: "API_NOT_SUPPORT",
    207000: "RT_FEATURE_NOT_SUPPORT",
    207001: "RT_MEMORY_ALLOCATION",
    207008: "RT_NO_STREAM_RESOURCE",
    507015: "RT_AICORE_EXCEPTION",
    507035: "RT_VECTOR_CORE_EXCEPTION",
}
FINDINGS = (Finding("a.b", "error", "One."), Finding("c.d", "warning", "Two."))


def test_atb_statuses():
    names = ["NO_ERROR", *(f"ERROR_{name}" for name in ATB_ERRORS.split())]
    assert {status.value: status.name for status in Status} == dict(enumerate(names))


def test_acl_statuses():
    want = {0: "ACL_SUCCESS"} | {code: f"ACL_ERROR_{name}" for code, name in ACL_ERRORS.items()}
    want |= {107025: "ACL_ERROR_RT_STREAM_UNJOINED", 561103: "ACLNN_ERR_INNER_NULLPTR"}
    want |= {161002: "ACLNN_ERR_PARAM_INVALID", 561002: "ACLNN_ERR_INNER_TILING_ERROR"}
    assert {status.value: status.name for status in AclStatus} == want


def test_the_kinds_of_failure_share_a_base_and_never_catch_each_other():
    kinds = [LaunchError, SanitizerError, UnsupportedError]
    assert issubclass(NpuError, RuntimeError)
    for kind in kinds:
        assert issubclass(kind, NpuError)
        assert [other for other in kinds if issubclass(kind, other)] == [kind]


@pytest.mark.parametrize("status", [Status.ERROR_RT_FAIL, AclStatus.ACL_ERROR_OP_NOT_FOUND])
def test_launch_error_keeps_its_facts_across_processes(status):
    original = LaunchError("Bad.", status, "setup", "mla.block-size")
    for error in original, pickle.loads(pickle.dumps(original)):
        assert error.status is status
        assert (error.message, error.phase, error.rule) == ("Bad.", "setup", "mla.block-size")
        assert str(error) == f"Bad. [setup: {status.name}, rule mla.block-size]"


def test_sanitizer_error_keeps_every_finding_across_processes():
    original = SanitizerError(iter(FINDINGS))
    for error in original, pickle.loads(pickle.dumps(original)):
        assert error.findings == FINDINGS
        assert str(error) == "One. [error: a.b]\nTwo. [warning: c.d]"


def test_findings_are_values():
    assert {*FINDINGS, Finding("a.b", "error", "One.")} == set(FINDINGS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        FINDINGS[0].severity = "warning"
