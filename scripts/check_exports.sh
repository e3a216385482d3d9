#!/bin/bash
# Has Transformers 4 and 5 load flatshard's exports, and TensorBoard its events. $PYTHON must have PyTorch and
# Transformers 5. Arguments, such as --offline, go to the script.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=${CI_TOOLS:-$PWD/target/ci-tools}
python=${PYTHON:-python3}
install() {
    [ -d "$tools/$1" ] || "$python" -m pip install -q --disable-pip-version-check --root-user-action ignore \
        --target "$tools/$1" "${@:2}"
}
install tensorboard 'tensorboard>=2.20'
install transformers-4 'transformers==4.57.*'
cargo build -q --locked
PYTHONPATH=$tools/tensorboard "$python" scripts/check_exports.py target/debug/flatshard \
    --transformers-4 "$tools/transformers-4" "$@"
