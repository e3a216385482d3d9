"""Times runs of `flatshard train` against each other."""

import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

MODELS = Path(__file__).resolve().parent / "models"
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    # Of a rank's buffers.
    gib: float
    log: str


def measure(flatshard: str, flags: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics.jsonl")
        # The weights must stay as they are, since the values that a GPU multiplies change its speed.
        flags += f" --lr 1e-20 --train-iters {WARM_UP_STEPS + steps} --no-save --metrics {metrics}"
        run = subprocess.run([flatshard, "train", *flags.split()], check=False, capture_output=True, text=True)
        if run.returncode != 0:
            raise RuntimeError(f"train {flags}\n{run.stderr}")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    tokens = sum(line["counted_tokens"] for line in lines[WARM_UP_STEPS:])
    seconds = lines[-1]["time"] - lines[WARM_UP_STEPS - 1]["time"]
    return Result(tokens / seconds, lines[-1]["peak_memory_bytes"] / 2**30, run.stderr)


def alternate(flatshard: str, runs: list[str], steps: int, repeats: int) -> list[Result]:
    """The median speed of each run. The order turns around each time, since a GPU slows down as it warms up."""
    results: dict[str, list[Result]] = {flags: [] for flags in runs}
    for repeat in range(repeats):
        for flags in reversed(runs) if repeat % 2 else runs:
            results[flags].append(measure(flatshard, flags, steps))
    return [
        Result(statistics.median(result.tokens_per_s for result in found), found[0].gib, found[0].log)
        for found in results.values()
    ]
