#!/bin/bash
# Checks the library for aarch64 Linux with the oldest supported Rust. Needs micromamba.
#
# With --emulate it also runs the kernels' and the collectives' tests under qemu-user, and trains with the command. That
# needs Debian, and takes too long for every commit.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
toolchain=${CI_TOOLS:-$PWD/target/ci-tools}/rust-$rust

[ -x "$toolchain/bin/rustc" ] || micromamba create -q -y -p "$toolchain" -c conda-forge "rust=$rust" "rust-std-$target=$rust"
export RUSTC=$toolchain/bin/rustc CARGO_TARGET_DIR=$PWD/target/aarch64 CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
cargo check -q --locked --target $target --no-default-features --features models,testing
[ "${1:-}" = --emulate ] || exit 0

if ! command -v qemu-aarch64 > /dev/null || ! command -v aarch64-linux-gnu-gcc > /dev/null; then
    apt-get update -qq
    apt-get install -y -qq --no-install-recommends qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross > /dev/null
fi
qemu=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1)
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${qemu[*]}"

# A test cannot start itself again under emulation, so those that need processes are left out.
cargo test -q --locked --target $target -p flatshard-kernels -p flatshard-collectives --tests -- \
    --skip processes:: --skip launcher::

CC_aarch64_unknown_linux_gnu=aarch64-linux-gnu-gcc cargo build -q --locked --target $target
arm=("${qemu[@]}" "$CARGO_TARGET_DIR/$target/debug/flatshard")
fixtures=tests/fixtures/models metrics=$CARGO_TARGET_DIR/metrics.jsonl
read -ra flags -d '' < $fixtures/flags.txt || true
"${arm[@]}" launch --nproc-per-node 2 "${arm[@]}" train --model $fixtures/llama --data-path $fixtures/tokens.npy \
    "${flags[@]}" --no-save --metrics "$metrics"
python3 scripts/same_losses.py "$metrics" $fixtures/llama/pytorch.jsonl
