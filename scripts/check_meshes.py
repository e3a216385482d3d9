#!/usr/bin/env python3
"""Checks ten steps of every family against PyTorch's, under tensor, context and expert parallelism on both transports.

  check_meshes.py --flatshard target/release/flatshard [--device cuda --most-ranks 4] [MODEL...]

The models are those of the fixtures, but with four heads. Each mixture runs with a balance loss, and as MODEL-plain
without. GPU ranks share one GPU. Needs torch and transformers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from gpu_checks import FULLY_SHARDED, Failure, read_steps, within
from make_fixtures import FLAGS, MODELS, reference

# Ranks, and the tensor-parallel, context-parallel and expert-parallel sizes.
MESHES = [(2, 2, 1, 1), (4, 4, 1, 1), (2, 1, 2, 1), (4, 2, 2, 1), (8, 2, 2, 1)]
EXPERT_MESHES = [(1, 1, 1, 1), (2, 1, 1, 1), (4, 1, 1, 2), (4, 2, 1, 4), (4, 1, 2, 2), (8, 1, 1, 4), (8, 2, 2, 2)]
MIXTURES = ["qwen3_moe", "mixtral", "olmoe"]
FOUR_HEADS = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def record(name: str, folder: Path) -> None:
    architecture, config = MODELS[name.removesuffix("-plain")]
    if architecture in MIXTURES:
        config = config | {"output_router_logits": not name.endswith("-plain")}
    heads = {"n_embd": 64, "n_head": 4} if architecture == "gpt2" else FOUR_HEADS
    reference("make", architecture, folder, "--config", json.dumps(config | heads))
    reference("train", *flags_of(folder), "--metrics", folder / "pytorch.jsonl")


def flags_of(folder: Path) -> list[str]:
    return ["--model", str(folder), "--data-path", str(folder / "tokens.npy"), *FLAGS.split()]


def check(args: argparse.Namespace, folder: Path, mesh: tuple[int, ...], transport: str) -> bool:
    ranks, tensor, context, expert = mesh
    name = f"{folder.name}, {ranks} ranks, tensor {tensor}, context {context}, expert {expert}, {transport}"
    metrics = folder / name
    metrics.unlink(missing_ok=True)
    flags = f"--nproc-per-node {ranks} --tensor-model-parallel-size {tensor} --context-parallel-size {context}"
    flags += f" --expert-model-parallel-size {expert}"
    flags += f" --transport {transport} --device {args.device} --precision fp32 --no-save {FULLY_SHARDED}"
    flags += f" --exit-interval {args.steps}"
    command = [args.flatshard, "train", *flags_of(folder), *flags.split(), "--metrics", str(metrics)]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=args.timeout, check=False)
        if run.returncode != 0:
            raise Failure(run.stderr[-800:])
        verdict = within(
            read_steps(metrics), read_steps(folder / "pytorch.jsonl")[: args.steps], ("loss", "grad_norm"), 1e-4
        )
    except (Failure, subprocess.TimeoutExpired) as failure:
        print(f"FAILED {name}: {failure}", flush=True)
        return False
    print(f"ok     {name}: {verdict}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*MODELS, *(f"{name}-plain" for name in MIXTURES)])
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--most-ranks", type=int, default=8)
    parser.add_argument("--one-in", type=int, default=1, help="run only one in so many cases, spread over all models")
    parser.add_argument("--steps", type=int, default=10, help="compare only the first so many")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--references", type=Path, help="keep PyTorch's runs here, and reuse those that are there")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        results = []
        for index, name in enumerate(args.models):
            folder = Path(args.references or scratch, name)
            if not (folder / "pytorch.jsonl").exists():
                record(name, folder)
            meshes = EXPERT_MESHES if name.removesuffix("-plain") in MIXTURES else MESHES
            cases = list(product([mesh for mesh in meshes if mesh[0] <= args.most_ranks], ["collectives", "peer"]))
            results += [pool.submit(check, args, folder, *case) for case in cases[index % args.one_in :: args.one_in]]
        sys.exit(0 if all([result.result() for result in results]) else 1)


if __name__ == "__main__":
    main()
