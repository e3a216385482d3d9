#!/usr/bin/env python3
"""What odd sizes and default flags cost on one GPU, in runs that alternate.

shapes.py --flatshard target/release/flatshard odd        published odd sizes, beside the next aligned ones
shapes.py --flatshard target/release/flatshard sweep      the same for random models
shapes.py --flatshard target/release/flatshard defaults   default flags, beside the best of several set by hand
"""

import argparse
import json
import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from runs import MODELS, add_node, alternate, measure

Config = dict[str, Any]

GPT2: Config = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}
WIDTHS = ("hidden_size", "intermediate_size", "vocab_size")
STRATEGY = "--data-parallel-sharding-strategy"


def model(name: str) -> Config:
    config: Config = json.loads((MODELS / f"{name}.json").read_text())
    return config


def aligned(config: Config) -> Config:
    """The next model up whose widths are multiples of 64."""
    return config | {key: -(-config[key] // 64) * 64 for key in WIDTHS if key in config}


def beside_aligned(args: argparse.Namespace, works: list[tuple[str, Config, str]]) -> None:
    """Each work has a name, a model and flags."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = []
        for index, (_, config, flags) in enumerate(works):
            paths = [Path(folder, f"{index}-{kind}.json") for kind in ("odd", "aligned")]
            for path, variant in zip(paths, (config, aligned(config)), strict=True):
                path.write_text(json.dumps(variant))
            pairs.append([f"--model {path} --mock-data {flags}" for path in paths])
        if args.compile_together > 1:
            with ThreadPoolExecutor(args.compile_together) as pool:
                list(pool.map(lambda run: measure(args.flatshard, run, 1), [run for pair in pairs for run in pair]))

        shares = []
        for (name, _, _), pair in zip(works, pairs, strict=True):
            found, neighbour = (run.tokens_per_s for run in alternate(args.flatshard, pair, args.steps, args.repeats))
            shares.append(found / neighbour)
            print(f"| {name} | {found:,.0f} | {neighbour:,.0f} | {shares[-1]:.1%} |", flush=True)
    print(f"\nleast {min(shares):.1%}, mean {sum(shares) / len(shares):.1%}")


def odd(args: argparse.Namespace) -> None:
    llama = model("llama-1b")
    flags = f"--seq-length 2048 --micro-batch-size 4 --global-batch-size 16 --precision {args.precision}"
    changes = [("vocab_size", 128257), ("intermediate_size", 8190), ("intermediate_size", 5461)]
    works = [(f"llama-1b, {key} {size:,}", llama | {key: size}, flags) for key, size in changes]
    flags = f"--seq-length 1024 --micro-batch-size 16 --global-batch-size 64 --precision {args.precision}"
    beside_aligned(args, [*works, ("GPT-2, vocab_size 50,257", GPT2 | {"vocab_size": 50257}, flags)])


def random_model(generator: random.Random) -> Config:
    """Sized by the usual rules: heads of a usual size, and an MLP of 8/3 to 4 times their width that nobody rounded."""
    head_dim = generator.choice([48, 64, 64, 72, 80, 96, 100, 112, 128, 128, 160, 256])
    group = generator.choice([1, 2, 3, 4])
    kv_heads = max(1, round(generator.randint(768, 3072) / head_dim / group))
    hidden = kv_heads * group * head_dim
    return {
        "model_type": generator.choice(["llama", "mistral", "qwen2", "qwen3"]),
        "hidden_size": hidden,
        "intermediate_size": int(hidden * generator.uniform(8 / 3, 4)),
        "num_hidden_layers": 4,
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": generator.randint(30_000, 64_000),
        "tie_word_embeddings": generator.random() < 0.5,
    }


def sweep(args: argparse.Namespace) -> None:
    """Every fourth model runs in FP8."""
    generator = random.Random(args.seed)
    works = []
    for index in range(args.models):
        config = random_model(generator)
        precision = "fp8" if index % 4 == 3 else "bf16"
        name = "{model_type}, {num_attention_heads} heads of {head_dim}, MLP {intermediate_size}, {vocab_size} tokens"
        flags = f"--seq-length 2048 --micro-batch-size 4 --global-batch-size 4 --precision {precision}"
        works.append((f"{name.format(**config)}, {precision}", config, flags))
    beside_aligned(args, works)


def defaults(args: argparse.Namespace) -> None:
    small = f"--model {MODELS / 'llama-1b.json'} --seq-length 1024"
    large = f"--model {MODELS / 'llama-8b.json'} --seq-length 2048"
    node, ranks = args.node.flags(), args.node.ranks
    shardings = [f"{STRATEGY} optim", f"{STRATEGY} optim_grads", f"{STRATEGY} optim_grads_params --keep-gathered step"]
    jobs = {
        "llama-1b, 8 × 1024": (f"{small} --global-batch-size 8", [f"--micro-batch-size {size}" for size in (4, 8)]),
        f"the same as {args.node}": (
            f"{small} --global-batch-size {8 * ranks} {node}",
            [f"--micro-batch-size 8 {sharding}" for sharding in shardings],
        ),
        f"llama-8b, 4 × 2048 as {args.node}": (
            f"{large} --global-batch-size {4 * ranks} {node}",
            [f"--micro-batch-size 4 {sharding}" for sharding in shardings] + [f"--micro-batch-size 2 {shardings[0]}"],
        ),
    }
    for name, (job, by_hand) in jobs.items():
        runs = [f"{job} --mock-data {flags}" for flags in ("", *by_hand)]
        default, *others = alternate(args.flatshard, runs, args.steps, args.repeats)
        best, flags = max((run.tokens_per_s, flags) for run, flags in zip(others, by_hand, strict=True))
        chosen = re.findall("chosen for speed and memory: (.*)", default.log)
        cells = f"{default.tokens_per_s:,.0f} | {best:,.0f} | {default.tokens_per_s / best:.1%}"
        print(f"| {name}: chose {chosen}; best {flags} | {cells} |", flush=True)


def main() -> None:
    works = {"odd": odd, "sweep": sweep, "defaults": defaults}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--precision", default="bf16", help="of the odd sizes")
    parser.add_argument("--models", type=int, default=40, help="in the sweep")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--compile-together", type=int, default=1, help="first compile in so many runs at once")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2)
    add_node(parser)
    args = parser.parse_args()
    print("| work | tokens/s | its reference | share |")
    print("|---|--:|--:|--:|")
    works[args.work](args)


if __name__ == "__main__":
    main()
