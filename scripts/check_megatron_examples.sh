#!/usr/bin/env bash
# Hands the flags of Megatron-LM's example scripts to `flatshard plan`, with the changes that docs/migrating.md lists.
#   check_megatron_examples.sh path/to/flatshard path/to/Megatron-LM
set -euo pipefail
flatshard=$(realpath "$1")
examples=$(realpath "$2")/examples
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
touch pretrain_gpt.py

# The scripts call one of these in the end.
torchrun() {
    while [ "$1" != pretrain_gpt.py ]; do shift; done
    shift
    printf '%s\n' "$@" > flags
}
python() { torchrun "$@"; }
export -f torchrun python

# plan NODES PATTERN FLAG...: without the flags that match the pattern, and with the others.
plan() {
    mapfile -t flags < <(awk -v gone="^--($2)$" '/^--/ { keeps = $0 !~ gone } keeps' flags)
    "$flatshard" plan --nnodes "$1" --nproc-per-node 8 --gpu-memory 80GiB "${flags[@]}" "${@:3}" | sed -n 1,3p
}

USE_UV=0 bash "$examples/megatron_fsdp/train_llama3_8b_fsdp_h100_fp8.sh" > /dev/null
plan 1 ''
bash "$examples/llama/train_llama3_8b_h100_fp8.sh" > /dev/null
plan 1 ''
bash "$examples/gpt3/train_gpt3_175b_distributed.sh" run logs vocab.json merges.txt data
plan 128 'pipeline-model-parallel-size|vocab-file|merge-file' --vocab-size 50257
bash "$examples/mixtral/train_mixtral_8x7b_distributed.sh" run tokenizer.model data
plan 8 'pipeline-model-parallel-size|tokenizer-type|tokenizer-model' --vocab-size 32000
