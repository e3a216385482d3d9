#!/usr/bin/env python3
"""Renders every chat template in a folder with flatshard and with Transformers, on chats with system turns, tools,
reasoning and nulls. Needs transformers.

  check_templates.py target/release/flatshard TEMPLATES

The wheels of TRL and Axolotl, and llama.cpp's models/templates, hold hundreds. For each, this checks:

- the tokens equal those of apply_chat_template, but for a stop token that flatshard adds to an open last reply;
- with {% generation %} blocks, so does the mask;
- every word that the assistant writes counts, no other message's word does, and the last reply counts a stop token.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

# The assistant's words start with "out", and all others with "in".
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "The tide at a port, é <b>",
            "parameters": {
                "type": "object",
                "properties": {
                    "port": {"type": "string", "description": "Its name", "enum": ["Wick", "Oban"]},
                    "depth": {"type": "number", "description": "In metres", "default": 0.00001},
                },
                "required": ["port"],
            },
        },
    }
]
# What looks like a control token becomes one.
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s{}]+[|｜]>|<\|[a-z_]+>|<[a-z_]+\|>|</?[A-Za-z_:]+[0-9]*>|\[/?[A-Z_]{4,}\]")
# Tokens that real models list in generation_config.json, beside the one that closes a plain reply.
STOP_AFTER_CALL = ["<|eom_id|>", "<|call|>", "<|observation|>", "<|tool_response>", "<|return|>", "<|eom|>"]


def turn(role: str, content: str | None, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(number: int) -> Json:
    arguments = {"port": f"outport{number}", "depth": 1.5, "both": True, "days": [1, "é"]}
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(number: int) -> Json:
    return turn("tool", f"inresult{number}", tool_call_id=f"call0000{number}", name="tide")


ASK = turn("user", "inask")
MORE = [turn("user", " inmore é\n"), turn("assistant", "outlast")]
CHATS: dict[str, Json] = {
    "plain": {"messages": [ASK, turn("assistant", "outreply")]},
    "turns": {"messages": [turn("system", "insystem"), ASK, turn("assistant", "\n outreply é \n"), *MORE]},
    "nulls": {"messages": [ASK | {"tool_calls": None}, turn("assistant", "outreply", tool_calls=None), *MORE]},
    "reasoning": {
        "messages": [
            ASK,
            turn("assistant", "outreply", reasoning_content="outthought"),
            MORE[0],
            turn("assistant", "outlast", reasoning_content="outidea"),
        ]
    },
    "inline reasoning": {"messages": [ASK, turn("assistant", "<think>\noutidea\n</think>\n\noutreply")]},
    "a call": {"tools": TOOLS, "messages": [ASK, turn("assistant", None, tool_calls=[call(1)])]},
    "results": {
        "tools": TOOLS,
        "messages": [ASK, turn("assistant", "", tool_calls=[call(1)]), result(1), turn("assistant", "outreply"), *MORE],
    },
    "two calls": {
        "tools": TOOLS,
        "messages": [
            ASK,
            turn("assistant", "outplan", tool_calls=[call(1), call(2)]),
            result(1),
            result(2),
            turn("assistant", "outreply"),
        ],
    },
}


@dataclass
class Sample:
    tokens: list[int]
    counts: list[bool]


class FixedDay(datetime):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return datetime(2026, 1, 1)


def save_tokenizer(template: str, folder: Path) -> Any:
    """Bytes, and the template's control tokens."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(sorted({"<bos>", "<eos>", *CONTROL_TOKEN.findall(template)}))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    stops = [inner.token_to_id(token) for token in ["<eos>", *STOP_AFTER_CALL] if inner.token_to_id(token)]
    sizes = {"vocab_size": 1000, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = {"model_type": "llama", **sizes, "num_attention_heads": 1, "eos_token_id": stops}
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


def with_transformers(tokenizer: Any, chat: Json, has_blocks: bool) -> Sample | None:
    try:
        with patch("transformers.utils.chat_template_utils.datetime", FixedDay):
            found = tokenizer.apply_chat_template(
                chat["messages"], tools=chat.get("tools"), return_dict=True, return_assistant_tokens_mask=has_blocks
            )
    except Exception:
        return None
    return Sample(found["input_ids"], [bool(count) for count in found.get("assistant_masks", [])])


def with_flatshard(flatshard: str, folder: Path, chat: Json) -> Sample | str:
    (folder / "chat.jsonl").write_text(json.dumps(chat))
    flags = "--model config.json --data-path chat.jsonl --data-cache-path cache --seq-length 12000 --allow-dropped-text"
    command = [flatshard, "data", "show", "--json", *flags.split()]
    shown = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if shown.returncode != 0:
        return shown.stderr.strip().splitlines()[-1]
    row = json.loads(shown.stdout)
    length = max(index for index, target in enumerate(row["targets"]) if target is not None) + 1
    tokens = row["tokens"][:length] + [row["targets"][length - 1]]
    return Sample(tokens, [False] + [target is not None for target in row["targets"][:length]])


def fault(tokenizer: Any, got: Sample, want: Sample) -> str | None:
    """`got` ends with its last counted token."""
    added = got.tokens[:-1] == want.tokens
    if not added and got.tokens != want.tokens[: len(got.tokens)]:
        texts = [tokenizer.decode(sample.tokens) for sample in (got, want)]
        at = next((index for index, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
        return f"text: {texts[0][max(at - 30, 0) : at + 40]!r} is not {texts[1][max(at - 30, 0) : at + 40]!r}"
    counts = (got.counts + [False] * len(want.tokens))[: len(want.tokens)]
    pairs = list(zip(want.tokens, counts, strict=True))
    counted, other = (tokenizer.decode([token for token, count in pairs if count == side]) for side in (True, False))
    if want.counts:
        return None if counts[1:] == want.counts[1:] else f"mask: {counted!r}"
    if re.search("in(ask|more|system|result)", counted) or re.search("out(reply|last|idea|thought|plan|port)", other):
        return f"words: {counted!r}"
    return None if got.tokens[-1] > 255 else f"no stop token: {counted!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flatshard", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("templates", type=Path)
    parser.add_argument("--only", default="*", help="a pattern of file names")
    args = parser.parse_args()
    totals: Counter[str] = Counter()
    for path in sorted(args.templates.glob(f"{args.only}.jinja")):
        template = path.read_text()
        has_blocks = "endgeneration" in template
        totals["templates"] += 1
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = save_tokenizer(template, Path(folder))
            for name, chat in CHATS.items():
                want = with_transformers(tokenizer, chat, has_blocks)
                if want is None or "out" not in re.sub(r"out(?!reply|last|port)", "", tokenizer.decode(want.tokens)):
                    totals["chats that Transformers refuses, or renders without a reply"] += 1
                    continue
                got = with_flatshard(args.flatshard, Path(folder), chat)
                found = got if isinstance(got, str) else fault(tokenizer, got, want)
                totals["chats that differ" if found else "chats that agree"] += 1
                if found:
                    print(f"{path.stem}, {name}: {found}", flush=True)
    print(", ".join(f"{count} {what}" for what, count in totals.items()))
    sys.exit(totals["chats that differ"] > 0 or totals["chats that agree"] == 0)


if __name__ == "__main__":
    main()
