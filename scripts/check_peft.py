#!/usr/bin/env python3
"""Trains adapters on each fixture, and checks that PEFT and Transformers find the same loss in both exports.

  check_peft.py --flatshard target/release/flatshard [MODEL...]

Needs torch, transformers and peft.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_fixtures import FIXTURES, MODELS
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

LENGTH = 64
SETTINGS = [
    "--lora-rank 4",
    "--lora-rank 3 --lora-alpha 5 --lora-use-rslora",
    "--lora-rank 2 --lora-modules-to-save TABLE",
]


def loss(model: Any, tokens: torch.Tensor) -> float:
    with torch.no_grad():
        logits = model.eval()(tokens[None, :-1]).logits[0]
    return float(torch.nn.functional.cross_entropy(logits, tokens[1:]))


def check(flatshard: str, name: str, settings: str, scratch: Path) -> bool:
    def run(words: str) -> str:
        return subprocess.run([flatshard, *words.split()], check=True, capture_output=True, text=True).stdout

    tokens = np.load(FIXTURES / "tokens.npy")[: LENGTH + 1]
    np.save(scratch / "tokens.npy", tokens)
    data = f"--data-path {scratch}/tokens.npy --seq-length {LENGTH} --device cpu"
    run(f"train --model {FIXTURES / name} {data} {settings} --lr 3e-2 --train-iters 4 --save {scratch}/run")
    run(f"checkpoint export {scratch}/run {scratch}/adapter")
    run(f"checkpoint export {scratch}/run {scratch}/merged --merge")
    want = json.loads(run(f"eval --pretrained-checkpoint {scratch}/run {data} --json"))["valid_loss"]

    ids = torch.from_numpy(tokens.astype(np.int64))
    adapted = loss(AutoPeftModelForCausalLM.from_pretrained(scratch / "adapter", dtype=torch.float32), ids)
    merged = loss(AutoModelForCausalLM.from_pretrained(scratch / "merged", dtype=torch.float32), ids)
    base = loss(AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32), ids)
    gap = max(abs(found / want - 1) for found in (adapted, merged))
    is_right = gap < 1e-5 and abs(base / want - 1) > 1e-2
    print(f"{'ok    ' if is_right else 'FAILED'} {name} {settings}: {base:.3f} fell to {want:.3f}, gap {gap:.1e}")
    return bool(is_right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--flatshard", required=True)
    args = parser.parse_args()
    results = []
    for index, name in enumerate(args.models):
        settings = SETTINGS[index % 3].replace("TABLE", "wte" if name == "gpt2" else "embed_tokens")
        with tempfile.TemporaryDirectory() as scratch:
            results.append(check(args.flatshard, name, settings, Path(scratch)))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
