"""Trains with flatshard and its peers in turn, and prints their speed and memory as tables.

Usage: python benches/compare.py [WORK[:ENGINE,...]]...

Every figure is taken from outside the engine, in one way for all: speed from the moments at which steps are reported,
and GPU memory from the driver. flatshard runs before and after the others, since a GPU slows down as it warms up.
Without arguments it runs all work for a GPU, with all engines. With --gpus, each GPU has a rank with that work.
"""

import argparse
import ctypes
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from runs import WARM_UP_STEPS

ROOT = Path(__file__).resolve().parent.parent
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")

PEERS = (
    "fsdp2-tuned",
    "fsdp2-tuned-keep-gathered",
    "fsdp2-float8",
    "fsdp2-float8-keep-gathered",
    "megatron",
    "megatron-liger",
    "fsdp2",
)
# flatshard's variants, by the flags that make them.
VARIANTS = {
    "flatshard": "",
    "flatshard-fp8": "--precision fp8",
    "flatshard-fp8-head": "--precision fp8 --fp8-head",
    "flatshard-unfused": "--no-gradient-accumulation-fusion",
    "flatshard-deterministic": "--deterministic-mode",
    "flatshard-keep-gathered": "--keep-gathered step",
    "flatshard-peer": "--transport peer",
    "flatshard-no-overlap": "--no-overlap",
    "flatshard-350GB/s": "--pretend-link 350",
    "flatshard-350GB/s-no-overlap": "--pretend-link 350 --no-overlap",
    "flatshard-50GB/s": "--pretend-link 50",
    "flatshard-2-ranks": "--nproc-per-node 2",
}
FLOORS = ("floor", "floor-float8")
OWN = ("flatshard", "flatshard-fp8", "flatshard-fp8-head", "flatshard-unfused", "flatshard-deterministic")
ON_ONE_GPU = (*OWN, *PEERS, *FLOORS)
BESIDE_FLOOR = ("flatshard", "floor")
ON_PRETENDED_GPUS = (*ON_ONE_GPU, "flatshard-keep-gathered", *(name for name in VARIANTS if "GB/s" in name))
ON_REAL_GPUS = (*ON_ONE_GPU, "flatshard-keep-gathered", "flatshard-peer", "flatshard-no-overlap")


@dataclass(frozen=True)
class Work:
    """One rank's step: `rounds` micro-batches of `samples` samples of `length` tokens."""

    model: str
    rounds: int
    samples: int
    length: int
    engines: tuple[str, ...] = ON_ONE_GPU
    world: int = 1
    is_simulated: bool = False
    on_cpu: bool = False

    def __str__(self) -> str:
        work = f"{self.model}, {self.rounds} × {self.samples} × {self.length} tokens"
        if self.is_simulated:
            return f"{work}, as rank 0 of a simulated {self.world}"
        return f"{work} on each of {self.world} GPUs" if self.world > 1 else work

    def on(self, gpus: int) -> "Work":
        if gpus == 1 or self.on_cpu:
            return self
        return replace(self, world=gpus, is_simulated=False, engines=ON_REAL_GPUS)


WORKS = {
    "1b": Work("llama-1b", 4, 4, 2048),
    "3b": Work("llama-3b", 8, 1, 2048),
    "135m": Work("llama-135m", 4, 8, 2048),
    "8b": Work("llama-8b", 2, 1, 4096, ON_PRETENDED_GPUS, world=8, is_simulated=True),
    "32k": Work(
        "llama-1b", 1, 1, 32768, ("flatshard", "flatshard-deterministic", "fsdp2-tuned-keep-gathered", "floor")
    ),
    "qwen2.5": Work("qwen2.5-0.5b", 4, 4, 2048, BESIDE_FLOOR),
    "qwen3": Work("qwen3-1.7b", 4, 4, 2048, BESIDE_FLOOR),
    "gemma3": Work("gemma3-1b", 4, 4, 2048, BESIDE_FLOOR),
    "heads-80": Work("heads-80", 4, 4, 2048, BESIDE_FLOOR),
    "heads-96": Work("heads-96", 4, 4, 2048, BESIDE_FLOOR),
    "cpu": Work("llama-135m", 2, 4, 256, ("flatshard", "flatshard-2-ranks", "pytorch"), on_cpu=True),
}


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    first_step_seconds: float
    gpu_bytes: int | None
    planned_bytes: int | None
    exposed_communication: float | None


class Gpu:
    """The first visible GPU, as NVIDIA's management library sees it."""

    def __init__(self) -> None:
        self.nvml, self.handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        self.call("nvmlInit_v2")
        if first.isdigit():
            self.call("nvmlDeviceGetHandleByIndex_v2", int(first), ctypes.byref(self.handle))
        else:
            self.call("nvmlDeviceGetHandleByUUID", first.encode(), ctypes.byref(self.handle))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.nvml, function)(*arguments):
            raise OSError(f"{function} failed with status {status}")

    def used_bytes(self) -> int:
        total_free_used = (ctypes.c_ulonglong * 3)()
        self.call("nvmlDeviceGetMemoryInfo", self.handle, total_free_used)
        return int(total_free_used[2])

    def __str__(self) -> str:
        name, driver = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
        self.call("nvmlDeviceGetName", self.handle, name, len(name))
        self.call("nvmlSystemGetDriverVersion", driver, len(driver))
        return f"{name.value.decode()}, driver {driver.value.decode()}"


def save_random_model(config: Path, folder: Path) -> None:
    """The PyTorch reference trains only a saved model, on saved tokens."""
    import numpy as np
    import transformers

    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.from_pretrained(config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, settings.vocab_size, 1 << 16, dtype=np.int32))


def command(engine: str, work: Work, steps: int, flatshard: Path, folder: Path) -> list[str]:
    flags = f"--seq-length {work.length} --micro-batch-size {work.samples} --train-iters {steps}".split()
    flags += ["--global-batch-size", str(work.rounds * work.samples * work.world)]
    flags += ["--metrics", str(folder / "metrics")]
    # A floor is one rank's work in any case.
    if work.is_simulated or engine in FLOORS:
        flags += ["--pretend-world", str(work.world)]
    real_ranks = [] if work.is_simulated or work.world == 1 else ["--nproc-per-node", str(work.world)]
    # So low a rate keeps the weights realistic, also where a pretended world repeats one shard.
    rate = ["--lr", "1e-7", "--lr-decay-style", "constant"]
    config = ROOT / "benches" / "models" / f"{work.model}.json"
    if work.on_cpu:
        save_random_model(config, folder)
        flags += ["--model", str(folder), "--data-path", str(folder / "tokens.npy"), "--device", "cpu"]
    else:
        flags += ["--model", str(config)]
        flags += ["--mock-data", "--device", "cuda"] if engine in VARIANTS else []

    if engine in VARIANTS:
        trace = ["--trace", str(folder / "trace"), "--trace-steps", str(steps - WARM_UP_STEPS)]
        flags += ["--data-parallel-sharding-strategy", "optim_grads_params"]
        flags += [] if "--keep-gathered" in VARIANTS[engine] else ["--keep-gathered", "never"]
        flags += ["--no-save", *VARIANTS[engine].split(), *(trace if "GB/s" in engine or real_ranks else [])]
        return [str(flatshard), "train", *flags, *rate, *real_ranks]
    if engine == "pytorch":
        return [sys.executable, str(ROOT / "scripts" / "reference.py"), "train", *flags, *rate]
    if engine in FLOORS:
        flags += ["--float8"] if engine == "floor-float8" else []
        return [sys.executable, str(ROOT / "benches" / "peers" / "floor.py"), *flags]
    words = engine.replace("-keep-gathered", " --keep-gathered").split()
    launcher = [*TORCHRUN, *real_ranks] if real_ranks else []
    return [sys.executable, *launcher, str(ROOT / "benches" / "peers" / "throughput.py"), *words, *flags]


def measure(engine: str, work: Work, steps: int, flatshard: Path, gpu: Gpu | None) -> Result:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = command(engine, work, steps, flatshard, folder)
        metrics, log = folder / "metrics", folder / "log"
        metrics.touch()
        idle_bytes, most_bytes = gpu.used_bytes() if gpu else 0, 0
        ends: list[float] = []
        begun = time.perf_counter()
        with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as process:
            while process.poll() is None:
                time.sleep(0.001 if gpu else 0.01)
                reported = metrics.read_text().count("\n") - len(ends)
                ends += [time.perf_counter()] * reported
                if gpu and reported and len(ends) >= WARM_UP_STEPS:
                    most_bytes = max(most_bytes, gpu.used_bytes() - idle_bytes)
        if process.returncode or len(ends) < steps:
            raise RuntimeError("\n".join(log.read_text().splitlines()[-8:]))
        reports = [json.loads(line) for line in metrics.read_text().splitlines()]
        losses = [report.get("loss", 0.0) for report in reports]
        if not all(loss is not None and math.isfinite(loss) for loss in losses):
            raise RuntimeError(f"the loss is not finite, and such numbers multiply faster: {losses}")
        summary = json.loads((folder / "trace").read_text())["summary"] if (folder / "trace").exists() else None

    tokens = (steps - WARM_UP_STEPS) * work.rounds * work.samples * work.length
    return Result(
        tokens_per_s=tokens / (ends[steps - 1] - ends[WARM_UP_STEPS - 1]),
        first_step_seconds=ends[0] - begun,
        gpu_bytes=most_bytes if gpu else None,
        planned_bytes=reports[-1].get("peak_memory_bytes"),
        exposed_communication=summary["exposed_communication_seconds"] / summary["step_seconds"] if summary else None,
    )


def row(engine: str, result: Result, own: Result | None) -> str:
    is_limit = engine in FLOORS
    cells = [
        engine,
        f"{result.tokens_per_s:,.0f}",
        f"{result.tokens_per_s / own.tokens_per_s:.3f}×" if own else "",
        f"{result.gpu_bytes / 2**30:.1f}" if result.gpu_bytes and not is_limit else "",
        "" if is_limit else f"{result.first_step_seconds:.1f}",
        "" if result.exposed_communication is None else f"{result.exposed_communication:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def choose(text: str, gpus: int) -> Work:
    name, _, engines = text.partition(":")
    if name not in WORKS:
        raise ValueError(f"{name} is none of {', '.join(WORKS)}")
    work = WORKS[name].on(gpus)
    if not engines:
        return work
    if not set(engines.split(",")) <= set(work.engines):
        raise ValueError(f"the engines of {name} are {', '.join(work.engines)}")
    return replace(work, engines=tuple(engines.split(",")))


def measure_engines(work: Work, steps: int, flatshard: Path, gpu: Gpu | None) -> dict[str, Result]:
    """Those that fail are left out, with their errors on stderr."""
    again = ["flatshard"] if "flatshard" in work.engines and len(work.engines) > 1 else []
    results: dict[str, Result] = {}
    for engine in [*work.engines, *again]:
        try:
            result = measure(engine, work, steps, flatshard, gpu)
        except (OSError, RuntimeError) as error:
            print(f"{engine} failed:\n{error}", file=sys.stderr, flush=True)
            continue
        if engine in results:
            result = replace(result, tokens_per_s=(result.tokens_per_s + results[engine].tokens_per_s) / 2)
        results[engine] = result
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORKS)}, such as 1b:flatshard,megatron")
    parser.add_argument("--gpus", type=int, default=1, help="of this node; speeds are still those of one rank")
    parser.add_argument("--steps", type=int, default=8, help=f"timed steps, after {WARM_UP_STEPS} to warm up")
    parser.add_argument("--binary", type=Path, help="the flatshard command; without it, Cargo builds one")
    parser.add_argument("--json", type=Path, help="a file that gets each result as a line of JSON")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        chosen = [choose(text, args.gpus) for text in args.work or (name for name in WORKS if name != "cpu")]
    except ValueError as error:
        parser.error(str(error))
    try:
        gpu = Gpu() if any(not work.on_cpu for work in chosen) else None
    except OSError as error:
        parser.error(f"no NVIDIA GPU was found ({error}); the work called cpu needs none")
    if not args.binary:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "flatshard"
    flatshard = (args.binary or built).resolve()

    failures = 0
    for work in chosen:
        device = None if work.on_cpu else gpu
        print(f"\n{work}, on {device or f'{len(os.sched_getaffinity(0))} CPU cores'}\n", flush=True)
        results = measure_engines(work, WARM_UP_STEPS + args.steps, flatshard, device)
        failures += len(work.engines) - len(results)
        print("| engine | tokens/s | relative speed | GiB | s to first step | exposed communication |")
        print("|---|--:|--:|--:|--:|--:|")
        for engine, result in results.items():
            print(row(engine, result, results.get("flatshard")), flush=True)
            if args.json:
                with args.json.open("a") as lines:
                    print(json.dumps({"work": str(work), "engine": engine, **asdict(result)}), file=lines)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
