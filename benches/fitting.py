#!/usr/bin/env python3
"""Speed and memory of the ways to fit a job on one GPU, beside PyTorch's.

lora     llama-8b at rank 16, also in 22 GiB, and PEFT
offload  llama-1b with all but its activations on the host, and FSDP2's CPUOffloadPolicy
8b       all of llama-8b with bf16 moments on an 80 GB card, and as a simulated resident rank of 8
3b       all of llama-3b in 12 GiB, which stops, saves and resumes
muon     torch.optim.Muon's step on llama-1b, to set beside `cargo bench -p flatshard-fsdp --bench muon`
link     the speed of the bus to the host, which bounds all offload
quality  the validation loss of llama-135m after 1,000 steps on --tokens, with each optimizer
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from runs import MODELS

PEER = f"{sys.executable} {Path(__file__).resolve().parent / 'peers/workloads.py'}"


def shape(model: str, rounds: int, samples: int) -> str:
    sizes = f"--seq-length 2048 --micro-batch-size {samples} --global-batch-size {rounds * samples}"
    return f"--model {MODELS / model}.json {sizes}"


def run(command: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        done = subprocess.run([*command.split(), "--metrics", metrics], check=False, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"{command}\n{done.stderr[-3000:]}")
        for line in done.stderr.splitlines():
            if line.startswith(("chosen", "--offload", "saved step", "resuming")):
                print(line, file=sys.stderr)
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def seconds_a_step(lines: list[dict[str, Any]], warm_up: int) -> float:
    return float(lines[-1]["time"] - lines[warm_up - 1]["time"]) / (len(lines) - warm_up)


def row(name: str, command: str, warm_up: int, steps: int) -> None:
    lines = run(f"{command} --train-iters {warm_up + steps}")
    speed = lines[-1]["counted_tokens"] / seconds_a_step(lines, warm_up)
    print(f"| {name} | {speed:,.0f} tokens/s | {lines[-1]['gpu_memory_bytes'] / 2**30:.1f} GiB |", flush=True)


def lora(train: str, with_peer: bool) -> None:
    job = shape("llama-8b", 2, 2)
    row("LoRA", f"{train} --no-save {job} --lora-rank 16", 2, 6)
    row("LoRA in 22 GiB", f"{train} --no-save {job} --lora-rank 16 --gpu-memory 22GiB", 2, 4)
    if with_peer:
        row("PEFT", f"{PEER} peft {job}", 2, 6)


def offload(train: str, with_peer: bool) -> None:
    job = shape("llama-1b", 4, 4)
    for flags in ("--offload optimizer,weights,grads", "--gpu-memory 11GiB"):
        row(f"`{flags}`", f"{train} --no-save {job} {flags}", 2, 3)
    if with_peer:
        row("FSDP2 with CPUOffloadPolicy", f"{PEER} offload {job}", 1, 1)


def whole_8b(train: str, _: bool) -> None:
    job = f"{train} --no-save --model {MODELS / 'llama-8b.json'} --seq-length 2048 --optimizer-state-dtype bf16"
    row("8B on an 80 GB card", f"{job} --global-batch-size 64 --gpu-memory 79GiB", 2, 1)
    row("8B as a simulated rank of 8", f"{job} --global-batch-size 512 --gpu-memory 79GiB --pretend-world 8", 1, 1)


def whole_3b(train: str, _: bool) -> None:
    job = f"{train} --model {MODELS / 'llama-3b.json'} --seq-length 2048 --global-batch-size 16 --gpu-memory 12GiB"
    with tempfile.TemporaryDirectory() as folder:
        run(f"{job} --save {folder} --train-iters 4 --exit-interval 1")
        row("3B in 12 GiB, resumed", f"{job} --load {folder} --no-save", 2, 2)


def muon(_train: str, _with_peer: bool) -> None:
    seconds = seconds_a_step(run(f"{PEER} muon {shape('llama-1b', 1, 1)} --train-iters 8"), 2)
    print(f"| torch.optim.Muon | {1e3 * seconds:.1f} ms | |", flush=True)


def link(_train: str, _with_peer: bool) -> None:
    job = f"{shape('llama-1b', 1, 1)} --train-iters 6"
    print(f"| the bus, each way at once | {2**30 / 1e9 / seconds_a_step(run(f'{PEER} link {job}'), 2):.0f} GB/s | |")


def quality(flatshard: str, tokens: str) -> None:
    job = f"--model {MODELS / 'llama-135m.json'} --data-path {tokens} --split 97,3 --no-save --train-iters 1000"
    job += " --seq-length 512 --global-batch-size 16 --lr 1e-3 --lr-warmup-iters 50"
    for flags in ("--optimizer adam", "--optimizer-state-dtype bf16", "--optimizer muon"):
        print(f"| `{flags}` | {run(f'{flatshard} train {job} {flags}')[-1]['valid_loss']:.4f} |", flush=True)


def main() -> None:
    works = {"lora": lora, "offload": offload, "8b": whole_8b, "3b": whole_3b, "muon": muon, "link": link}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="+", choices=[*works, "quality"])
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--tokens", help="8.5 million of real text, with ids below 49,152")
    args = parser.parse_args()
    for work in args.works:
        if work == "quality":
            quality(args.flatshard, args.tokens)
        else:
            works[work](f"{args.flatshard} train --mock-data --lr 1e-7", not args.no_peers)


if __name__ == "__main__":
    main()
