"""The `hccl` back end of `torch.distributed`, carried by Gloo.

`hccl` has the calls and `operands` their refusals. A `communicator` starts a `collective`, which
puts it on streams. `link` runs it between the processes: `agreement` compares their calls, `moves`
carries the data and `marks` its poison, and `waits` finds deadlocks. `library` has the calls of
`libhccl.so`, and `foreign` lets `ctypes` find them.
"""
