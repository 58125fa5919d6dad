"""The questions, by family. Importing this fills `QUESTIONS`."""

from sim_npu.probe.script.questions import (
    attention,
    experts,
    kernels,
    layers,
    pytorch,
    ranks,
    runtime,
)

FAMILIES = attention, layers, experts, pytorch, runtime, kernels, ranks
