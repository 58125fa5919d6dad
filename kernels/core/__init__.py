"""What kernels of every family use: raw bits, row access, online softmax and threads."""
