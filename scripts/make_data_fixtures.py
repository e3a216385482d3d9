#!/usr/bin/env python3
"""Writes the files in data/tests/fixtures that other programs must make: they are what our readers are checked on.

Needs torch, transformers, numpy, pyarrow and megatron-core.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).resolve().parent.parent / "data"
FIXTURES = DATA / "tests/fixtures"
TEXT = (DATA / "assets/lighthouse.txt").read_text()
SPECIAL = ["<|end|>", "<|begin|>", "<|im_start|>", "<|im_end|>"]


def save(name: str, tokenizer: Tokenizer) -> None:
    """Makes a model folder without weights. As in Llama's, the tokenizer puts a token before each text."""
    folder = FIXTURES / name
    folder.mkdir(exist_ok=True)
    tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 1)])
    (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n")
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|begin|>", "eos_token": {"content": "<|end|>"}}\n')
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 400, **sizes}) + "\n")


def tokenizers() -> Tokenizer:
    # Blank lines and indents must become tokens, so that a reply's first characters can merge with its header.
    corpus = [TEXT, "a\n\n\nb\n  c" * 200]
    spaces = Tokenizer(models.BPE())
    spaces.pre_tokenizer, spaces.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    spaces.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=200, special_tokens=SPECIAL))
    save("metaspace", spaces)

    bytewise = Tokenizer(models.BPE())
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet)
    bytewise.train_from_iterator(corpus, trainer)
    save("bytelevel", bytewise)
    return bytewise


def rendered_chats(inner: Tokenizer) -> None:
    """Transformers takes its masks from the templates' generation blocks, which flatshard does not look at."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<|begin|>", eos_token="<|end|>")
    chats = [json.loads(line) for line in (FIXTURES / "chats.jsonl").read_text().splitlines()]
    for template in (FIXTURES / "templates").glob("*.jinja"):
        with template.with_suffix(".jsonl").open("w") as out:
            for chat in chats:
                given = {
                    "conversation": chat["messages"],
                    "tools": chat.get("tools"),
                    "chat_template": template.read_text(),
                }
                encoded = tokenizer.apply_chat_template(**given, return_dict=True, return_assistant_tokens_mask=True)
                text = tokenizer.apply_chat_template(**given, tokenize=False)
                line = {"text": text, "tokens": encoded["input_ids"], "counts": encoded["assistant_masks"]}
                print(json.dumps(line, separators=(",", ":")), file=out)


def token_files() -> None:
    for name, dtype in (("uint16", np.uint16), ("int32", np.int32)):
        builder = IndexedDatasetBuilder(str(FIXTURES / f"megatron-{name}.bin"), dtype=dtype)
        for document in torch.arange(250, 300).split([7, 30, 13]):
            builder.add_item(document)
            builder.end_document()
        builder.finalize(str(FIXTURES / f"megatron-{name}.idx"))
    np.save(FIXTURES / "big-endian.npy", np.arange(250, 300).astype(">i8"))


def tables() -> None:
    chats = [json.loads(line)["messages"] for line in (FIXTURES / "chats.jsonl").read_text().splitlines()[:5]]
    pq.write_table(pa.table({"id": range(5), "messages": chats}), FIXTURES / "chats.parquet", compression="zstd")
    texts = {"url": ["a", "b", "c"], "text": ["The north light.", "The east\nlight.", "The south light."]}
    pq.write_table(pa.table(texts), FIXTURES / "texts.parquet", compression="snappy", row_group_size=2)


if __name__ == "__main__":
    rendered_chats(tokenizers())
    token_files()
    tables()
