#!/usr/bin/env python3
"""Writes tests/fixtures/models: small random models, and PyTorch's losses and gradient norms for 10 steps on each.

Names of models as arguments limit it to those. Needs torch, transformers, peft and numpy.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/models"

# 7 samples in micro-batches of 2 leave a short one, and divide by no rank count that the tests use.
FLAGS = """--seq-length 37 --micro-batch-size 2 --global-batch-size 7 --train-iters 10
--lr 3e-3 --min-lr 3e-4 --lr-warmup-iters 2 --lr-decay-style cosine --no-shuffle
"""

SMALL = {"num_hidden_layers": 2, "intermediate_size": 56}
HALF_SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
# As in Phi-4-mini, three quarters of a head turn.
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {**SMALL, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "pad_token_id": 7},
    ),
    "mistral": ("mistral", SMALL),
    "bidirectional": ("qwen2", {**SMALL, **HALF_SLIDING, "is_causal": False}),
    "qwen2": ("qwen2", {**SMALL, **HALF_SLIDING}),
    "qwen3": ("qwen3", {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "gemma3": ("gemma3_text", {**SMALL, "rope_parameters": GEMMA_ROPES, "query_pre_attn_scalar": 20}),
    "phi3": ("phi3", {**SMALL, "sliding_window": 20}),
    "phi4": ("phi3", {**SMALL, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
    "olmo2": ("olmo2", SMALL),
    "smollm3": ("smollm3", {**SMALL, "rope_parameters": YARN_ROPE}),
    "gpt2": ("gpt2", {"n_layer": 2, "n_inner": 56}),
    "qwen3_moe": ("qwen3_moe", {"intermediate_size": 56, "mlp_only_layers": [1], "output_router_logits": True}),
    "mixtral": ("mixtral", {"num_hidden_layers": 2}),
    "olmoe": ("olmoe", {"num_hidden_layers": 2, "output_router_logits": True}),
}
# The settings of a PEFT folder, for some of them.
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama3": {},
    "qwen3": {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "r": 5},
    "gpt2": {"fan_in_fan_out": True},
    "phi3": {"layers_to_transform": [1], "target_modules": ["qkv_proj", "gate_up_proj"], "modules_to_save": ["norm"]},
    "olmoe": {"target_modules": ["k_proj", "o_proj"]},
}
WITH_MUON = ["llama3", "gpt2", "olmoe"]


def reference(*arguments: object) -> None:
    sys.argv = ["reference.py", *map(str, arguments)]
    runpy.run_path(str(ROOT / "scripts/reference.py"), run_name="__main__")


def record(folder: Path, metrics: Path, *flags: object) -> None:
    reference(
        "train", "--model", folder, "--data-path", FIXTURES / "tokens.npy", "--metrics", metrics, *FLAGS.split(), *flags
    )
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    kept = [json.dumps({key: value for key, value in step.items() if key != "tokens_per_s"}) for step in steps]
    metrics.write_text("\n".join(kept) + "\n")


def record_other_ways(name: str) -> None:
    folder = FIXTURES / name
    if name in ADAPTERS:
        reference("adapt", folder, folder / "adapter", "--config", json.dumps(ADAPTERS[name]))
        (folder / "adapter/README.md").unlink()
        record(folder, folder / "adapter/pytorch.jsonl", "--adapter", folder / "adapter")
    if name in WITH_MUON:
        (folder / "muon").mkdir(exist_ok=True)
        record(folder, folder / "muon/pytorch.jsonl", "--optimizer", "muon")


def make(name: str, architecture: str, config: dict[str, Any], scratch: Path) -> None:
    folder, tokens = FIXTURES / name, FIXTURES / "tokens.npy"
    folder.mkdir(parents=True, exist_ok=True)
    reference("make", architecture, scratch, "--config", json.dumps(config))
    (folder / "config.json").write_text((scratch / "config.json").read_text())
    # Both trainers widen the weights, so bf16 halves the files and costs no accuracy.
    weights = {key: value.to(torch.bfloat16) for key, value in load_file(scratch / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    # Fewer samples than the run takes, so that it wraps around.
    np.save(tokens, np.load(scratch / "tokens.npy")[:2000].astype(np.uint16))

    record(folder, folder / "pytorch.jsonl")
    record_other_ways(name)


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        architecture, config = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            make(name, architecture, config, Path(scratch))
    (FIXTURES / "flags.txt").write_text(FLAGS)


if __name__ == "__main__":
    main()
