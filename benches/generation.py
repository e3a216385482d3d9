#!/usr/bin/env python3
"""Generation of llama-1b on one GPU in bf16, beside Transformers' `generate` and the floor; and what exactness costs.

Each sample has 128 tokens of prompt and 256 new ones. The floor is one decoding pass at 256 tokens of context, as only
its matmuls and attention in a CUDA graph: prompts, norms and sampling cost nothing there.

Build the program that --program names with `cargo bench --bench generate --no-run`. Needs torch and transformers.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from peers.floor import Work, capture, random
from runs import MODELS
from transformers import AutoConfig, AutoModelForCausalLM

CONFIG = MODELS / "llama-1b.json"
PROMPT = 128
NEW = 256


def seconds(work: Callable[[], object], repeats: int) -> float:
    took = 0.0
    # The first round warms up.
    for _ in range(2):
        begun = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        took = (time.perf_counter() - begun) / repeats
    return took


def floor(samples: int) -> float:
    c = SimpleNamespace(**json.loads(CONFIG.read_text()))
    q, kv = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim

    def linear(inputs: int, outputs: int) -> Work:
        x, weight = random(samples, inputs), random(outputs, inputs) * 0.02
        return lambda: x @ weight.T

    def attention() -> Work:
        # The queries of a group are rows of one product, so its keys are read once.
        rows = (q // kv, PROMPT + NEW // 2, PROMPT + NEW // 2)
        operands = [random(samples, count, c.num_key_value_heads, c.head_dim).transpose(1, 2) for count in rows]
        return lambda: F.scaled_dot_product_attention(operands[0], operands[1], operands[2])

    # Each block has its own tensors, which would otherwise stay in the L2 cache.
    work = [linear(c.hidden_size, c.vocab_size)]
    for _ in range(c.num_hidden_layers):
        work += [linear(c.hidden_size, q + 2 * kv), attention(), linear(q, c.hidden_size)]
        work += [linear(c.hidden_size, 2 * c.intermediate_size), linear(c.intermediate_size, c.hidden_size)]
    return samples / seconds(capture(work).replay, 500)


def transformers(samples: int) -> float:
    model_class: Any = AutoModelForCausalLM
    with torch.device("cuda"):
        model = model_class.from_config(AutoConfig.for_model(**json.loads(CONFIG.read_text())), dtype=torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (samples, PROMPT), device="cuda")
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW, "max_new_tokens": NEW, "pad_token_id": 0}
    return samples * NEW / seconds(lambda: model.eval().generate(ids, attention_mask=ids >= 0, **options), 1)


def flatshard(program: str, samples: int, *switches: str) -> dict[str, float]:
    torch.cuda.empty_cache()
    output = subprocess.run([program, CONFIG, str(samples), *switches], check=True, stdout=subprocess.PIPE).stdout
    result: dict[str, float] = json.loads(output)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--program", required=True)
    args = parser.parse_args()
    print("| samples | tokens/s | floor | share | deterministic | its cost |\n|---|---|---|---|---|---|")
    for samples in (1, 64, 256):
        limit = floor(samples)
        plain, exact = (flatshard(args.program, samples, *mode)["tokens_per_s"] for mode in ([], ["deterministic"]))
        cells = f"{plain:,.0f} | {limit:,.0f} | {plain / limit:.0%} | {exact:,.0f} | {plain / exact:.2f}×"
        print(f"| {samples} | {cells} |", flush=True)
    peer = transformers(256)
    print(f"\nTransformers' generate, 256 samples: {peer:,.0f} tokens/s; flatshard is {plain / peer:.1f}× that")
    for mode in ([], ["deterministic"]):
        print("a step of GRPO, 32 × 8 samples", *mode, flatshard(args.program, 256, "grpo", *mode), flush=True)


if __name__ == "__main__":
    main()
