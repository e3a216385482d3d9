#!/usr/bin/env python3
"""Writes trainer/tests/fixtures/rates.jsonl: each step's learning rate from Megatron's and Transformers' schedulers.

Needs torch, transformers and megatron-core.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from reference import make_scheduler

OUT = Path(__file__).resolve().parent.parent / "trainer/tests/fixtures/rates.jsonl"
LR, STEPS, BATCH = 0.003, 12, 4

RUNS: list[dict[str, float]] = [
    {"train-iters": STEPS},
    {"train-iters": STEPS, "lr-warmup-iters": 3, "min-lr": 0.0002},
    {"train-iters": STEPS, "lr-warmup-iters": 2, "lr-decay-iters": 7, "min-lr": 0.001},
    {"train-iters": STEPS, "lr-warmup-iters": 14, "lr-decay-iters": 30},
    {"train-iters": STEPS, "lr-warmup-fraction": 0.3},
    {"train-samples": STEPS * BATCH - 2, "lr-warmup-fraction": 0.25},
]


def new_optimizer() -> Any:
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=LR)


def megatron(style: str, run: dict[str, float]) -> list[float]:
    """Its scheduler counts samples."""
    decay = run.get("train-samples") or run.get("lr-decay-iters", STEPS) * BATCH
    warmup = run.get("lr-warmup-fraction", 0) * decay + run.get("lr-warmup-iters", 0) * BATCH
    optimizer = new_optimizer()
    scheduler = OptimizerParamScheduler(
        optimizer, 0.0, LR, run.get("min-lr", 0.0), warmup, decay, style, 0.0, 0.0, 1, "constant"
    )
    rates = []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(BATCH)
    return rates


def transformers(style: str, run: dict[str, float]) -> list[float]:
    optimizer = new_optimizer()
    flags = argparse.Namespace(
        lr_decay_style=style,
        train_iters=STEPS,
        lr_warmup_iters=run.get("lr-warmup-iters", 0),
        min_lr=run.get("min-lr", 0.0),
    )
    scheduler = make_scheduler(flags, optimizer)
    rates = []
    for _ in range(STEPS):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


def main() -> None:
    with OUT.open("w") as out:
        for style in ("constant", "linear", "cosine"):
            for run in RUNS:
                flags = f"--lr {LR} --global-batch-size {BATCH} --lr-decay-style {style}"
                flags += "".join(f" --{flag} {value}" for flag, value in run.items())
                transformers_has_it = run.keys() <= {"train-iters", "lr-warmup-iters", "min-lr"}
                for peer in [megatron, transformers] if transformers_has_it else [megatron]:
                    print(json.dumps({"peer": peer.__name__, "flags": flags, "rates": peer(style, run)}), file=out)


if __name__ == "__main__":
    main()
