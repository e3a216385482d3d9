#!/bin/bash
# fuzz.sh [SECONDS]: runs libFuzzer on the rendezvous's and the launch environment's parsers, each for that long.
# It works with stable Rust, and needs a C++ compiler.
set -euo pipefail
cd "$(dirname "$0")/../collectives/fuzz"
host=$(rustc --print host-tuple)
flags=(-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares})
# With a target named, the flags stay away from build scripts.
RUSTFLAGS=${flags[*]} cargo build -q --target "$host"
for target in rendezvous environment; do
    mkdir -p corpus/$target artifacts
    "target/$host/debug/$target" corpus/$target -max_total_time="${1:-60}" -max_len=512 -artifact_prefix=artifacts/
done
