"""What those calls share."""

from cann_ops_transformer.ops.mc2.common import comm_context

__all__ = ["comm_context"]
