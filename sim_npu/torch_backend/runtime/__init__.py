"""What both `torch.npu` and the operators need: generators, and calls that a graph can update."""
