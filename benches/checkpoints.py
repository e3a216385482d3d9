"""Times flatshard's checkpoints beside torch.distributed.checkpoint, on the same tensors and disk.

    python benches/checkpoints.py speed target/release/flatshard benches/models/llama-135m.json SCRATCH
    python benches/checkpoints.py stall target/release/flatshard benches/models/llama-1b.json SCRATCH
    python benches/checkpoints.py timer target/release/flatshard benches/models/llama-1b.json SCRATCH

`speed` times the second of two saves on 2 CPU ranks, since flatshard's first also waits for the first use of the
optimizer's memory, and loads on 2 and on 3 ranks with a cold page cache. `stall` measures how long a save holds up
training on one device. `timer` compares a run that saves on a timer with the same run without saves, before and after
it. SCRATCH is a folder on the disk to test.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import spawn

BLOCK = 16 << 20
STATES = ("weights", "exp_avg", "exp_avg_sq")


def state_shapes(config: Path) -> dict[str, tuple[int, ...]]:
    """The fp32 weights and AdamW moments of a Llama."""
    c = json.loads(config.read_text())
    hidden, inner = c["hidden_size"], c["intermediate_size"]
    kv = hidden // c["num_attention_heads"] * c["num_key_value_heads"]
    shapes: dict[str, tuple[int, ...]] = {"embed": (c["vocab_size"], hidden), "norm": (hidden,)}
    if not c.get("tie_word_embeddings"):
        shapes["head"] = shapes["embed"]
    block: list[tuple[int, ...]] = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
    block += [(inner, hidden), (inner, hidden), (hidden, inner), (hidden,), (hidden,)]
    shapes |= {f"{layer}.{i}": shape for layer in range(c["num_hidden_layers"]) for i, shape in enumerate(block)}
    return {f"{state}.{name}": shape for state in STATES for name, shape in shapes.items()}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_seconds(folder: Path, size: int) -> tuple[float, float]:
    """One plain file of this size: written and synced, and read with a cold cache."""
    path, block = folder / "plain", bytearray(os.urandom(BLOCK))
    with path.open("w+b", buffering=0) as file:
        write = timed(lambda: [file.write(block) for _ in range(size // BLOCK)]) + timed(lambda: os.fsync(file))
        drop_from_cache(folder)
        file.seek(0)
        read = timed(lambda: [file.readinto(block) for _ in range(size // BLOCK)])
    path.unlink()
    return write, read


def torch_rank(rank: int, ranks: int, config: Path, folder: Path, saves: bool) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=ranks)
    make, mesh = dtensor.ones if saves else dtensor.empty, init_device_mesh("cpu", (ranks,))
    shapes = state_shapes(config)
    state = {name: make(shape, device_mesh=mesh, placements=[dtensor.Shard(0)]) for name, shape in shapes.items()}
    call: Callable[..., object] = dcp.save if saves else dcp.load
    if saves:
        call(state, checkpoint_id=folder / "torch-first")
    dist.barrier()
    seconds = timed(lambda: (call(state, checkpoint_id=folder / "torch"), dist.barrier()))
    if rank == 0:
        (folder / "seconds").write_text(str(seconds))
    dist.destroy_process_group()


def torch_seconds(config: Path, folder: Path, ranks: int, saves: bool) -> float:
    (folder / "meeting").unlink(missing_ok=True)
    drop_from_cache(folder)
    spawn(torch_rank, (ranks, config, folder, saves), ranks)
    return float((folder / "seconds").read_text())


def flatshard_seconds(args: argparse.Namespace, folder: Path, ranks: int, saves: bool) -> float:
    drop_from_cache(folder)
    flags = f"--device cpu --mock-data --seq-length 8 --global-batch-size 2 --nproc-per-node {ranks} --train-iters"
    where = ["2", "--save-interval", "1", "--save"] if saves else ["3", "--no-save", "--load"]
    command = [args.flatshard, "train", "--model", args.config, *flags.split(), *where, folder / "flatshard"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    word_before = "iB" if saves else "read"
    return float(re.findall(rf"{word_before} in ([\d.]+) s\)", log)[-1])


def speed(args: argparse.Namespace, folder: Path) -> None:
    size = 4 * sum(torch.Size(shape).numel() for shape in state_shapes(args.config).values())
    tasks = {"save on 2 ranks": (2, True), "load on 2": (2, False), "load on 3": (3, False)}
    runs: dict[str, list[tuple[float, float, float]]] = {task: [] for task in tasks}
    for _ in range(args.repeats):
        write, read = disk_seconds(folder, size)
        for task, (ranks, saves) in tasks.items():
            ours = flatshard_seconds(args, folder, ranks, saves)
            runs[task].append((ours, torch_seconds(args.config, folder, ranks, saves), write if saves else read))
        for name in ("flatshard", "torch", "torch-first"):
            shutil.rmtree(folder / name)
    print(f"{size / 1e9:.2f} GB; median seconds of {args.repeats}; load average {os.getloadavg()[0]:.1f}")
    print(f"{'':16}{'flatshard':>10}{'torch':>8}{'plain file':>12}{'x torch':>9}{'% of disk':>11}")
    for task, times in runs.items():
        ours, peer, disk = map(statistics.median, zip(*times, strict=True))
        print(f"{task:16}{ours:10.2f}{peer:8.2f}{disk:12.2f}{peer / ours:9.2f}{100 * disk / ours:11.0f}")


def flatshard_stalls(args: argparse.Namespace, folder: Path) -> None:
    """A stall is what the steps after a save take beyond the median step, by the times at which their lines arrive."""
    interval, window = args.save_interval, 4
    flags = f"--mock-data --device {args.device} --train-iters 1000000 --keep-last 1 --save-interval {interval}"
    flags += f" --nproc-per-node 1 --seq-length {args.seq_length} --micro-batch-size 4 --global-batch-size 16"
    command = [args.flatshard, "train", "--model", args.config, *flags.split(), "--save", folder / "flatshard"]
    command += ["--metrics", folder / "metrics"]
    ends: list[float] = []
    is_written = False
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout or []:
            if line.startswith("step "):
                ends.append(time.perf_counter())
            else:
                is_written |= line.startswith("saved ")
                print(f"flatshard: {line}", end="", flush=True)
            if len(ends) == 2 * interval + (window if is_written else -1):
                run.kill()
                break
    used = json.loads((folder / "metrics").read_text().splitlines()[1]).get("gpu_memory_bytes", 0)
    print(f"flatshard: the driver counts {used / 2**30:.2f} GiB of GPU memory as used")
    steps = [after - before for before, after in pairwise(ends)]
    usual = statistics.median(steps[: interval - 1])
    print(f"flatshard: a step takes {usual:.3f} s; all steps, in ms: {[round(1000 * step) for step in steps]}")
    for save in range(1, 1 + len(ends) // interval):
        print(f"flatshard, save {save}: stall {sum(steps[save * interval - 1 :][:window]) - window * usual:.3f} s")
    if not is_written:
        print("flatshard: a second save would have waited for the disk; raise --save-interval")


class StagingOnly(dcp.FileSystemWriter):
    """Writes nothing, so that the peer's stall has no share of the disk or of Python's lock in it."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        done: torch.futures.Future[list[Any]] = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, metadata: Any, results: Any) -> None:
        pass


def stall(args: argparse.Namespace, folder: Path) -> None:
    flatshard_stalls(args, folder)
    state = {name: torch.ones(shape, device=args.device) for name, shape in state_shapes(args.config).items()}
    for label, cached in [("a cached pinned snapshot", True), ("defaults", False)][args.device != "cuda" :]:
        writer = StagingOnly(folder / "torch", cache_staged_state_dict=cached)
        for save in (1, 2):
            start = time.perf_counter()
            pending: Any = dcp.async_save(state, storage_writer=writer, no_dist=True)
            print(f"async_save with {label}, save {save}: stall {time.perf_counter() - start:.3f} s", flush=True)
            pending.result()


def seconds_for_steps(args: argparse.Namespace, folder: Path, flags: str, minutes: float) -> tuple[float, int, int]:
    """How long a run's steps took after the fifth, how many those were, and how many saves ended among them."""
    metrics = folder / "metrics"
    metrics.unlink(missing_ok=True)
    flags += f" --mock-data --device {args.device} --nproc-per-node 1 --train-iters 1000000"
    flags += f" --seq-length {args.seq_length} --micro-batch-size 4 --global-batch-size 16"
    flags += f" --exit-duration-in-mins {minutes}"
    command = [args.flatshard, "train", "--model", args.config, *flags.split(), "--metrics", metrics]
    log = subprocess.run(command, check=True, cwd=folder, capture_output=True, text=True).stderr
    print(log, end="", flush=True)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()][4:]
    saves = sum(int(step) < lines[-1]["step"] for step in re.findall(r"saved step (\d+)", log))
    return lines[-1]["time"] - lines[0]["time"], len(lines) - 1, saves


def timer(args: argparse.Namespace, folder: Path) -> None:
    args.flatshard = args.flatshard.resolve()
    args.config = args.config.resolve()
    before = seconds_for_steps(args, folder, "--no-save", args.minutes / 4)
    seconds, steps, saves = seconds_for_steps(args, folder, f"--save-interval-in-mins {args.timer}", args.minutes)
    after = seconds_for_steps(args, folder, "--no-save", args.minutes / 4)
    usual = (before[0] + after[0]) / (before[1] + after[1])
    lost = seconds - steps * usual
    print(f"a step without saves: {before[0] / before[1]:.4f} s before, {after[0] / after[1]:.4f} s after")
    print(f"a step with {saves} saves in {seconds:.0f} s: {seconds / steps:.4f} s, which costs {lost / seconds:.2%}")
    print(f"each save costs {lost / saves:.3f} s, which is {lost / saves / 600:.3%} of the default timer's 10 minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "stall", "timer"])
    for name in ("flatshard", "config", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="of speed")
    parser.add_argument("--device", default="cuda", help="of stall and timer")
    parser.add_argument("--seq-length", type=int, default=2048, help="of stall and timer")
    parser.add_argument("--save-interval", type=int, default=24, help="of stall: steps that outlast a save's writing")
    parser.add_argument("--timer", type=float, default=0.5, help="of timer: minutes between saves")
    parser.add_argument("--minutes", type=float, default=3.0, help="of timer: how long the run with saves lasts")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=args.scratch.resolve()) as folder:
        {"speed": speed, "stall": stall, "timer": timer}[args.what](args, Path(folder))


if __name__ == "__main__":
    main()
