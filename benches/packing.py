#!/usr/bin/env python3
"""Counted tokens/s on short chats, with default flags and with --pack, at equal tokens a step.

  packing.py --flatshard target/release/flatshard --model benches/models/llama-1b.json

The chats are random tokens, 100 to 700 of them, of which the last three quarters count. The two kinds of run alternate.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from runs import measure

WARM_UP_STEPS = 3


def write_chats(path: Path, count: int) -> None:
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            ids = generator.choices(range(1000), k=generator.randint(100, 700))
            prompt = len(ids) // 4
            print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=file)


def speed_and_size(args: argparse.Namespace, scratch: Path, flags: str) -> tuple[float, float]:
    """Counted tokens a second, and a step."""
    flags += f" --model {args.model} --seq-length {args.seq_length}"
    flags += f" --data-path {scratch / 'chats.jsonl'} --data-cache-path {scratch / 'cache'}"
    result = measure(args.flatshard, flags, args.steps - WARM_UP_STEPS, WARM_UP_STEPS)
    return result.tokens_per_s, result.tokens_per_s * result.step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--seq-length", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=16, help="the global batch under --pack")
    parser.add_argument("--micro-batch-sizes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    print("| micro-batch | counted tokens a step | default | `--pack` | the default's speed-up |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_chats(scratch / "chats.jsonl", args.steps * args.rows * args.seq_length // 300)
        for size in args.micro_batch_sizes:
            packed_speeds = []
            plain_speeds = []
            for _ in range(args.repeats):
                flags = f"--micro-batch-size {size} --global-batch-size"
                speed, packed_tokens = speed_and_size(args, scratch, f"{flags} {args.rows} --pack")
                packed_speeds.append(speed)
                speed, plain_tokens = speed_and_size(args, scratch, f"{flags} {round(packed_tokens / 300)}")
                plain_speeds.append(speed)
            plain = statistics.median(plain_speeds)
            packed = statistics.median(packed_speeds)
            tokens = f"{plain_tokens:,.0f} and {packed_tokens:,.0f}"
            print(f"| {size} | {tokens} | {plain:,.0f} | {packed:,.0f} | {plain / packed:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
