#!/usr/bin/env bash
# Runs the examples that `cargo test` has built. Most fail by themselves if they do not learn, or differ.
set -euo pipefail
built=${CARGO_TARGET_DIR:-target}/debug
for example in experts llama resume stress tensor_parallel; do
    "$built/examples/$example" | tail -n 1
done
for example in mlp dpo candle_transformer vit; do
    "$built/flatshard" launch --nproc-per-node 2 "$built/examples/$example" | tail -n 1
done
# These must train as PyTorch did for scripts/example_references.py.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
fixtures=tests/fixtures/examples
for ranks in 1 3; do
    launch=("$built/flatshard" launch --nproc-per-node "$ranks")
    "${launch[@]}" "$built/examples/vit" 0 10 > "$scratch/vit.jsonl"
    "${launch[@]}" "$built/examples/reward_model" tests/fixtures/chat-model "$fixtures/pairs.jsonl" "$scratch/$ranks" 1e-3 \
        > "$scratch/reward_model.jsonl"
    test -s "$scratch/$ranks/model.safetensors"
    for example in vit reward_model; do
        python3 scripts/reference.py compare "$fixtures/$example.jsonl" "$scratch/$example.jsonl" --tolerance 1e-4
    done
done
# This one needs a GPU, and must say so.
refusal=$(! CUDA_VISIBLE_DEVICES= "$built/examples/cudarc" 2>&1)
grep "needs a CUDA GPU" <<< "$refusal"
