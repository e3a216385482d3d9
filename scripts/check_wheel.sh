#!/usr/bin/env bash
# Installs a wheel in a fresh environment with no Rust on the path, and trains, resumes, exports and reads with it.
#   check_wheel.sh dist/flatshard-*.whl [EXTRA]
# With the extra cu12 or cu13, it trains on the GPU. DRIVER_PATH names the folder of a driver that the loader does not find.
set -euo pipefail
wheel=$(realpath "$1")
device=$([ $# -gt 1 ] && echo cuda || echo cpu)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv venv
venv/bin/pip install --quiet "$wheel${2:+[$2]}" safetensors

bare() { env -i HOME="$scratch" PATH=/nowhere LD_LIBRARY_PATH="${DRIVER_PATH:-}" "$@"; }
train=(venv/bin/flatshard train --device "$device" --train-iters 6 --optimizer-state-dtype bf16 --save run)
bare "${train[@]}" --exit-interval 3 --nproc-per-node 1
bare "${train[@]}" --nproc-per-node 3
bare venv/bin/flatshard checkpoint export run model

bare venv/bin/python - <<'END'
import json

import flatshard
import numpy as np
from safetensors.numpy import load_file

run = flatshard.Checkpoint("run")
assert run.step == 6 and json.loads(run.file("state.json"))["finished"]
exported = load_file("model/model.safetensors")
assert all(np.array_equal(weights, exported.pop(name)) for name, weights in run.weights()) and not exported

name = "optimizer/exp_avg_sq/model.norm.weight"
assert run[name].dtype.name == "bfloat16" and 0 < run[name].min() and run[name].max() < 1

older = run.path.with_name("step-00000001")
older.mkdir()
(older / "manifest.json").write_text("damaged")
assert flatshard.Checkpoint("run").step == 6

shard = run.path / "rank-00001.safetensors"
shard.write_bytes(shard.read_bytes()[:-64])
try:
    dict(run)
except flatshard.CheckpointError:
    print("the wheel trains, resumes and exports, and its reader agrees with the export and finds damage")
else:
    raise SystemExit("a damaged shard was read")
END
