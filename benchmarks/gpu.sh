#!/usr/bin/env bash
# Times keras_fed on TensorFlow and on JAX against pfl on PyTorch, on one NVIDIA GPU. Arguments go to compare.py.
set -euo pipefail
cd "$(dirname "$0")/.."
nvidia-smi --query-gpu=name,memory.total --format=csv,noheader
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}

benchmarks/setup.sh jax torch
.venv/bin/pip install -q "tensorflow[and-cuda]"
.venv/bin/uv pip install -q --python .venv-jax/bin/python "jax[cuda12]" -e ".[jax]"

# Each framework would fall back to the CPU, and the table would not show it.
.venv/bin/python -c 'import tensorflow as tf; assert tf.config.list_physical_devices("GPU"), "TensorFlow has no GPU"'
.venv-jax/bin/python -c 'import jax; assert jax.default_backend() == "gpu", "JAX has no GPU"'
.venv-torch/bin/python -c 'import torch; assert torch.cuda.is_available(), "PyTorch has no GPU"'

exec .venv/bin/python benchmarks/compare.py --workloads cifar resnet next_word --base "pfl on PyTorch" \
  --systems keras_fed "keras_fed on JAX" --rounds 12 --max-seconds 300 "$@"
