#!/usr/bin/env python3
"""Speed, memory and routing of mixtures of experts.

experts.py --flatshard target/release/flatshard one   moe-3b on one GPU, beside compiled FSDP2 with grouped_mm
experts.py --flatshard target/release/flatshard node  Qwen3-30B-A3B on a node's GPUs, or as a simulated rank of 8
"""

import argparse

from runs import MODELS, Result, add_node, measure, median, peer, time_steps

# With neither a balance loss nor a learning rate, the routing stays as it is.
OWN_FLAGS = "--mock-data --moe-aux-loss-coeff 0"


def row(name: str, speed: float, result: Result, peer_speed: float | None = None) -> None:
    ratio = f"{speed / peer_speed:.2f}×" if peer_speed else ""
    busiest = result.last_step["busiest_expert_share"]
    print(f"| {name} | {speed:,.0f} | {ratio} | {result.driver_gib:.1f} | {busiest:.1%} |", flush=True)


def one(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'moe-3b.json'} --seq-length 4096 --micro-batch-size 4 --global-batch-size 16"
    before = measure(args.flatshard, f"{job} {OWN_FLAGS}", args.steps)
    fsdp2 = time_steps(f"{peer('throughput.py')} fsdp2-grouped-mm {job} --keep-gathered", args.steps)
    own = median([before, measure(args.flatshard, f"{job} {OWN_FLAGS}", args.steps)])
    row("FSDP2", fsdp2.tokens_per_s, fsdp2)
    row("flatshard", own.tokens_per_s, own, fsdp2.tokens_per_s)
    for flags in ("--no-gradient-accumulation-fusion", "--precision fp8"):
        variant = measure(args.flatshard, f"{job} {OWN_FLAGS} {flags}", args.steps)
        row(f"`{flags}`", variant.tokens_per_s, variant, fsdp2.tokens_per_s)


def node(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'qwen3-30b-a3b.json'} --seq-length 4096 --global-batch-size {4 * args.node.ranks}"
    result = measure(args.flatshard, f"{job} {OWN_FLAGS} {args.node.flags()}", args.steps)
    row(str(args.node), args.node.rank_speed(result), result)


def main() -> None:
    works = {"one": one, "node": node}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--steps", type=int, default=4)
    add_node(parser)
    args = parser.parse_args()
    print("| run | tokens/s | against the peer | GiB, by the driver | busiest expert |")
    print("|---|--:|--:|--:|--:|")
    works[args.work](args)


if __name__ == "__main__":
    main()
