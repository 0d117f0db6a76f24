#!/usr/bin/env bash
# Installs FBGEMM and TorchRec, for the benchmarks and the comparison tests, into the environment given.
set -euo pipefail
pip="${1:-.venv}/bin/pip"
"$pip" install torch==2.13.0 fbgemm-gpu-cpu==1.8.0 pyre-extensions tensordict torchmetrics iopath tqdm
# Its own requirements would replace FBGEMM with the CUDA build.
"$pip" install --no-deps torchrec==1.8.0
