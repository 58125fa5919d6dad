"""`npu` tensors: their memory, their copies and their poison."""
