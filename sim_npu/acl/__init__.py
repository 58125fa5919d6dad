"""ACL's single-operator entry: launch by name, with lists of descriptors and buffers."""

from sim_npu.acl.arguments import DataBuffer, Placement, TensorDesc, describe
from sim_npu.acl.entry import (
    CompileFlag,
    Handle,
    compile,
    compile_and_execute,
    create_handle,
    execute,
    execute_v2,
    execute_with_handle,
)
from sim_npu.acl.lists import (
    all_buffers_empty,
    all_descs_empty,
    check_buffers,
    check_host_tensors,
    variadic_groups,
)

__all__ = [
    "CompileFlag",
    "DataBuffer",
    "Handle",
    "Placement",
    "TensorDesc",
    "all_buffers_empty",
    "all_descs_empty",
    "check_buffers",
    "check_host_tensors",
    "compile",
    "compile_and_execute",
    "create_handle",
    "describe",
    "execute",
    "execute_v2",
    "execute_with_handle",
    "variadic_groups",
]
