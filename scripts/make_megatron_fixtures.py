#!/usr/bin/env python3
"""Writes tests/fixtures/megatron: what Megatron's own data sets, schedulers and losses give.

Needs torch, transformers and megatron-core.
"""

import json
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer.moe.moe_utils import switch_load_balancing_loss_func, z_loss_func
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
OUT = FIXTURES / "megatron"
SEQ_LENGTH = 9
FILES = 9

# The data, the split, the samples and the seed. The second and third end early and late in their last epoch.
ORDERS = [
    ("d0", "90,7,3", 40, 1234),
    ("d1", "900,70,30", 150, 7),
    ("d1", "900,70,30", 205, 7),
    ("1 d2", "80,20", 100, 1),
    ("d0 d1 d2", "90,10", 170, 2),
    ("0.3 d0 0.1 d1 0.6 d2", "85,15", 4500, 3),
    (" ".join(f"0.{1 + file % 3} d{file}" for file in range(FILES)), "90,10", 400, 4),
]


def write_dataset(prefix: Path, file: int) -> None:
    """tests/train/megatron.rs writes the same. Each token tells its place, and some documents are empty."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    first = 1000 * file
    for document in range(50 + 5 * file):
        length = (7 * document + file) % 23
        builder.add_document(torch.arange(first, first + length), [length])
        first += length
    builder.finalize(f"{prefix}.idx")


def order(folder: Path, data: str, split: str, samples: int, seed: int) -> dict[str, Any]:
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=SEQ_LENGTH,
        blend=get_blend_from_list([str(folder / word) if word[0] == "d" else word for word in data.split()]),
        split=split,
        path_to_cache=str(folder / "cache"),
        tokenizer=SimpleNamespace(vocab_size=10_000, eod=9999, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    train, valid, _ = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 1, 1], lambda: True, config).build()
    text = ""
    for index in range(samples):
        text += f"{train[index]['tokens'].tolist() + train[index]['labels'].tolist()[-1:]}"
    held_out = [dataset.indices.tolist() for dataset in getattr(valid, "datasets", [valid])]
    return {
        "flags": f"--data-path {data} --split {split} --seed {seed}",
        "samples": samples,
        "crc32": zlib.crc32(text.encode()),
        "held_out_documents": [[documents[0], documents[-1] + 1] for documents in held_out],
    }


def scheduler_of(optimizer: Any, warmup: float, decay: int, style: str, **wsd: Any) -> Any:
    return OptimizerParamScheduler(optimizer, 0.0, 3e-3, 2e-4, warmup, decay, style, 0.01, 0.01, 1, "constant", **wsd)


def schedule(flags: str, batch_sizes: str, warmup: float, decay: int, style: str, **wsd: Any) -> dict[str, Any]:
    """Of 12 steps of 2 tokens a sample."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    scheduler = scheduler_of(optimizer, warmup, decay, style, **wsd)
    calculator = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, batch_sizes, 2)
    rates, samples = [], [0]
    for _ in range(12):
        calculator.update(samples[-1], False)
        rates.append(optimizer.param_groups[0]["lr"])
        samples.append(samples[-1] + calculator.get_current_global_batch_size())
        scheduler.step(samples[-1] - samples[-2])
    return {"flags": f"--lr 3e-3 --min-lr 2e-4 --lr-decay-style {style} {flags}", "lr": rates, "samples": samples[1:]}


def schedules() -> list[dict[str, Any]]:
    in_samples = "--global-batch-size 4 --train-samples 48 --lr-warmup-samples 7 --lr-decay-samples 41"
    growing = "--train-iters 12 --lr-warmup-fraction 0.2 --step-batch-size-schedule 0:1 6:3 0.03K:4"
    all_schedules = [
        schedule(in_samples, "0:4", 7, 41, "cosine"),
        schedule(growing, "0:1 6:3 0.03K:4", 0.2 * 48, 48, "linear"),
    ]
    for style in ("exponential", "linear", "cosine", "minus_sqrt"):
        flags = f"{in_samples} --lr-wsd-decay-samples 18 --lr-wsd-decay-style {style}"
        all_schedules.append(schedule(flags, "0:4", 7, 41, "WSD", wsd_decay_steps=18, lr_wsd_decay_style=style))
    return all_schedules


def mixture() -> list[dict[str, Any]]:
    """Six steps of two micro-batches, with Megatron's losses of the routers, its defaults and a decoupled rate."""
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "models/mixtral", dtype=torch.float32).eval()
    embedding = model.get_input_embeddings().weight
    others = [parameter for parameter in model.parameters() if parameter is not embedding]
    groups = [
        {"params": [embedding], "max_lr": 9e-3, "min_lr": 5e-3},
        {"params": [parameter for parameter in others if parameter.dim() > 1]},
        {"params": [parameter for parameter in others if parameter.dim() == 1], "wd_mult": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = scheduler_of(optimizer, 0, 24, "linear")
    samples = torch.from_numpy(np.load(FIXTURES / "models/tokens.npy").astype(np.int64)).unfold(0, 38, 37)
    steps = []
    for step in samples[:24].split(4):
        loss = 0.0
        for batch in step.split(2):
            output = model(batch[:, :-1], output_router_logits=True)
            own = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), batch[:, 1:].flatten())
            loss += own.item() / 2
            for logits in output.router_logits:
                picks = logits.topk(2).indices.flatten().bincount(minlength=4)
                own = own + switch_load_balancing_loss_func(logits.softmax(-1), picks, len(logits), 2, 4, 0.5)
                own = own + z_loss_func(logits, 0.2)
            (own / 2).backward()
        steps.append({"loss": loss, "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()})
        optimizer.step()
        scheduler.step(4)
        model.zero_grad()
    return steps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for file in range(FILES):
            write_dataset(Path(folder, f"d{file}"), file)
        orders = [order(Path(folder), *case) for case in ORDERS]
    for name, lines in (("orders", orders), ("schedules", schedules()), ("mixture", mixture())):
        (OUT / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
