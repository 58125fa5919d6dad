"""What `torch.npu` is made of: streams, graphs, generators and queries."""
