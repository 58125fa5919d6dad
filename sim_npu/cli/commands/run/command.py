"""Usage: sim-npu run [FLAGS]

Launches an operator on generated inputs or on yours, checks the outputs against a float64
reference, and times the launch. Without --preset, --op, --mode or --inputs, flags adjust a
DeepSeek-V3 decode step.

Examples:
  sim-npu run --batch=4 --context_len=2048 --dtype=float16
  sim-npu run --model_config=config.json --tensor_parallel=8
  sim-npu run --mode=spec --lengths=300,129 --q_len=2
  sim-npu run --mesh=heads=2,context=2
  sim-npu run --inputs=step.safetensors --output=out.safetensors \\
      --param='{"headNum": 16, "kvHeadNum": 1, "qkScale": 0.1147, "cacheMode": 1}'
"""

from sim_npu.cli.arguments import Arguments
from sim_npu.cli.commands.run import mesh_flags
from sim_npu.cli.commands.run.config import RunConfig, define_flags
from sim_npu.cli.output import Result

__all__ = ["define_flags", "main"]


def main(arguments: Arguments) -> Result:
    config = RunConfig.from_arguments(arguments)
    mesh = mesh_flags.MeshConfig.from_arguments(arguments)
    # These import JAX, which --help must not wait for.
    from sim_npu.cli.commands.run import launching, mesh_launching

    if mesh:
        return mesh_launching.run(config, mesh, as_json=arguments.values.json)
    return launching.run(config)
