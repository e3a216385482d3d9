"""Tunes a base model for chat with a tokenizer that has new tokens, and checks its export in other programs.

    python scripts/check_chat_export.py target/release/flatshard --llama-cpp FOLDER

It needs PyTorch and Transformers, and downloads SmolLM2-135M. FOLDER is a checkout of llama.cpp, for its converter.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M"
CHATS = Path(__file__).resolve().parent.parent / "docs/tutorial/chats.jsonl"
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
MAX_NEW_TOKENS = 40


def flatshard(args: argparse.Namespace, words: str, *more: object) -> str:
    command = [str(word) for word in [args.flatshard, *words.split(), *more]]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def loss_of_replies(model: Any, tokenizer: Any, chats: list[Any]) -> float:
    """Each chat on its own, and of each its last reply."""
    total = 0.0
    count = 0
    for messages in chats:
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        logits = model(ids[None, :-1]).logits[0, start - 1 :]
        total += torch.nn.functional.cross_entropy(logits.double(), ids[start:], reduction="sum").item()
        count += len(logits)
    return total / count


def check(args: argparse.Namespace, out: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(out / "tokenizer")
    start = ["--model", BASE, "--tokenizer-model", out / "tokenizer", "--data-path", CHATS, "--device", "cpu"]
    flatshard(args, "train --epochs 10 --global-batch-size 4 --lr 5e-4", *start, "--save", out / "run")
    flatshard(args, "checkpoint export", out / "run", out / "export")

    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    base: Any = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    base.resize_token_embeddings(len(tokenizer))
    ours = json.loads(flatshard(args, "eval --json --last-turn-only", *start))["valid_loss"]
    gap = abs(ours / loss_of_replies(base, tokenizer, chats) - 1)
    print(f"before training, the loss differs from that of Transformers' resized model by {gap:.1e}")
    assert gap < 1e-4

    model: Any = AutoModelForCausalLM.from_pretrained(out / "export")
    tokenizer = AutoTokenizer.from_pretrained(out / "export")
    for messages in chats:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=MAX_NEW_TOKENS)[0, prompt["input_ids"].shape[1] :]
        text = tokenizer.decode(reply)
        assert text.endswith("<|done|>") and text.count("<|done|>") == 1, text
    print(f"Transformers stops at the new token in all {len(chats)} replies, such as {text!r}")

    if args.llama_cpp:
        converter = [sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", out / "export"]
        subprocess.run([*converter, "--outfile", out / "model.gguf"], check=True)
        print(f"llama.cpp's converter writes {(out / 'model.gguf').stat().st_size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flatshard", type=Path)
    parser.add_argument("--llama-cpp", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        check(args, Path(scratch))


if __name__ == "__main__":
    main()
