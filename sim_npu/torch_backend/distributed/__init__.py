"""The `hccl` back end of `torch.distributed`, carried by Gloo.

`hccl` has the calls and `operands` their refusals. A `communicator` starts a `collective`, which
puts it on streams; `link` runs it between the processes, and `agreement` compares their calls.
"""
