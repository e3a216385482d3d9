#!/usr/bin/env python3
"""Checks that a GPU's gradients at real widths are about as near to fp32's as PyTorch's own are.

  gradient_accuracy.py --flatshard target/release/flatshard

Each tensor's gradient is compared with PyTorch's in fp32, by the norm of the difference. The worst tensor may be 1.25
times as far off as PyTorch's worst: with bf16 parameters for bf16, and with torchao's float8 blocks for FP8. Needs
torch, transformers and torchao.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

MODELS = Path(__file__).resolve().parent.parent / "benches/models"
ALLOWED = 1.25
# Enough for the fused matmuls.
TOKENS = 8192
ODD = {"hidden_size": 1500, "num_attention_heads": 15, "num_key_value_heads": 5, "head_dim": 100}
# A model, what changes in it, and the length of a sample.
CASES: dict[str, tuple[str, dict[str, Any], int]] = {
    "llama-1b, long samples": ("llama-1b", {}, 8192),
    "odd widths": ("llama-1b", ODD | {"intermediate_size": 5461}, 2048),
    "heads of 80": ("heads-80", {}, 2048),
    "qwen3-1.7b": ("qwen3-1.7b", {}, 2048),
    "gemma3-1b": ("gemma3-1b", {}, 2048),
}
# flatshard's flags, and the precision of the peer.
RUNS = {"--precision bf16": "bf16", "--precision fp8": "fp8", "--precision fp8 --fp8-head": "fp8"}

Gradients = dict[str, torch.Tensor]


def float8_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """What torchao's layer computes. It refuses odd widths, so they get zeros first."""
    outputs, inputs = weight.shape
    x = torch.nn.functional.pad(x, (0, -inputs % 16))
    weight = torch.nn.functional.pad(weight, (0, -inputs % 16, 0, -outputs % 16))
    layer = Float8Linear(16, 16, device="meta", config=Float8LinearConfig())
    y: torch.Tensor = matmul_with_hp_or_float8_args.apply(x, weight.t(), layer.linear_mm_config, layer.config)
    return y[..., :outputs]


def pytorch_gradients(model: Any, samples: torch.Tensor, precision: str) -> Gradients:
    model = copy.deepcopy(model)
    if precision != "fp32":
        # As under FSDP's mixed precision, RoPE's frequencies stay in fp32.
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    if precision == "fp8":
        linears = [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]
        for linear in linears:
            linear.forward = partial(float8_linear, weight=linear.weight)  # type: ignore[method-assign]
    logits = model(samples[:, :-1], use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), samples[:, 1:].flatten()).backward()
    return {name: parameter.grad.float().flatten() for name, parameter in model.named_parameters()}


def flatshard_gradients(flatshard: str, folder: Path, length: int, flags: str) -> Gradients:
    """With no momentum, Adam's first moment is the gradient."""
    with tempfile.TemporaryDirectory() as run:
        flags += f" --model {folder} --data-path {folder}/tokens.npy --no-shuffle --seq-length {length} --device cuda"
        flags += f" --micro-batch-size {TOKENS // length} --global-batch-size {TOKENS // length} --nproc-per-node 1"
        flags += f" --train-iters 1 --adam-beta1 0 --clip-grad 0 --save {run}/run --data-cache-path {run}/cache"
        result = subprocess.run([flatshard, "train", *flags.split()], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            sys.exit(result.stderr)
        [shard] = Path(run).glob("run/step-*/rank-*.safetensors")
        tensors = load_file(shard).items()
        return {key.split("/")[-1]: value.cuda() for key, value in tensors if "/exp_avg/" in key}


def worst(found: Gradients, exact: Gradients) -> tuple[float, str]:
    gaps = {name: ((found[name] - want).norm() / want.norm()).nan_to_num(torch.inf) for name, want in exact.items()}
    return max((float(gap), name) for name, gap in gaps.items())


def check(flatshard: str, folder: Path, case: str) -> bool:
    name, changes, length = CASES[case]
    settings = json.loads((MODELS / f"{name}.json").read_text()) | changes
    settings |= {"num_hidden_layers": 2, "vocab_size": 16001, "sliding_window_pattern": 2}
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder)
    # By Zipf's law, as in text.
    ids = np.random.default_rng(0).zipf(1.1, TOKENS + 1) % settings["vocab_size"]
    np.save(folder / "tokens.npy", ids.astype(np.int32))
    samples = torch.from_numpy(ids).cuda().unfold(0, length + 1, length)

    with ThreadPoolExecutor() as pool:
        ours = {flags: pool.submit(flatshard_gradients, flatshard, folder, length, flags) for flags in RUNS}
        theirs = {precision: pytorch_gradients(model, samples, precision) for precision in ("fp32", "bf16", "fp8")}
    passed = True
    for flags, precision in RUNS.items():
        gap, tensor = worst(ours[flags].result(), theirs["fp32"])
        usual, _ = worst(theirs[precision], theirs["fp32"])
        is_near = gap <= ALLOWED * usual
        verdict = f"{gap:.2%} in {tensor}, {gap / usual:.2f}× PyTorch's {usual:.2%}"
        print(f"{'ok    ' if is_near else 'FAILED'} {case}, {flags}: {verdict}", flush=True)
        passed &= is_near
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--only", default="", help="run only the models whose names contain this")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    results = []
    for case in CASES:
        if args.only in case:
            with tempfile.TemporaryDirectory() as folder:
                results.append(check(args.flatshard, Path(folder), case))
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
