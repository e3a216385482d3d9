#!/usr/bin/env python3
"""Tokens/s and memory under both transports, in runs that alternate.

transports.py --flatshard target/release/flatshard node     llama-8b on a node's GPUs, or as a simulated rank of 8
transports.py --flatshard target/release/flatshard uneven   CPU ranks, on samples of very uneven length
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from runs import MODELS, NVLINK, add_node, alternate


def compare(args: argparse.Namespace, work: str, flags: str) -> None:
    runs = [f"{flags} --transport {transport}" for transport in ("collectives", "peer")]
    default, peer = alternate(args.flatshard, runs, args.steps, args.repeats)
    speeds = f"{args.node.rank_speed(default):,.0f} | {args.node.rank_speed(peer):,.0f}"
    ratio = peer.tokens_per_s / default.tokens_per_s
    print(f"| {work} | {speeds} | {ratio:.3f}× | {default.buffer_gib:.2f} | {peer.buffer_gib:.2f} |", flush=True)


def node(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'llama-8b.json'} --mock-data --precision {args.precision}"
    job += f" --micro-batch-size 1 --global-batch-size {2 * args.node.ranks}"
    job += " --data-parallel-sharding-strategy optim_grads_params --keep-gathered never"
    for link in args.links if args.node.is_simulated else [0]:
        for tokens in args.tokens:
            work = f"{args.node}, {tokens} tokens" + (f", {link} GB/s" if link else "")
            compare(args, work, f"{job} --seq-length {tokens} {args.node.flags(link)}")


def uneven(args: argparse.Namespace) -> None:
    """Four of five samples have 16 to 64 tokens, and the others 256 to 512."""
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((MODELS / "llama-135m.json").read_text()) | {"num_hidden_layers": 6, "vocab_size": 4096}
        Path(folder, "config.json").write_text(json.dumps(config))
        with Path(folder, "samples.jsonl").open("w") as file:
            for _ in range(4096):
                length = generator.randint(16, 64) if generator.random() < 0.8 else generator.randint(256, 512)
                ids = generator.choices(range(4096), k=length)
                print(json.dumps({"input_ids": ids, "labels": ids}), file=file)
        flags = f"--model {folder}/config.json --data-path {folder}/samples.jsonl --data-cache-path {folder}/cache"
        flags += f" --device cpu --nproc-per-node {args.ranks} --seq-length 512 --micro-batch-size 1"
        for samples in (4, 16):
            compare(args, f"{samples} samples a rank", f"{flags} --global-batch-size {samples * args.ranks}")


def main() -> None:
    works = {"node": node, "uneven": uneven}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--links", type=int, nargs="+", default=[NVLINK], help="simulated, in GB/s; 0 is no limit")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192], help="of a micro-batch")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--ranks", type=int, default=2, help="on the CPU")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2)
    add_node(parser)
    args = parser.parse_args()
    print("| work | collectives, tokens/s | peer, tokens/s | peer's speed | collectives, GiB | peer, GiB |")
    print("|---|--:|--:|--:|--:|--:|")
    works[args.work](args)


if __name__ == "__main__":
    main()
