#!/bin/bash
# Builds for aarch64 Linux with the oldest supported Rust, and runs tests under qemu-user. Needs Debian and micromamba.
#
#   .ci/aarch64.sh          checks the library, and runs the kernels' and the collectives' tests but the slowest
#   .ci/aarch64.sh --build  only builds them
#   .ci/aarch64.sh --full   runs those too, and trains with the command, which takes several minutes more
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
toolchain=${CI_TOOLS:-$PWD/target/ci-tools}/rust-$rust

if ! command -v qemu-aarch64 > /dev/null || ! command -v aarch64-linux-gnu-gcc > /dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross > /dev/null
fi
[ -x "$toolchain/bin/rustc" ] || micromamba create -q -y -p "$toolchain" -c conda-forge "rust=$rust" "rust-std-$target=$rust"

qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1)
export RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=$PWD/target/aarch64 CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${qemu[*]}"

cargo check -q --locked --target $target --no-default-features --features models,testing

tests=(cargo test -q --locked --target $target -p flatshard-kernels -p flatshard-collectives --tests)
[ "${1:-}" != --build ] || exec "${tests[@]}" --no-run

# A test cannot start itself again under emulation, so those that need processes are left out.
skipped=(processes:: launcher::)
[ "${1:-}" = --full ] || skipped+=(1_to_8_ranks threads_and_alignment a_processor_without_vectors gated_units_and
    attention::tests::{causal_dropout,common_head,dropout_of_zero,ends_need,many_short,non_causal,odd_shapes,repeated,windows})
"${tests[@]}" -- "${skipped[@]/#/--skip=}"
[ "${1:-}" = --full ] || exit 0

CC_aarch64_unknown_linux_gnu=aarch64-linux-gnu-gcc cargo build -q --locked --target $target
arm=("${qemu[@]}" "$CARGO_TARGET_DIR/$target/debug/flatshard")
fixtures=tests/fixtures/models metrics=$CARGO_TARGET_DIR/metrics.jsonl
read -ra flags -d '' < $fixtures/flags.txt || true
"${arm[@]}" launch --nproc-per-node 2 "${arm[@]}" train --model $fixtures/llama --data-path $fixtures/tokens.npy \
    "${flags[@]}" --no-save --metrics "$metrics"
python3 scripts/same_losses.py "$metrics" $fixtures/llama/pytorch.jsonl
