#!/usr/bin/env python3
"""What generation, DPO and GRPO must compute, in Transformers and plain PyTorch. Each prints lines of JSON.

  objectives.py greedy MODEL                 the likeliest tokens after ragged prompts
  objectives.py dpo MODEL pairs.jsonl        the loss and the gradient's norm of each step, on 3 pairs a step
  objectives.py grpo MODEL samples.jsonl     the same on the samples of `flatshard train --completions`
  objectives.py fixtures                     writes tests/fixtures/objectives

Text is read as bytes, which token 256 ends. The optimizer is flatshard's default, at a constant rate.
Needs torch, transformers and peft.
"""

import argparse
import copy
import itertools
import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"
END = 256
PAIRS_A_STEP = 3
Line = dict[str, Any]


def load(folder: Path) -> Any:
    # Evaluation mode only turns dropout off.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def read_lines(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def greedy(args: argparse.Namespace) -> Iterator[Line]:
    model = load(args.model)
    model.generation_config.eos_token_id = None
    draw = random.Random(0)
    for length in (1, 5, 23, 70):
        prompt = [draw.randrange(8, END) for _ in range(length)]
        ids = torch.tensor([prompt])
        # The penalty keeps a random model from repeating one token, which would hide mistakes.
        options = {"do_sample": False, "max_new_tokens": 24, "repetition_penalty": 1.5, "use_cache": False}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        yield {"model": args.model.name, "prompt": prompt, "tokens": output[0, length:].tolist()}


def log_probabilities(model: Any, prompt: str, tokens: list[int], temperature: float = 1.0) -> Tensor:
    ids = torch.tensor([[*prompt.encode(), *tokens]])
    logits = model(ids[:, :-1], use_cache=False).logits[0, -len(tokens) :] / temperature
    chosen: Tensor = logits.log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])[:, 0]
    return chosen


def learner(args: argparse.Namespace) -> tuple[Any, Any, Callable[[Tensor], Line]]:
    """The model, its frozen reference, and what makes an update from a loss."""
    model = load(args.model)
    reference = copy.deepcopy(model).requires_grad_(False)
    if args.adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, args.adapter, is_trainable=True).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() >= 2], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, args.lr, (0.9, 0.95))

    def update(loss: Tensor) -> Line:
        gradients = torch.autograd.grad(loss, trained)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient.clone()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return {"loss": loss.item(), "grad_norm": norm.item()}

    return model, reference, update


def dpo(args: argparse.Namespace) -> Iterator[Line]:
    model, reference, update = learner(args)

    def log_ratio(prompt: str, reply: str) -> Tensor:
        own, frozen = (log_probabilities(one, prompt, [*reply.encode(), END]) for one in (model, reference))
        return (own - frozen).sum()

    records = read_lines(args.data)
    for first in range(0, len(records), PAIRS_A_STEP):
        pairs = records[first : first + PAIRS_A_STEP]
        margins = [log_ratio(one["prompt"], one["chosen"]) - log_ratio(one["prompt"], one["rejected"]) for one in pairs]
        yield update(-torch.nn.functional.logsigmoid(args.dpo_beta * torch.stack(margins)).mean())


def grpo(args: argparse.Namespace) -> Iterator[Line]:
    model, reference, update = learner(args)

    def of_all(one: Any, samples: list[Line]) -> list[Tensor]:
        return [log_probabilities(one, sample["prompt"], sample["tokens"], args.temperature) for sample in samples]

    for _, of_step in itertools.groupby(read_lines(args.data), lambda sample: sample["step"]):
        samples = list(of_step)
        rewards = torch.tensor([float(sample["reward"]) for sample in samples]).view(-1, args.grpo_group_size)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        with torch.no_grad():
            old, frozen = of_all(model, samples), of_all(reference, samples)
        for _ in range(args.grpo_iterations):
            losses = []
            for index, now in enumerate(of_all(model, samples)):
                sampled = torch.tensor(samples[index].get("log_probabilities", old[index].tolist()))
                importance = (old[index] - sampled).sum().exp()
                ratio = (now - old[index]).exp()
                gain = torch.minimum(ratio * advantages[index], ratio.clamp(0.8, 1.2) * advantages[index])
                distance = frozen[index] - now
                kl = distance.exp() - distance - 1
                losses.append(args.grpo_kl_beta * kl - gain * importance * (importance <= 3))
            line = update(torch.cat(losses).mean())
        yield line


def fixtures(_: argparse.Namespace) -> Iterator[Line]:
    draw = random.Random(0)

    def text() -> str:
        return "".join(draw.choices("abcdefg ", k=draw.randint(1, 20)))

    def write(name: str, lines: list[Line]) -> Line:
        (FIXTURES / "objectives" / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return {"wrote": name}

    def run(way: str, model: str, data: str = "", *flags: str) -> list[Line]:
        args = parse([way, str(FIXTURES / "models" / model), str(FIXTURES / "objectives" / data), *flags])
        return list(WAYS[way](args))

    (FIXTURES / "objectives").mkdir(exist_ok=True)
    models = sorted(path.parent.name for path in FIXTURES.glob("models/*/config.json"))
    yield write("greedy.jsonl", [line for name in models if name != "bidirectional" for line in run("greedy", name)])
    yield write("pairs.jsonl", [{"prompt": text(), "chosen": text(), "rejected": text().upper()} for _ in range(15)])
    yield write("dpo.jsonl", run("dpo", "llama3", "pairs.jsonl"))
    yield write("dpo-lora.jsonl", run("dpo", "llama3", "pairs.jsonl", f"--adapter={FIXTURES}/models/llama3/adapter"))

    # A sampler that is a little off, and for some samples too far.
    model = load(FIXTURES / "models/llama3")
    samples = []
    for step in (1, 1, 2, 2, 3, 3):
        prompt = text()
        for _sample in range(4):
            tokens = list(text().encode())
            exact = log_probabilities(model, prompt, tokens, 0.8).tolist()
            sampled = [round(value + draw.gauss(0, 0.25), 4) for value in exact]
            sample = {"prompt": prompt, "tokens": tokens, "log_probabilities": sampled}
            samples.append(sample | {"reward": draw.randint(0, 3), "step": step})
    yield write("samples.jsonl", samples)
    flags = ["--temperature=0.8", "--grpo-kl-beta=0.5", "--grpo-iterations=2"]
    yield write("grpo.jsonl", run("grpo", "llama3", "samples.jsonl", *flags))


WAYS = {"greedy": greedy, "dpo": dpo, "grpo": grpo, "fixtures": fixtures}


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--adapter", help="a PEFT folder to train on the frozen model")
    for flag, default in (("--lr", 1e-3), ("--dpo-beta", 0.1), ("--grpo-kl-beta", 0.0), ("--temperature", 1.0)):
        parser.add_argument(flag, type=float, default=default)
    for flag, count in (("--grpo-group-size", 4), ("--grpo-iterations", 1)):
        parser.add_argument(flag, type=int, default=count)
    return parser.parse_args(words)


def main() -> None:
    args = parse()
    for line in WAYS[args.way](args):
        print(json.dumps(line))


if __name__ == "__main__":
    main()
