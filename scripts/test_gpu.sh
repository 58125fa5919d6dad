#!/usr/bin/env bash
# Usage: test_gpu.sh PYTHON VENV [PYTEST ARGUMENT...]
# It uses PYTHON as it is if that can run the tests on an accelerator, and otherwise makes VENV.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 venv=$2
shift 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
# JAX would otherwise give three quarters of the card to each process.
export XLA_PYTHON_CLIENT_PREALLOCATE=false

is_ready() {
  "$python" -c 'import jax, pytest, sim_npu.testing, xdist; exit(jax.default_backend() == "cpu")'
}

if ! is_ready 2>/dev/null; then
  if ! nvidia-smi --list-gpus >/dev/null 2>&1; then
    echo "There is no GPU here: neither JAX nor nvidia-smi finds one. Nothing was tested." >&2
    exit 1
  fi
  "$python" -m venv "$venv"
  python=$venv/bin/python
  "$python" -m pip install --quiet --editable . 'jax[cuda12]' pytest pytest-xdist
  if ! is_ready; then
    echo "JAX finds no GPU, though nvidia-smi lists one. Nothing was tested." >&2
    exit 1
  fi
fi

# Most of the time goes on compiling, so the workers share their programs.
programs=$(mktemp -d)
trap 'rm -rf "$programs"' EXIT
JAX_COMPILATION_CACHE_DIR=$programs JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
  "$python" -m pytest -p sim_npu.pytest_plugin -n auto --maxprocesses=16 --dist worksteal \
  tests/{kernels,tensor,ops,runtime,graph} tests/device/test_card_copies.py \
  tests/cli/test_presets.py "$@"
"$python" benchmarks/gpu.py
