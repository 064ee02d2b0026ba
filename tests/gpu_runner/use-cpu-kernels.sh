#!/bin/sh
# Gives the official vLLM in the folder $2 the kernels of the CPU build in the folder $1.
set -eu
find "$2/vllm" -name '*.so' -delete
cp "$1"/vllm/*.so "$2/vllm"
# vLLM picks its platform by its own version.
sed -i 's/^Version: .*/&+cpu/' "$2"/vllm-*/METADATA
# Its kernel for top-k and top-p runs only on a GPU, and the CPU build has none to put in its place.
echo 'apply_top_k_top_p_cpu = apply_top_k_top_p_pytorch' >> "$2/vllm/v1/sample/ops/topk_topp_sampler.py"
