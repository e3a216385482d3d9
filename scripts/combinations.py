#!/usr/bin/env python3
"""Draws whole `flatshard train` commands, each with a resume on another mesh, and compares them with one rank.

  combinations.py --flatshard target/release/flatshard --cases 500 --seed 0 [--device cuda]

One rank has the same model, objective, precision, adapters and optimizer. Each step's loss and gradient norm must be

  the same to the bit   in deterministic mode, without tensor, context or expert parallelism
  within 1e-4           in fp32
  within ROUNDED        in 16 bits or FP8, and under Muon or bf16 moments, which round to 16 bits

In that last row a rounding can change one of GRPO's samples, and so all after it. Such a run must only end with
finite numbers.
"""

import argparse
import json
import math
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "tests/fixtures/models"
STEPS = 4
ROUNDED = {"fp32": 1e-2, "fp16": 2e-2, "bf16": 5e-2, "fp8": 1e-1}

DATA = {
    "sft": "--data-path completions.jsonl --seq-length 48",
    "dpo": f"--data-path {ROOT / 'tests/fixtures/objectives/pairs.jsonl'}",
    "grpo": "--data-path completions.jsonl --grpo-group-size 3 --max-new-tokens 5 --reward-command ./reward",
}


@dataclass
class Mesh:
    flags: str
    cuts_the_model: bool


@dataclass
class Case:
    family: str
    job: str
    meshes: list[Mesh]
    # None if only finite numbers are asked for.
    tolerance: float | None


def draw_mesh(rng: random.Random, config: dict[str, int], most_ranks: int) -> Mesh:
    def divisor(*numbers: int, chance: float) -> int:
        sizes = [size for size in range(2, most_ranks + 1) if all(number % size == 0 for number in numbers)]
        return rng.choice(sizes) if sizes and rng.random() < chance else 1

    heads = config.get("num_attention_heads") or config["n_head"]
    experts = config.get("num_local_experts") or config.get("num_experts") or 1
    ranks = rng.randint(1, most_ranks)
    tensor = divisor(ranks, heads, chance=0.5)
    context = divisor(ranks // tensor, heads // tensor, chance=0.5)
    replicas = divisor(ranks // tensor // context, chance=0.3)
    expert = divisor(ranks // replicas, experts, chance=0.6)
    offloaded = [what for what in ("optimizer", "weights", "grads", "activations") if rng.random() < 0.2]
    choices = {
        "nproc-per-node": ranks,
        "tensor-model-parallel-size": tensor,
        "context-parallel-size": context,
        "expert-model-parallel-size": expert,
        "replicas": replicas,
        "outer-dp-sharding-strategy": rng.choice(["no_shard", "optim"]),
        "data-parallel-sharding-strategy": rng.choice(["no_shard", "optim", "optim_grads", "optim_grads_params"]),
        "keep-gathered": rng.choice(["never", "backward", "step"]),
        "transport": rng.choice(["collectives", "peer"]),
        "offload": ",".join(offloaded) or "none",
        "recompute": rng.choice(["true", "false"]),
        "prefetch": rng.randint(0, 2),
    }
    return Mesh(" ".join(f"--{flag}={value}" for flag, value in choices.items()), tensor * context * expert > 1)


def draw(seed: int, most_ranks: int) -> Case:
    rng = random.Random(seed)
    family = rng.choice(sorted(path.name for path in MODELS.iterdir() if path.is_dir()))
    objective = rng.choice(["sft", "sft", "dpo", "grpo"])
    if family == "bidirectional" and objective == "grpo":
        # It cannot generate.
        objective = "sft"
    precision = rng.choice(["fp32", "fp32", "fp32", "bf16", "fp16", "fp8"])
    optimizer = rng.choice(["adam", "adam", "sgd", "muon"])
    moments = rng.choice(["fp32", "fp32", "fp32", "bf16"])
    is_deterministic = rng.random() < 0.5
    job = f"--model model --objective {objective} {DATA[objective]} --precision {precision} --optimizer {optimizer}"
    job += f" --optimizer-state-dtype {moments} --train-iters {STEPS} --lr 1e-3 --seed {seed}"
    job += f" --global-batch-size {rng.randint(2, 5)} --micro-batch-size {rng.randint(1, 2)}"
    for flag, is_given in [
        ("--deterministic-mode", is_deterministic),
        ("--lora-rank 4", rng.random() < 0.3),
        ("--pack", rng.random() < 0.3),
        ("--hidden-dropout 0.1", rng.random() < 0.2),
        ("--decoupled-lr 3e-3", rng.random() < 0.2),
        ("--grpo-kl-beta 0.1 --grpo-iterations 2", objective == "grpo" and rng.random() < 0.5),
    ]:
        job += f" {flag}" if is_given else ""

    config = json.loads((MODELS / family / "config.json").read_text())
    meshes = [draw_mesh(rng, config, most_ranks) for _ in range(2)]
    if is_deterministic and not any(mesh.cuts_the_model for mesh in meshes):
        return Case(family, job, meshes, 0)
    if precision == "fp32" and optimizer != "muon" and moments == "fp32":
        return Case(family, job, meshes, 1e-4)
    return Case(family, job, meshes, None if objective == "grpo" else ROUNDED[precision])


def prepare(folder: Path, family: str) -> None:
    """A model whose tokens are bytes, records that serve as completions and as prompts, and a reward for short text."""
    model = shutil.copytree(MODELS / family, folder / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(ROOT / "tests/released/chats/step-00000005" / name, model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"eos_token_id": 256}))
    records = [
        {"prompt": f"{number} is" + " ah" * (number % 5), "completion": " so" * (number % 7)} for number in range(60)
    ]
    (folder / "completions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "reward").write_text("#!/bin/sh\nwhile read -r line; do echo -${#line}; done\n")
    (folder / "reward").chmod(0o755)


def largest_gap(got: Path, want: Path) -> float:
    steps = [[json.loads(line) for line in path.read_text().splitlines()] for path in (got, want)]
    if any(len(run) != STEPS for run in steps):
        return math.inf
    gap = 0.0
    for a, b in zip(*steps, strict=True):
        # fp16 skips a step whose gradient overflows.
        if a["grad_norm"] is None and b["grad_norm"] is None and "loss_scale" in b:
            continue
        if None in (a["loss"], b["loss"], a["grad_norm"], b["grad_norm"]):
            return math.inf
        # GRPO's loss is a difference of terms of about 1.
        scale = 1.0 if "reward" in b else abs(b["loss"])
        gap = max(gap, abs(a["loss"] - b["loss"]) / scale)
        gap = max(gap, abs(a["grad_norm"] - b["grad_norm"]) / max(b["grad_norm"], 1e-6))
    return gap


def check(args: argparse.Namespace, seed: int) -> tuple[Case, float, str]:
    """With the largest gap, and why the case fails if it does."""
    case = draw(seed, args.ranks)
    first, second = case.meshes
    commands = [
        f"{case.job} --no-save --metrics want.jsonl",
        f"{case.job} {first.flags} --save run --metrics got.jsonl --exit-interval {STEPS // 2}",
        f"{case.job} {second.flags} --save run --load run --metrics got.jsonl",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch), case.family)
        for flags in commands:
            command = [args.flatshard, "train", "--device", args.device, "--threads=1", "--data-cache-path=cache"]
            try:
                ended = subprocess.run(command + shlex.split(flags), cwd=scratch, capture_output=True, timeout=120)
            except subprocess.TimeoutExpired:
                return case, math.inf, f"no end to: {flags}"
            if ended.returncode != 0:
                return case, math.inf, f"{flags}\n  {ended.stderr.decode().splitlines()[-1]}"
        gap = largest_gap(Path(scratch, "got.jsonl"), Path(scratch, "want.jsonl"))
    passes = math.isfinite(gap) if case.tolerance is None else gap <= case.tolerance
    return (
        case,
        gap,
        "" if passes else f"a gap of {gap:.1e}, and {case.tolerance} is allowed:\n  " + "\n  ".join(commands[1:]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatshard", required=True, type=os.path.abspath)
    parser.add_argument("--cases", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0, help="of the first case; with --cases 1 it replays one")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=6, help="the most that a mesh has")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases at once")
    args = parser.parse_args()

    seeds = range(args.seed, args.seed + args.cases)
    gaps: dict[float | None, list[float]] = {}
    failures = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        for seed, (case, gap, why) in zip(seeds, pool.map(lambda seed: check(args, seed), seeds), strict=True):
            if why:
                failures += 1
                print(f"FAILED seed {seed}, {case.family}: {why}", flush=True)
            else:
                gaps.setdefault(case.tolerance, []).append(gap)
    for tolerance, found in gaps.items():
        outcome = (
            "end with finite numbers" if tolerance is None else f"are within {max(found):.1e}, of {tolerance} allowed"
        )
        print(f"{len(found)} cases {outcome}")
    sys.exit(f"{failures} of {args.cases} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
