#!/usr/bin/env python3
"""Speed, memory and routing of mixtures of experts.

experts.py --flatshard target/release/flatshard one    moe-3b on one GPU: default, without fusion, and in FP8
experts.py --flatshard target/release/flatshard peer   the same beside compiled FSDP2 with grouped_mm
experts.py --flatshard target/release/flatshard eight  Qwen3-30B-A3B as a simulated rank 0 of 8
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from runs import MODELS, WARM_UP_STEPS

ONE = f"--model {MODELS / 'moe-3b.json'} --seq-length 4096 --micro-batch-size 4 --global-batch-size 16"
EIGHT = f"--model {MODELS / 'qwen3-30b-a3b.json'} --seq-length 4096 --global-batch-size 32"
PEER = Path(__file__).resolve().parent / "peers/throughput.py"


def row(name: str, command: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        words = f"{command} --train-iters {WARM_UP_STEPS + steps} --metrics {metrics}".split()
        run = subprocess.run(words, check=False, capture_output=True, text=True)
        if run.returncode != 0:
            raise RuntimeError(f"{command}\n{run.stderr[-3000:]}")
        lines: list[dict[str, Any]] = [json.loads(line) for line in metrics.read_text().splitlines()]
    tokens = sum(line["counted_tokens"] for line in lines[WARM_UP_STEPS:])
    seconds = lines[-1]["time"] - lines[WARM_UP_STEPS - 1]["time"]
    gib, busiest = lines[-1]["gpu_memory_bytes"] / 2**30, lines[-1]["busiest_expert_share"]
    print(f"| {name} | {tokens / seconds:,.0f} | {gib:.1f} | {busiest:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["one", "peer", "eight"])
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    # The weights must stay as they are, so that the routing does.
    train = f"{args.flatshard} train --mock-data --lr 1e-20 --no-save --moe-aux-loss-coeff 0"
    print("| run | tokens/s | GiB by the driver | busiest expert |")
    print("|---|--:|--:|--:|")
    if args.work == "eight":
        row("one rank's share of eight", f"{train} {EIGHT} --pretend-world 8 --pretend-link 350", args.steps)
        return
    row("flatshard", f"{train} {ONE}", args.steps)
    if args.work == "peer":
        row("FSDP2", f"{sys.executable} {PEER} fsdp2-grouped-mm {ONE} --keep-gathered", args.steps)
        return
    for flags in ("--no-gradient-accumulation-fusion", "--precision fp8"):
        row(f"`{flags}`", f"{train} {ONE} {flags}", args.steps)


if __name__ == "__main__":
    main()
