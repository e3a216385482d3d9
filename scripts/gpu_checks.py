#!/usr/bin/env python3
"""Checks `flatshard train` on one GPU, in about two minutes. Ranks beyond the first are NCCL ranks that share it.

  gpu_checks.py --flatshard target/release/flatshard --tokens text.npy

The token file holds at least 1.7 million tokens of real text, with ids below 49,152. Needs torch and transformers.
"""

import argparse
import json
import math
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures/models"
FIXTURE_FLAGS = f"--data-path {FIXTURES / 'tokens.npy'} {(FIXTURES / 'flags.txt').read_text()}"
# Left to itself, a run would hardly shard models as small as these.
FULLY_SHARDED = "--data-parallel-sharding-strategy optim_grads_params --keep-gathered never"

Steps = list[dict[str, float]]


class Failure(Exception):
    pass


def read_steps(path: Path) -> Steps:
    return [json.loads(line) for line in path.read_text().splitlines()]


def within(got: Steps, want: Steps, keys: tuple[str, ...], tolerance: float) -> str:
    pairs = [(a[key], b[key]) for a, b in zip(got, want, strict=True) for key in keys]
    gap = max(math.inf if a is None else abs(a - b) / b for a, b in pairs)
    verdict = f"largest relative difference {gap:.1e}, allowed {tolerance:.0e}"
    if gap > tolerance:
        raise Failure(verdict)
    return verdict


class Checks:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch

    def run(self, flags: str, sharding: str = FULLY_SHARDED) -> subprocess.CompletedProcess[str]:
        flags += f" {sharding}"
        flags += "" if "--device" in flags else f" --device {self.args.device}"
        command = [self.args.flatshard, "train", *flags.split()]
        return subprocess.run(command, capture_output=True, text=True, timeout=self.args.timeout, check=False)

    def train(self, flags: str) -> Steps:
        metrics = Path(tempfile.mkdtemp(dir=self.scratch), "metrics.jsonl")
        result = self.run(f"{flags} --metrics {metrics} {'' if '--save' in flags else '--no-save'}")
        if result.returncode != 0:
            raise Failure(result.stderr[-800:])
        return read_steps(metrics)

    def fixture(self, model: str, flags: str, tolerance: float, way: str = "") -> str:
        got = self.train(f"--model {FIXTURES / model} {FIXTURE_FLAGS} {flags}")
        return within(got, read_steps(FIXTURES / model / way / "pytorch.jsonl"), ("loss", "grad_norm"), tolerance)

    def same_bits(self, precision: str) -> str:
        flags = f"--model {FIXTURES / 'mistral/config.json'} --mock-data --seq-length 70 --global-batch-size 4"
        flags += f" --train-iters 20 --lr 1e-2 --deterministic-mode --precision {precision}"

        def outcome(ranks: int) -> tuple[list[tuple[float, float]], bytes]:
            run = self.scratch / f"{precision}-{ranks}"
            steps = self.train(f"{flags} --nproc-per-node {ranks} --save {run}")
            export = [self.args.flatshard, "checkpoint", "export", str(run), f"{run}-model"]
            subprocess.run(export, check=True, capture_output=True)
            weights = Path(f"{run}-model", "model.safetensors").read_bytes()
            return [(step["loss"], step["grad_norm"]) for step in steps], weights

        with ThreadPoolExecutor() as pool:
            alone, *others = pool.map(outcome, (1, 2, 3))
        if any(other != alone for other in others):
            raise Failure(f"metrics equal: {[other[0] == alone[0] for other in others]}; if so, the weights differ")
        return f"{len(alone[0])} losses and gradient norms, and {len(alone[1])} bytes of weights"

    def packing(self) -> str:
        flags = f"--data-path {ROOT / 'data/tests/fixtures/chats.jsonl'} --data-cache-path {self.scratch}"
        flags += " --allow-dropped-text --train-iters 3 --nproc-per-node 1 --precision fp32"
        plain = self.train(f"{flags} --seq-length 200 --global-batch-size 6")
        packed = self.train(f"{flags} --seq-length 900 --global-batch-size 1 --pack")
        return within(packed, plain, ("loss", "grad_norm"), 1e-4)

    def end_to_end(self, precision: str, head_dim: int, tolerance: float) -> str:
        """Records that share a micro-batch train and evaluate as they do alone, on the kernels for real head sizes."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        sizes = {"hidden_size": 2 * head_dim, "head_dim": head_dim, "intermediate_size": 256, "vocab_size": 128}
        shape = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
        (folder / "config.json").write_text(json.dumps(shape | sizes))
        generator = random.Random(0)
        records = [generator.choices(range(128), k=generator.randint(152, 301)) for _ in range(11)]
        (folder / "data.jsonl").write_text("\n".join(json.dumps({"input_ids": ids, "labels": ids}) for ids in records))
        flags = f"--model {folder / 'config.json'} --data-path {folder / 'data.jsonl'} --data-cache-path {folder}"
        flags += f" --seq-length 300 --global-batch-size 11 --train-iters 2 --precision {precision}"
        alone = self.train(f"{flags} --micro-batch-size 1")
        together = self.train(f"{flags} --micro-batch-size 4")
        command = [self.args.flatshard, "eval", "--json", "--device", self.args.device, *flags.split()]
        evaluation = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        together.append({"loss": evaluation["valid_loss"], "grad_norm": alone[0]["grad_norm"]})
        return within(together, [*alone, alone[0]], ("loss", "grad_norm"), tolerance)

    def real_widths(self) -> str:
        """A job with enough tokens for Hopper's kernels, and for matmuls in parts."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        widths = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32001}
        shape = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
        (folder / "config.json").write_text(json.dumps(shape | widths))
        return f"--model {folder / 'config.json'} --mock-data --seq-length 4099 --global-batch-size 1 --train-iters 3"

    def adapters(self, flags: str) -> str:
        """In 16 bits they ride in Hopper's matmuls, and in fp32 they do not. The rate soon makes them count."""
        job = f"{self.real_widths()} --lora-rank 16 --lora-alpha 64 --lr 1e-2"
        got = self.train(f"{job} --precision bf16 {flags}")
        return within(got, self.train(f"{job} --precision fp32"), ("loss", "grad_norm"), 2e-2)

    def offload(self, flags: str) -> str:
        job = f"{self.real_widths()} --deterministic-mode {flags}".replace("batch-size 1", "batch-size 3")
        saving = f"--save {tempfile.mkdtemp(dir=self.scratch)} --exit-interval 2"
        offloaded = "--offload optimizer,weights,grads,activations"
        got = self.train(f"{job} {saving} {offloaded} --nproc-per-node 2") + self.train(f"{job} {saving} {offloaded}")
        return within(got, self.train(job), ("loss", "grad_norm"), 0)

    def mesh(self, precision: str, sizes: tuple[int, int], transport: str, tolerance: float) -> str:
        """One rank's losses and norms."""
        flags = f"{self.real_widths()} --lr 1e-4 --precision {precision} {'--fp8-head' if precision == 'fp8' else ''}"
        tensor, context = sizes
        mesh = f"--tensor-model-parallel-size {tensor} --context-parallel-size {context} --transport {transport}"
        cut = self.train(f"{flags} {mesh} --nproc-per-node {tensor * context}")
        return within(cut, self.train(flags), ("loss", "grad_norm"), tolerance)

    def with_tokenizer(self, model: Path) -> Path:
        """A copy of a model's folder, whose tokens are bytes."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch), "model")
        shutil.copytree(model, folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(ROOT / "tests/released/chats/step-00000005" / name, folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 256}))
        return folder

    def dpo(self, has_adapters: bool, ranks: int) -> str:
        model = self.with_tokenizer(FIXTURES / "llama3")
        recorded = FIXTURES.parent / "objectives"
        flags = f"--model {model} --objective dpo --data-path {recorded / 'pairs.jsonl'} --data-cache-path {model}"
        flags += " --no-shuffle --lr 1e-3 --global-batch-size 3 --lr-decay-style constant --precision fp32"
        flags += f" --nproc-per-node {ranks}" + (f" --adapter {model / 'adapter'}" if has_adapters else "")
        want = read_steps(recorded / ("dpo-lora.jsonl" if has_adapters else "dpo.jsonl"))
        return within(self.train(flags), want, ("loss", "grad_norm"), 1e-4)

    def grpo(self, flags: str, family: str, is_on_policy: bool, ranks: int) -> str:
        """One rank's bits, with a reward for short text."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        shape = {"model_type": family, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
        widths = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 272}
        (folder / "config.json").write_text(json.dumps(shape | widths))
        model = self.with_tokenizer(folder)
        (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "a{"b" * 7 * count}"}}\n' for count in range(20)))
        (folder / "reward").write_text("#!/bin/sh\nwhile read -r line; do echo -${#line}; done\n")
        (folder / "reward").chmod(0o755)
        flags += f" --model {model / 'config.json'} --tokenizer-model {model} --objective grpo --max-new-tokens 70"
        flags += f" --data-path {folder / 'prompts.jsonl'} --data-cache-path {folder} --reward-command {folder}/reward"
        flags += " --deterministic-mode --global-batch-size 18 --train-iters 3 --lr 1e-3 --grpo-kl-beta 0.1"
        alone, shared = self.train(flags), self.train(f"{flags} --nproc-per-node {ranks}")
        gap = max(step["logprob_gap"] for step in alone + shared)
        if gap > (0 if is_on_policy else 0.5):
            raise Failure(f"logprob_gap is {gap}")
        return f"gap {gap:.1e}, " + within(shared, alone, ("grad_norm", "completion_length"), 0)

    def megatron_mixture(self, flags: str) -> str:
        model = Path(tempfile.mkdtemp(dir=self.scratch), "model")
        shutil.copytree(FIXTURES / "mixtral", model)
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"router_aux_loss_per_layer": True}))
        flags += f" --model {model} --data-path {FIXTURES / 'tokens.npy'} --no-shuffle --seq-length 37 --train-iters 6"
        flags += " --micro-batch-size 2 --global-batch-size 4 --moe-aux-loss-coeff 0.25 --moe-z-loss-coeff 0.2"
        flags += " --lr 3e-3 --min-lr 2e-4 --decoupled-lr 9e-3 --decoupled-min-lr 5e-3"
        got = self.train(f"{flags} --weight-decay 0.01 --adam-beta2 0.999")
        want = read_steps(FIXTURES.parent / "megatron/mixture.jsonl")
        return within(got, want, ("loss", "grad_norm"), 1e-4 if "fp32" in flags else 2e-2)

    def generate(self, flags: str) -> str:
        """The CPU's samples."""
        model = self.with_tokenizer(FIXTURES / "llama3")
        (model / "prompts.txt").write_text("".join(f"a{'bc' * count}\n" for count in range(9)))
        given = f"generate --model {model} --prompts {model / 'prompts.txt'} --raw --samples 3 --max-new-tokens 12"
        command = [self.args.flatshard, *given.split(), "--seed", "1", "--top-p", "0.9", "--device"]
        got, want = (
            subprocess.run(command + more, check=True, capture_output=True).stdout.splitlines()
            for more in ([self.args.device, *flags.split()], ["cpu"])
        )
        if got != want or len(got) != 27:
            raise Failure(f"{got} is not {want}")
        return "27 samples"

    def hang_up(self, ranks: int) -> str:
        """A run with timed saves gets SIGHUP, and goes on from no flags but its folder."""
        run = self.scratch / f"hang-up-{ranks}"
        flags = f"--model {FIXTURES / 'llama'} --data-path {FIXTURES / 'tokens.npy'} --seq-length 37"
        flags += " --train-iters 1000000 --lr 1e-3 --deterministic-mode --iterations-to-skip 3"
        command = [self.args.flatshard, "train", "--device", self.args.device, *flags.split()]
        command += f"--save {run} --save-interval-in-mins 1e-4 --nproc-per-node {ranks}".split()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            next((line for line in job.stdout or [] if line.startswith("step") and " 12/" in line), None)
            job.send_signal(signal.SIGHUP)
            _, log = job.communicate(timeout=self.args.timeout)
        saved = sorted(run.glob("step-*"))
        if job.returncode != 128 + signal.SIGHUP or len(saved) != 2:
            raise Failure(f"status {job.returncode}, with {saved}: {log[-800:]}")
        end = f"--exit-interval {int(saved[-1].name.removeprefix('step-')) + 3}"
        resumed = self.train(f"--load {run} {end}")
        return within(resumed, self.train(f"{flags} {end}")[-3:], ("step", "loss", "grad_norm"), 0)

    def divergence(self, precision: str) -> str:
        run = self.scratch / f"divergence-{precision}"
        flags = f"--model {FIXTURES / 'mistral/config.json'} --mock-data --seq-length 32"
        flags += f" --precision {precision} --save {run}"
        self.train(f"{flags} --train-iters 2")
        result = self.run(f"{flags} --load {run} --train-iters 3 --lr 1e38 --keep-last 1 --nproc-per-node 2")
        saved = [path.name for path in run.glob("step-*")]
        if result.returncode != 1 or saved != ["step-00000002"]:
            raise Failure(f"status {result.returncode}, with {saved}: {result.stderr[-800:]}")
        return result.stderr.strip().splitlines()[-1]

    def doctor(self, ranks: int) -> str:
        """Its gradients are exact under both transports, with delays and poison, at widths for the Hopper matmul."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "FLATSHARD_SHARE_GPUS": "1"}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}

        def rank(number: int) -> subprocess.CompletedProcess[str]:
            variables = os.environ | job | {"RANK": str(number), "LOCAL_RANK": str(number)}
            command = [self.args.flatshard, "doctor", "--json"]
            return subprocess.run(
                command, env=variables, capture_output=True, text=True, timeout=self.args.timeout, check=False
            )

        with ThreadPoolExecutor(ranks) as pool:
            first, *_ = pool.map(rank, range(ranks))
        if first.returncode != 0 or json.loads(first.stdout)["transports"]["peer_refusal"]:
            raise Failure(first.stdout[-400:] + first.stderr[-800:])
        return "exact"

    def peer_gradients(self, ranks: int, precision: str) -> str:
        """At llama-1b's widths and an odd vocabulary. After a step, Adam's first moment is a tenth of the gradient."""
        from safetensors.numpy import load_file

        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        config = json.loads((ROOT / "benches/models/llama-1b.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 16001}))
        flags = f"--model {folder / 'config.json'} --mock-data --seq-length 1024 --micro-batch-size 1 --train-iters 1"
        flags += f" --global-batch-size {2 * ranks} --nproc-per-node {ranks} --precision {precision} --clip-grad 0"
        for transport in ("collectives", "peer"):
            self.train(f"{flags} --transport {transport} --save {folder / transport}")
        gaps = []
        for shard in (folder / "collectives").glob("step-*/rank-*.safetensors"):
            want = load_file(shard)
            got = load_file(folder / "peer" / shard.parent.name / shard.name)
            moments = [name for name in want if "exp_avg/" in name]
            gaps += [float(abs(got[name] - want[name]).max() / abs(want[name]).max()) for name in moments]
        verdict = f"{len(gaps)} pieces differ by at most {max(gaps):.1e} of their largest element, allowed 1e-5"
        if not all(gap <= 1e-5 for gap in gaps):
            raise Failure(verdict)
        return verdict

    def chosen_flags(self, ranks: int) -> str:
        """The flags that the planner chooses change nothing but roundings, with dropout too."""
        flags = f"--model {FIXTURES / 'gpt2'} --data-path {FIXTURES / 'tokens.npy'} --seq-length 37 --train-iters 5"
        flags += f" --precision fp32 --hidden-dropout 0.1 --attention-dropout 0.1 --nproc-per-node {ranks}"
        metrics = self.scratch / f"chosen-{ranks}.jsonl"
        log = self.run(f"{flags} --no-save --metrics {metrics}", sharding="").stderr
        line = next((line for line in log.splitlines() if "chosen for speed and memory: --micro" in line), None)
        if line is None:
            raise Failure(log[-800:])
        by_hand = self.train(f"{flags} --micro-batch-size 1")
        return f"{line}; {within(read_steps(metrics), by_hand, ('loss', 'grad_norm'), 1e-4)}"

    def padding(self, ranks: int) -> str:
        """A GPU pads odd widths and a CPU does not. Each goes on from the other's checkpoint."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        sizes = {"hidden_size": 258, "intermediate_size": 301, "vocab_size": 261, "num_hidden_layers": 2}
        heads = {"model_type": "qwen2", "num_attention_heads": 3, "num_key_value_heads": 1}
        (folder / "config.json").write_text(json.dumps(sizes | heads))
        flags = f"--model {folder / 'config.json'} --data-path {FIXTURES / 'tokens.npy'} --seq-length 37"
        flags += f" --global-batch-size 4 --train-iters 9 --precision fp32 --nproc-per-node {ranks} --adam-eps 1e-6"
        mixed = []
        for device in (self.args.device, "cpu", self.args.device):
            mixed += self.train(f"{flags} --save {folder / 'run'} --exit-interval 3 --device {device}")
        return within(mixed, self.train(f"{flags} --device cpu"), ("step", "loss", "grad_norm"), 1e-4)

    def too_large(self) -> str:
        model = ROOT / "benches/models/llama-8b.json"
        result = self.run(f"--model {model} --mock-data --seq-length 2048 --offload none")
        if result.returncode != 1 or "it would fit" not in result.stderr:
            raise Failure(result.stderr)
        return result.stderr.strip()

    def real_text(self, others: list[Future[bool]]) -> str:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        model, metrics = self.scratch / "initial", self.scratch / "pytorch.jsonl"
        torch.manual_seed(0)
        with torch.device(self.args.device):
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(self.args.config)).save_pretrained(model)
        flags = f"""--model {model} --data-path {self.args.tokens} --no-shuffle --precision bf16 --train-iters 200
            --seq-length {self.args.seq_length} --micro-batch-size 16 --global-batch-size 16
            --lr 3e-4 --min-lr 3e-5 --lr-warmup-iters 20 --lr-decay-style cosine"""
        # Ranks that wait for each other on a shared GPU would take most of its time.
        wait(others)
        with ThreadPoolExecutor() as pool:
            ours = pool.submit(self.train, flags)
            sys.argv = [
                "reference.py",
                "train",
                "--device",
                self.args.device,
                "--metrics",
                str(metrics),
                *flags.split(),
            ]
            runpy.run_path(str(ROOT / "scripts/reference.py"), run_name="__main__")
        got, want = ours.result(), read_steps(metrics)
        ends = [f"{steps[0]['loss']:.3f} to {steps[-1]['loss']:.3f}" for steps in (got, want)]
        print(f"       loss {ends[0]}; PyTorch {ends[1]}")
        return within(got[-20:], want[-20:], ("loss",), 0.02)


def report(name: str, check: Callable[..., str], *arguments: object) -> bool:
    begun = time.monotonic()
    try:
        passed, detail = True, check(*arguments)
    except (Failure, subprocess.SubprocessError) as cause:
        passed, detail = False, str(cause)
    print(
        f"{'ok    ' if passed else 'FAILED'} {name} ({time.monotonic() - begun:.0f} s): {detail}\n", end="", flush=True
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--tokens", help="without them, the 200 steps on real text are left out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--config", default=str(ROOT / "benches/models/llama-135m.json"))
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one run of flatshard")
    parser.add_argument("--only", default="", help="run only the checks whose names contain this")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(8) as pool:
        checks, results = Checks(args, Path(scratch)), []

        def start(name: str, check: Callable[..., str], *arguments: object) -> None:
            if args.only in name:
                results.append(pool.submit(report, name, check, *arguments))

        for ranks in (4, 2):
            flags = f"--precision fp32 --nproc-per-node {ranks}"
            start(f"llama, fp32, {ranks} ranks", checks.fixture, "llama", flags, 1e-4)
            start(f"llama, fp32, {ranks} peers", checks.fixture, "llama", f"{flags} --transport peer", 1e-4)
            start(f"the doctor on {ranks} peers", checks.doctor, ranks)
            start(f"gradients at real widths, bf16, {ranks} peers", checks.peer_gradients, ranks, "bf16")
        start("gradients at real widths, fp8, 2 peers", checks.peer_gradients, 2, "fp8")
        for precision in ("fp32", "bf16", "fp8"):
            start(f"same bits on 1, 2 and 3 ranks, {precision}", checks.same_bits, precision)
        for model in sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()):
            start(f"{model}, fp32", checks.fixture, model, "--precision fp32", 1e-4)
            flags = "--precision fp32 --nproc-per-node 2 --transport peer"
            start(f"{model}, fp32, 2 peers", checks.fixture, model, flags, 1e-4)
        for adapter in sorted(FIXTURES.glob("*/adapter")):
            flags = f"--precision fp32 --adapter {adapter}"
            start(f"{adapter.parent.name}, LoRA", checks.fixture, adapter.parent.name, flags, 1e-4, "adapter")
        for model, ranks in (("llama3", 2), ("olmoe", 1)):
            flags = f"--precision fp32 --optimizer muon --nproc-per-node {ranks}"
            start(f"{model}, Muon, {ranks} ranks", checks.fixture, model, flags, 2**-8, "muon")
        for flags in ("", "--recompute --nproc-per-node 2 --tensor-model-parallel-size 2"):
            start(f"LoRA at real widths {flags}", checks.adapters, flags)
        for flags in ("--precision fp8", "--optimizer muon --optimizer-state-dtype bf16"):
            start(f"offload changes no bit, {flags}", checks.offload, flags)
        start("qwen3, bf16", checks.fixture, "qwen3", "--precision bf16 --recompute", 2e-2)
        for model in ("gpt2", "gemma3", "olmo2", "phi4"):
            start(f"{model}, bf16", checks.fixture, model, "--precision bf16", 2e-2)
        start("llama, fp16", checks.fixture, "llama", "--precision fp16", 5e-3)
        start("--pack changes no result", checks.packing)
        for case in [("fp32", 64, 1e-4), ("bf16", 64, 2e-3), ("bf16", 128, 2e-3), ("fp8", 64, 2e-2)]:
            start(f"samples end to end, {case[0]}, heads of {case[1]}", checks.end_to_end, *case)
        for ranks in (1, 2):
            start(f"the planner's choice on {ranks} ranks", checks.chosen_flags, ranks)
            start(f"odd widths on {ranks} ranks, resumed on a CPU and back", checks.padding, ranks)
            start(f"SIGHUP on {ranks} ranks, and a resume", checks.hang_up, ranks)
        for precision in ("bf16", "fp16", "fp8"):
            start(f"diverged weights are not saved, {precision}", checks.divergence, precision)
        for precision, tolerance in (("bf16", 2e-3), ("fp8", 2e-2)):
            for tensor, context, transport in ((2, 1, "collectives"), (2, 1, "peer"), (2, 2, "collectives")):
                name = f"a mesh at real widths, {precision}, tensor {tensor}, context {context}, {transport}"
                start(name, checks.mesh, precision, (tensor, context), transport, tolerance)
        for has_adapters, ranks in ((False, 2), (True, 1)):
            start(f"objective dpo, adapters {has_adapters}, {ranks} ranks", checks.dpo, has_adapters, ranks)
        for flags, family, is_on_policy, ranks in (
            ("--precision bf16", "llama", True, 3),
            ("--precision fp16 --lora-rank 8 --offload weights", "qwen3", True, 2),
            ("--precision fp32", "llama", False, 2),
            ("--precision fp8 --micro-batch-size 1", "llama", False, 2),
            ("--precision bf16 --micro-batch-size 1 --expert-model-parallel-size 1", "mixtral", False, 2),
        ):
            start(f"objective grpo, {family}, {flags}", checks.grpo, flags, family, is_on_policy, ranks)
        for flags in ("--precision fp32", "--precision bf16 --recompute --nproc-per-node 2"):
            start(f"Megatron's losses of the routers {flags}", checks.megatron_mixture, flags)
        for flags in ("", "--nproc-per-node 3 --tensor-model-parallel-size 3"):
            start(f"generate {flags}", checks.generate, flags)
        start("a model that is too large", checks.too_large)
        passed = not args.tokens or report("200 steps on real text, bf16", checks.real_text, results)
        sys.exit(0 if passed and all(result.result() for result in results) else 1)


if __name__ == "__main__":
    main()
