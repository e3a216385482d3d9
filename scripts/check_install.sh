#!/usr/bin/env bash
# Uses the committed tree as a user would, outside the checkout: installs it from a git URL and from its packaged crates,
# trains with both, and runs the README's example in a new crate. Arguments go to `cargo install`, such as --debug.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$scratch/target}

# Reads numbers, and fails unless the last is under the first.
falls() { awk 'NR == 1 { first = $1 } END { print "loss", first, "->", $1; exit !($1 < first) }'; }

trains() {
    "$1/bin/flatshard" train --train-iters 10 --metrics "$1.jsonl" > /dev/null
    grep -o '"loss":[0-9.]*' "$1.jsonl" | cut -d: -f2 | falls
}

echo "== from a git URL"
cargo install --quiet --locked --git "file://$checkout" --root from-git "$@" flatshard
trains from-git

echo "== from the packaged crates"
git clone --quiet "$checkout" clone
(cd clone && cargo package --quiet --locked --workspace --no-verify --target-dir "$scratch/packed")
rm -rf clone
mkdir crates .cargo
for crate in packed/package/*.crate; do tar -xf "$crate" -C crates; done
# In place of the registry, which does not have them yet.
echo '[patch.crates-io]' > .cargo/config.toml
for folder in crates/*; do
    name=$(basename "${folder%-*}")
    echo "$name = { path = \"$scratch/$folder\" }" >> .cargo/config.toml
done
cargo install --quiet --path crates/flatshard-[0-9]* --root from-crates "$@"
trains from-crates

echo "== the README's example in a new crate"
cargo new --quiet --vcs none user
echo 'flatshard = { version = "0.2", default-features = false }' >> user/Cargo.toml
awk '/^```rust/ { inside = 1; next } inside && /^```/ { exit } inside' crates/flatshard-[0-9]*/README.md > user/src/main.rs
(cd user && cargo run --quiet) | cut -d' ' -f2 | falls
echo "all three work"
