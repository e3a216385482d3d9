#!/bin/bash
# Installs CUDA 12's and 13's wheels, checks that each layout is found, and compiles every kernel with the oldest and the
# newest NVRTCs. It needs no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=${CI_TOOLS:-$PWD/target/ci-tools}
flatshard=$PWD/target/debug/flatshard
unset FLATSHARD_CUDA_PATH CUDA_VISIBLE_DEVICES
# As in `run`, whose build this reuses.
packages=(--locked --workspace --features candle)
cargo test -q "${packages[@]}" --no-run

# A driver of this CUDA version that sees one GPU and can do nothing else, beside a damaged NVRTC.
fake_driver() {
    mkdir -p "$tools/driver-$1"
    {
        echo 'int cuInit() { return 0; } int cuDeviceGetCount(int *n) { *n = 1; return 0; }'
        echo "int cuDriverGetVersion(int *version) { *version = ${1}000; return 0; }"
        grep -oP '^\s+fn \Kcu\w+' kernels/src/cuda/driver.rs | grep -vxE 'cuInit|cuDeviceGetCount|cuDriverGetVersion' |
            sed 's/.*/int &() { return 999; }/'
    } | cc -shared -x c -o "$tools/driver-$1/libcuda.so.1" -
    : > "$tools/driver-$1/libnvrtc.so.$1"
    echo "$tools/driver-$1"
}

for cuda in 12 13; do
    # The wheels are those that flatshard asks for, so its advice is tested too.
    driver=$(fake_driver $cuda)
    advice=$(! LD_LIBRARY_PATH=$driver FLATSHARD_CUDA_PATH=$driver "$flatshard" train 2>&1)
    read -ra wheels <<< "$(grep -oP "^error: NVRTC for CUDA $cuda cannot be loaded .* run .pip install \K[^\`]+" <<< "$advice" | tr -d "'")"
    [ ${#wheels[@]} = 3 ] || { echo "no install command for CUDA $cuda in: $advice" && exit 1; }
    site=$tools/cuda-$cuda/lib/python3/site-packages
    [ -d "$site/nvidia" ] || python3 -m pip install -q --disable-pip-version-check --root-user-action ignore \
        --no-cache-dir --no-deps --target "$site" "${wheels[@]}"

    VIRTUAL_ENV=$tools/cuda-$cuda "$flatshard" doctor --json | python3 -c '
import json, sys
cuda, site = sys.argv[1:]
found = json.load(sys.stdin)["libraries"]
for name, major in (("nvrtc", cuda), ("cublaslt", cuda), ("nccl", "2")):
    print(name, found[name]["version"])
    assert found[name]["version"].startswith(major + ".") and found[name]["path"].startswith(site), found[name]
' $cuda "$site"
done
FLATSHARD_CUDA_PATH=$tools/cuda-13/lib/python3/site-packages cargo test -q "${packages[@]}" --lib nvrtc -- --ignored

# The oldest NVRTC that flatshard takes, and the oldest with which it takes Hopper's own matmul.
for version in 12.0.76 12.6.20; do
    site=$tools/nvrtc-$version
    [ -d "$site/nvidia" ] || python3 -m pip install -q --disable-pip-version-check --root-user-action ignore \
        --no-cache-dir --no-deps --target "$site" "nvidia-cuda-nvrtc-cu12==$version"
    # The other kernels have passed an older and a newer one.
    skipped=()
    [ "$version" = 12.0.76 ] || skipped=(--skip launch:: --skip attention::)
    FLATSHARD_CUDA_PATH=$site cargo test -q "${packages[@]}" --lib nvrtc -- --ignored "${skipped[@]}"
done
