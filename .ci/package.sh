#!/usr/bin/env bash
# The crates can be packaged, and the bare library stays light. scripts/check_install.sh also installs them.
set -euo pipefail
cargo package --locked --workspace --no-verify --allow-dirty --quiet
light=$(cargo tree --locked --package flatshard --no-default-features --edges no-dev --prefix none)
if grep -E '^(cc|cmake|tokenizers|ureq|reqwest|hyper|rustls|tokio|async-std|smol|clap) ' <<< "$light"; then
    echo "the library must not need these without default features" >&2
    exit 1
fi
