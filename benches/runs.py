"""Times runs of `flatshard train` and of its peers, by the lines of JSON that they write as steps end."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MODELS = Path(__file__).resolve().parent / "models"
PEERS = Path(__file__).resolve().parent / "peers"
WARM_UP_STEPS = 2
SIMULATED_RANKS = 8
# In GB/s, what collectives reach over an H100's NVLink.
NVLINK = 350


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    step_seconds: float
    last_step: dict[str, Any]
    log: str

    @property
    def buffer_gib(self) -> float:
        return float(self.last_step["peak_memory_bytes"] / 2**30)

    @property
    def driver_gib(self) -> float:
        return float(self.last_step["gpu_memory_bytes"] / 2**30)


@dataclass(frozen=True)
class Node:
    """Several GPUs with a rank on each, or else one GPU as a simulated rank 0 of 8."""

    gpus: int

    @property
    def is_simulated(self) -> bool:
        return self.gpus == 1

    @property
    def ranks(self) -> int:
        return SIMULATED_RANKS if self.is_simulated else self.gpus

    def flags(self, link: int = NVLINK) -> str:
        """A simulated link of 0 has no limit."""
        if not self.is_simulated:
            return f"--nproc-per-node {self.gpus}"
        return f"--pretend-world {self.ranks}" + (f" --pretend-link {link}" if link else "")

    def rank_speed(self, result: Result) -> float:
        """A simulated run counts only the tokens of its one rank."""
        return result.tokens_per_s / self.gpus

    def __str__(self) -> str:
        return f"a simulated rank of {self.ranks}" if self.is_simulated else f"a rank of {self.ranks}"


def add_node(parser: argparse.ArgumentParser) -> None:
    described = f"runs a rank on each; with 1, it simulates a rank of {SIMULATED_RANKS}"
    parser.add_argument("--gpus", dest="node", type=lambda gpus: Node(int(gpus)), default=Node(1), help=described)


def peer(script: str) -> str:
    return f"{sys.executable} {PEERS / script}"


def run(command: str) -> tuple[list[dict[str, Any]], str]:
    """Its metrics, and its log."""
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        ended = subprocess.run([*command.split(), "--metrics", metrics], check=False, capture_output=True, text=True)
        if ended.returncode != 0:
            raise RuntimeError(f"{command}\n{ended.stderr[-3000:]}")
        return [json.loads(line) for line in metrics.read_text().splitlines()], ended.stderr


def time_steps(command: str, steps: int, warm_up: int = WARM_UP_STEPS) -> Result:
    lines, log = run(f"{command} --train-iters {warm_up + steps}")
    timed = lines[-steps:]
    seconds = lines[-1]["time"] - lines[-steps - 1]["time"]
    return Result(sum(line["counted_tokens"] for line in timed) / seconds, seconds / steps, lines[-1], log)


def measure(flatshard: str, flags: str, steps: int, warm_up: int = WARM_UP_STEPS) -> Result:
    # The weights must stay as they are, since the values that a GPU multiplies change its speed.
    return time_steps(f"{flatshard} train {flags} --lr 1e-20 --no-save", steps, warm_up)


def alternate(flatshard: str, runs: list[str], steps: int, repeats: int) -> list[Result]:
    """The median speed of each run. The order turns around each time, since a GPU slows down as it warms up."""
    results: dict[str, list[Result]] = {flags: [] for flags in runs}
    for repeat in range(repeats):
        for flags in reversed(runs) if repeat % 2 else runs:
            results[flags].append(measure(flatshard, flags, steps))
    return [median(found) for found in results.values()]


def median(results: list[Result]) -> Result:
    return replace(
        results[0],
        tokens_per_s=statistics.median(result.tokens_per_s for result in results),
        step_seconds=statistics.median(result.step_seconds for result in results),
    )
