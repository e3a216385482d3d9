"""Checks that Transformers, TensorBoard and safetensors read what flatshard writes.

    python scripts/check_exports.py target/release/flatshard --transformers-4 FOLDER

It needs PyTorch, Transformers 5 and TensorBoard. FOLDER holds Transformers 4, from `pip install --target`. The small
test models are checked, and SmolLM2-135M, which is downloaded, unless --offline is given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/models"
REAL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 48
PROMPT = "The keeper of the lighthouse"
TOLERANCE = 1e-4


def flatshard(args: argparse.Namespace, words: str, *more: object) -> str:
    command = [str(word) for word in [args.flatshard, *words.split(), *more]]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def fine_tune(args: argparse.Namespace, model: str, tokens: Path, out: Path) -> dict[str, Any]:
    """Exports step 2. The loss of step 3, from the checkpoint, is that of those weights on the third sample."""
    train = f"train --device cpu --seq-length {LENGTH} --global-batch-size 1 --no-shuffle --train-iters 3 --lr 1e-4"
    common = ["--data-path", tokens, "--metrics", out / "metrics"]
    flatshard(args, train, *common, "--model", model, "--exit-interval", 2, "--save", out / "run")
    flatshard(args, train, *common, "--load", out / "run", "--no-save")
    flatshard(args, "checkpoint export --max-shard-size 300MB", out / "run", out / "export")
    sample = np.load(tokens)[2 * LENGTH : 3 * LENGTH + 1].tolist()
    return {"folder": str(out / "export"), "tokens": sample, "loss": read_lines(out / "metrics")[2]["loss"]}


def compare_with_transformers(cases: dict[str, dict[str, Any]]) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    for name, case in cases.items():
        model: Any
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(case["folder"], output_loading_info=True)
        assert not any(loading.values()), loading
        tokens = torch.tensor([case["tokens"]])
        with torch.no_grad():
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits[0], tokens[0, 1:]).item()
        print(f"Transformers {transformers.__version__}, {name}: the loss differs by {abs(loss - case['loss']):.1e}")
        assert abs(loss - case["loss"]) < TOLERANCE
        if "text" in case:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(case["folder"])
            reply = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8)[0]
            assert tokenizer.decode(reply) == PROMPT + case["text"], (tokenizer.decode(reply), case["text"])


def check_real_model(args: argparse.Namespace, out: Path) -> dict[str, Any]:
    import torch
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file
    from tokenizers import Tokenizer

    source = Path(snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    text = (ROOT / "data/assets/lighthouse.txt").read_text()
    np.save(out / "tokens.npy", Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids)
    case = fine_tune(args, REAL, out / "tokens.npy", out)
    case["text"] = flatshard(args, "generate --device cpu --max-new-tokens 8 --prompt", PROMPT, "--model", out / "run")[
        :-1
    ]
    for name in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"]:
        assert (out / "export" / name).read_bytes() == (source / name).read_bytes(), name

    still = "train --device cpu --mock-data --seq-length 4 --global-batch-size 1 --train-iters 1 --optimizer sgd --lr 0"
    flatshard(args, still, "--sgd-momentum", 0, "--nproc-per-node", 2, "--model", REAL, "--save", out / "still")
    flatshard(args, "checkpoint export --dtype bf16", out / "still", out / "same")
    before, after = load_file(source / "model.safetensors"), load_file(out / "same/model.safetensors")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].view(torch.int16), after[name].view(torch.int16)) for name in before)
    print(f"{REAL}: {len(before)} tensors come back bit for bit")
    return case


def check_tensorboard(args: argparse.Namespace, out: Path) -> None:
    """Steps 3 and 4 are logged, lost, and logged again with another learning rate."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train = "train --device cpu --seq-length 16 --train-iters 200 --split 9,1 --eval-interval 2 --eval-iters 1"
    watch = ["--tensorboard-dir", out / "events", "--metrics", out / "metrics"]
    watch += ["--save", out / "run"]
    flatshard(args, train, *watch, "--save-interval", 2, "--exit-interval", 4)
    flatshard(args, train, *watch, "--load", out / "run/step-00000002", "--exit-interval", 6, "--lr", 0.01)
    events = EventAccumulator(str(out / "events")).Reload()
    steps = read_lines(out / "metrics")
    for step in steps:
        del step["time"]
        step |= {f"unit_grad_norms/{unit}": norm for unit, norm in step.pop("unit_grad_norms").items()}
        step.pop("start_id", None)
    assert len(steps) == 6 and set(events.Tags()["scalars"]) == set(steps[-1]) - {"step"}
    for tag in events.Tags()["scalars"]:
        expected = [(step["step"], float(np.float32(step[tag]))) for step in steps if tag in step]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected, tag
    print(f"TensorBoard reads {len(steps[-1]) - 1} metrics, with no step twice after a resume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flatshard", type=Path)
    parser.add_argument("--transformers-4", type=Path, required=True)
    parser.add_argument("--offline", action="store_true")
    parser.add_argument("--cases", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cases:
        import transformers

        assert transformers.__version__.startswith("4."), f"{args.transformers_4} has no Transformers 4"
        return compare_with_transformers(args.cases)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        check_tensorboard(args, out / "tensorboard")
        models = sorted(filter(Path.is_dir, FIXTURES.iterdir()))
        cases = {path.name: fine_tune(args, str(path), FIXTURES / "tokens.npy", out / path.name) for path in models}
        if not args.offline:
            cases[REAL] = check_real_model(args, out)
        compare_with_transformers(cases)
        # Transformers 4 has no `is_causal`.
        del cases["bidirectional"]
        older = os.environ | {"PYTHONPATH": str(args.transformers_4)}
        subprocess.run([sys.executable, *sys.argv, "--cases", json.dumps(cases)], env=older, check=True)


if __name__ == "__main__":
    main()
