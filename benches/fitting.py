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
import tempfile

from runs import MODELS, Result, measure, median, peer, run, time_steps

PEER = peer("workloads.py")


def shape(model: str, rounds: int, samples: int) -> str:
    sizes = f"--seq-length 2048 --micro-batch-size {samples} --global-batch-size {rounds * samples}"
    return f"--model {MODELS / model}.json {sizes}"


def row(name: str, result: Result, reference: Result | None = None) -> None:
    ratio = f"{result.tokens_per_s / reference.tokens_per_s:.2f}×" if reference else ""
    chosen = "; ".join(line for line in result.log.splitlines() if line.startswith("chosen"))
    print(f"| {name} | {result.tokens_per_s:,.0f} tokens/s | {ratio} | {result.driver_gib:.1f} GiB | {chosen} |")


def lora(args: argparse.Namespace) -> None:
    job = shape("llama-8b", 2, 2)
    flags = f"{job} --mock-data --lora-rank 16"
    before = measure(args.flatshard, flags, 6)
    peft = time_steps(f"{PEER} peft {job}", 6)
    row("PEFT", peft)
    row("LoRA", median([before, measure(args.flatshard, flags, 6)]), peft)
    row("LoRA in 22 GiB", measure(args.flatshard, f"{flags} --gpu-memory 22GiB", 4), peft)


def offload(args: argparse.Namespace) -> None:
    job = shape("llama-1b", 4, 4)
    fsdp2 = time_steps(f"{PEER} offload {job}", steps=1, warm_up=1)
    row("FSDP2 with CPUOffloadPolicy", fsdp2)
    for flags in ("--offload optimizer,weights,grads", "--gpu-memory 11GiB"):
        row(f"`{flags}`", measure(args.flatshard, f"{job} --mock-data {flags}", 3), fsdp2)


def whole_8b(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'llama-8b.json'} --mock-data --seq-length 2048"
    job += " --optimizer-state-dtype bf16 --gpu-memory 79GiB"
    resident = measure(args.flatshard, f"{job} --global-batch-size 512 --pretend-world 8", steps=1, warm_up=1)
    row("8B as a simulated rank of 8", resident)
    row("8B on an 80 GB card", measure(args.flatshard, f"{job} --global-batch-size 64", 1), resident)


def whole_3b(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'llama-3b.json'} --mock-data --seq-length 2048 --global-batch-size 16 --gpu-memory 12GiB"
    with tempfile.TemporaryDirectory() as folder:
        run(f"{args.flatshard} train {job} --lr 1e-20 --save {folder} --train-iters 4 --exit-interval 1")
        row("3B in 12 GiB, resumed", measure(args.flatshard, f"{job} --load {folder}", 2))


def muon(_: argparse.Namespace) -> None:
    seconds = time_steps(f"{PEER} muon {shape('llama-1b', 1, 1)}", 6).step_seconds
    print(f"| torch.optim.Muon | {1e3 * seconds:.1f} ms |")


def link(_: argparse.Namespace) -> None:
    seconds = time_steps(f"{PEER} link {shape('llama-1b', 1, 1)}", 4).step_seconds
    print(f"| the bus, each way at once | {2**30 / 1e9 / seconds:.0f} GB/s |")


def quality(args: argparse.Namespace) -> None:
    job = f"--model {MODELS / 'llama-135m.json'} --data-path {args.tokens} --split 97,3 --no-save --train-iters 1000"
    job += " --seq-length 512 --global-batch-size 16 --lr 1e-3 --lr-warmup-iters 50"
    for flags in ("--optimizer adam", "--optimizer-state-dtype bf16", "--optimizer muon"):
        steps, _ = run(f"{args.flatshard} train {job} {flags}")
        print(f"| `{flags}` | {steps[-1]['valid_loss']:.4f} |")


def main() -> None:
    works = {
        "lora": lora,
        "offload": offload,
        "8b": whole_8b,
        "3b": whole_3b,
        "muon": muon,
        "link": link,
        "quality": quality,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="+", choices=works)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--tokens", help="8.5 million of real text, with ids below 49,152")
    args = parser.parse_args()
    if "quality" in args.works and not args.tokens:
        parser.error("quality needs --tokens")
    for work in args.works:
        works[work](args)


if __name__ == "__main__":
    main()
