"""PyTorch's ways to fit a job on one GPU. Each writes a line of JSON as a step ends.

  peft     LoRA of rank 16 on every linear layer of a bf16 model, with compiled blocks and Liger's fused loss
  offload  FSDP2's CPUOffloadPolicy, with Liger's kernels
  muon     only torch.optim.Muon's step, on the blocks' matrices
  link     only a copy of 1 GiB from pinned memory to the GPU, beside another one back

The flags are those of `flatshard train`. Needs torch, transformers, peft and liger-kernel.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

Step = Callable[[], None]


def model_on_gpu(args: argparse.Namespace, dtype: torch.dtype) -> Any:
    config = AutoConfig.for_model(**json.loads(args.model.read_text()), use_cache=False)
    model_class: Any = AutoModelForCausalLM
    with torch.device("cuda"):
        return model_class.from_config(config, dtype=dtype).train()


def training_step(args: argparse.Namespace, model: Any, autocast: bool) -> Step:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-7, betas=(0.9, 0.95), fused=True)
    rounds = args.global_batch_size // args.micro_batch_size

    def step() -> None:
        for _ in range(rounds):
            ids = torch.randint(model.config.vocab_size, (args.micro_batch_size, args.seq_length), device="cuda")
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                share = model(input_ids=ids, labels=ids).loss / rounds
            share.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def peft(args: argparse.Namespace) -> Step:
    from peft import LoraConfig, get_peft_model

    # The compiler does better than Liger inside the blocks.
    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False)
    base = model_on_gpu(args, torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    for block in base.model.layers:
        block.compile()
    return training_step(args, model, autocast=True)


def offload(args: argparse.Namespace) -> Step:
    apply_liger_kernel_to_llama()
    model = model_on_gpu(args, torch.float32)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("cuda:nccl,cpu:gloo", rank=0, world_size=1, store=dist.HashStore())
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mp_policy=precision, offload_policy=CPUOffloadPolicy(), reshard_after_forward=True)
    return training_step(args, model, autocast=False)


def muon(args: argparse.Namespace) -> Step:
    blocks = model_on_gpu(args, torch.float32).model.layers
    matrices = [parameter for parameter in blocks.parameters() if parameter.dim() == 2]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    step: Step = torch.optim.Muon(matrices, lr=1e-7, adjust_lr_fn="match_rms_adamw").step
    return step


def link(_: argparse.Namespace) -> Step:
    on_host = torch.empty(2, 1 << 30, dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty_like(on_host, device="cuda")
    copies = [(torch.cuda.Stream(), on_host[0], on_gpu[0]), (torch.cuda.Stream(), on_gpu[1], on_host[1])]

    def step() -> None:
        for stream, source, target in copies:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    return step


def main() -> None:
    ways = {"peft": peft, "offload": offload, "muon": muon, "link": link}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("way", choices=ways)
    for flag in ("--model", "--metrics"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--seq-length", "--micro-batch-size", "--global-batch-size", "--train-iters"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    step = ways[args.way](args)
    with args.metrics.open("w") as metrics:
        for number in range(1, args.train_iters + 1):
            # What building the model and compiling took is not the training's memory.
            if number <= 2:
                torch.cuda.empty_cache()
            step()
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
            tokens = args.global_batch_size * args.seq_length
            line = {"step": number, "counted_tokens": tokens, "time": time.time(), "gpu_memory_bytes": total - free}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    main()
