#!/usr/bin/env bash
# Lints the scripts. PyTorch and the other libraries that they import are not needed for that.
set -euo pipefail
tools=${CARGO_TARGET_DIR:-target}/python
if [ ! -x "$tools/bin/mypy" ]; then
    python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet ruff mypy
fi
"$tools/bin/ruff" check --no-cache .
for folder in benches python scripts; do
    "$tools/bin/mypy" --cache-dir "$tools/cache" "$folder"
done
