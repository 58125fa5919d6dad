"""Workloads, peers and timing behind `sim-npu bench` and `benchmarks/`. Not a public API."""
