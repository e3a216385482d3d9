#!/usr/bin/env python3
"""Draws whole `flatshard train` commands, each with a resume on another mesh, and compares them with one rank.

  combinations.py --flatshard target/release/flatshard --cases 500 --seed 0 [--device cuda]

One rank has the same model, objective, precision, adapters and optimizer. Each step's loss and gradient norm must be

  the same to the bit   in deterministic mode, without tensor, context or expert parallelism
  within 1e-4           in fp32
  within ROUNDED        in 16 bits or FP8, and under Muon or bf16 moments, which round to 16 bits

In that last row a rounding can decide between two tokens of a sample of GRPO, and the runs then learn from other data.
From that step on, their numbers must only be finite. The summary counts such steps, and most must be compared.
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
from typing import Any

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
    tolerance: float
    samples_may_differ: bool = False


@dataclass
class Outcome:
    gap: float
    compared_steps: int = STEPS
    failure: str = ""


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
    # A rounding would decide whether a token is clipped, and with that its whole gradient. The cases above do clip.
    job += " --grpo-epsilon 1000" if "--grpo-iterations" in job else ""
    return Case(family, job, meshes, ROUNDED[precision], samples_may_differ=objective == "grpo")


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


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def steps_with_equal_samples(got: Path, want: Path) -> int:
    pairs = zip(read_lines(got), read_lines(want), strict=True)
    return int(next((b["step"] - 1 for a, b in pairs if a != b), STEPS))


def largest_gap(got: Path, want: Path, compared_steps: int) -> float:
    steps = [read_lines(got), read_lines(want)]
    if any(len(run) != STEPS for run in steps):
        return math.inf
    gap = 0.0
    for a, b in zip(*steps, strict=True):
        # fp16 skips a step whose gradient overflows.
        if a["grad_norm"] is None and b["grad_norm"] is None and "loss_scale" in b:
            continue
        if None in (a["loss"], b["loss"], a["grad_norm"], b["grad_norm"]):
            return math.inf
        if b["step"] > compared_steps:
            continue
        # GRPO's loss is a difference of terms of about 1.
        scale = 1.0 if "reward" in b else abs(b["loss"])
        gap = max(gap, abs(a["loss"] - b["loss"]) / scale)
        gap = max(gap, abs(a["grad_norm"] - b["grad_norm"]) / max(b["grad_norm"], 1e-6))
    return gap


def check(args: argparse.Namespace, case: Case) -> Outcome:
    first, second = case.meshes
    commands = [
        ("want", f"{case.job} --no-save"),
        ("got", f"{case.job} {first.flags} --save run --exit-interval {STEPS // 2}"),
        ("got", f"{case.job} {second.flags} --save run --load run"),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder, case.family)
        for side, flags in commands:
            command = [args.flatshard, "train", "--device", args.device, "--threads=1", "--data-cache-path=cache"]
            command += ["--metrics", f"{side}.jsonl", *shlex.split(flags)]
            command += ["--completions", f"{side}-samples.jsonl"] if case.samples_may_differ else []
            try:
                ended = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
            except subprocess.TimeoutExpired:
                return Outcome(math.inf, failure=f"no end to: {flags}")
            if ended.returncode != 0:
                return Outcome(math.inf, failure=f"{flags}\n  {ended.stderr.decode().splitlines()[-1]}")
        compared_steps = STEPS
        if case.samples_may_differ:
            compared_steps = steps_with_equal_samples(folder / "got-samples.jsonl", folder / "want-samples.jsonl")
        gap = largest_gap(folder / "got.jsonl", folder / "want.jsonl", compared_steps)
    if gap <= case.tolerance:
        return Outcome(gap, compared_steps)
    shown = "".join(f"\n  {flags}" for _, flags in commands[1:])
    return Outcome(gap, failure=f"a gap of {gap:.1e}, and {case.tolerance} is allowed:{shown}")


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
    cases = [draw(seed, args.ranks) for seed in seeds]
    gaps: dict[float, list[float]] = {}
    failures = 0
    uncompared_steps = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        for seed, case, outcome in zip(seeds, cases, pool.map(lambda case: check(args, case), cases), strict=True):
            uncompared_steps += STEPS - outcome.compared_steps
            if outcome.failure:
                failures += 1
                print(f"FAILED seed {seed}, {case.family}: {outcome.failure}", flush=True)
            else:
                gaps.setdefault(case.tolerance, []).append(outcome.gap)
    for tolerance, found in sorted(gaps.items()):
        print(f"{len(found)} cases are within {max(found):.1e}, of {tolerance} allowed")
    rounded_steps = STEPS * sum(case.samples_may_differ for case in cases)
    print(f"of {rounded_steps} steps of GRPO with roundings, {uncompared_steps} had other samples")
    # A few cases may all be unlucky.
    if uncompared_steps > max(rounded_steps / 2, 4 * STEPS):
        sys.exit("that is too many for roundings")
    sys.exit(f"{failures} of {args.cases} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
