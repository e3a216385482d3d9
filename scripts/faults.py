#!/usr/bin/env python3
"""Kills and stops the ranks of real `flatshard train` jobs, and measures how each job ends.

  faults.py --flatshard target/release/flatshard [--device cuda] [--transport peer] [--kills 50] [--stops 3]

A job must be gone within 5 s of a SIGKILL, or of the timeout after a SIGSTOP, with one message that names the rank.
A deterministic run that is killed and restarted must end with the bits of an unbroken one.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/models"
RANKS = 3
LIMIT_S = 5.0


class Failure(Exception):
    pass


def wait_until(what: str, holds: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds} s in vain until {what}")
        time.sleep(0.002)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


class Job:
    """A launcher and its ranks, which die with it when the `with` block ends."""

    def __init__(self, args: argparse.Namespace, folder: Path, flags: str) -> None:
        folder.mkdir()
        self.metrics, self.log = folder / "metrics.jsonl", folder / "stderr"
        command = [args.flatshard, "train", "--device", args.device, "--model", FIXTURES / "llama"]
        command += ["--data-path", FIXTURES / "tokens.npy", "--seq-length", "37", "--global-batch-size", "6"]
        command += ["--nproc-per-node", str(RANKS), "--transport", args.transport, "--metrics", self.metrics]
        command += ["--data-parallel-sharding-strategy", "optim_grads_params", *flags.split()]
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.launcher.kill()
        self.launcher.wait()

    def ranks(self) -> dict[int, int]:
        """The process id of each rank that the launcher has started."""
        found: dict[int, int] = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if int((process / "stat").read_text().rsplit(") ", 1)[1].split()[1]) == self.launcher.pid:
                    variables = (process / "environ").read_bytes().split(b"\0")
                    found |= {int(entry[5:]): int(process.name) for entry in variables if entry.startswith(b"RANK=")}
            except OSError:
                continue
        return found

    def wait_for_ranks(self) -> dict[int, int]:
        wait_until("the ranks start", lambda: len(self.ranks()) == RANKS or self.has_failed())
        return self.ranks()

    def has_failed(self) -> bool:
        if self.launcher.poll():
            raise Failure(self.log.read_text())
        return False

    def wait_for_step(self, step: int) -> None:
        def reached() -> bool:
            return self.metrics.exists() and self.metrics.read_text().count("\n") >= step or self.has_failed()

        wait_until(f"step {step}", reached)

    def finish(self) -> list[tuple[float, float]]:
        if self.launcher.wait(300):
            raise Failure(self.log.read_text())
        return [(step["loss"], step["grad_norm"]) for step in map(json.loads, self.metrics.read_text().splitlines())]


def hit(args: argparse.Namespace, folder: Path, sent: signal.Signals, at_start: bool) -> tuple[float, str]:
    """Signals a random rank at a random moment. Returns the seconds until all are gone, and the message."""
    allowance = args.timeout if sent == signal.SIGSTOP else 0
    with Job(args, folder, f"--train-iters 1000000 --timeout {allowance or 600}") as job:
        pids, victim = job.wait_for_ranks(), random.randrange(RANKS)
        if not at_start:
            job.wait_for_step(1)
        time.sleep(random.uniform(0, 0.05 if at_start else 0.5))
        os.kill(pids[victim], sent)
        begun = time.monotonic()
        wait_until("all are gone", lambda: job.launcher.poll() is not None and not any(map(is_running, pids.values())))
        seconds = time.monotonic() - begun - allowance
    errors = [line for line in job.log.read_text().splitlines() if line.startswith("error")]
    named = len(errors) == 1 and errors[0].startswith(f"error: rank {victim} (host ")
    if not named or job.launcher.returncode == 0 or seconds > LIMIT_S:
        raise Failure(f"{sent.name} to rank {victim}: gone after {seconds:.2f} s, with {errors}")
    return seconds, errors[0]


def campaign(args: argparse.Namespace, scratch: Path, sent: signal.Signals, count: int) -> None:
    # Every fifth kill falls into the start, while the ranks still connect.
    hits = [hit(args, scratch / f"{sent.name}-{i}", sent, sent == signal.SIGKILL and i % 5 == 4) for i in range(count)]
    times = [seconds for seconds, _ in hits]
    since = "the signal" if sent == signal.SIGKILL else f"the timeout of {args.timeout} s"
    print(f"{count} × {sent.name}: all gone {statistics.median(times):.2f} s after {since}, at most {max(times):.2f} s")
    print(f"  {hits[0][1]}")


def restarts(args: argparse.Namespace, scratch: Path) -> None:
    stretch = args.steps_between_restarts
    steps = stretch * (args.restarts + 1)
    flags = f"--train-iters {steps} --deterministic-mode --save run --save-interval 7 --max-restarts {args.restarts}"
    with Job(args, scratch / "unbroken", flags) as job:
        unbroken = job.finish()
    with Job(args, scratch / "killed", flags) as job:
        for kill in range(args.restarts):
            job.wait_for_step(stretch * kill + round(stretch * random.uniform(0.2, 0.6)))
            os.kill(job.wait_for_ranks()[kill % RANKS], signal.SIGKILL)
        killed = job.finish()
    if job.log.read_text().count("restarting all ranks") != args.restarts:
        raise Failure(f"not {args.restarts} restarts:\n{job.log.read_text()}")
    saved = [
        [file.read_bytes() for file in sorted((scratch / run).glob(f"run/step-{steps:08}/*.safetensors"))]
        for run in ("unbroken", "killed")
    ]
    if killed != unbroken or saved[0] != saved[1] or not saved[0]:
        raise Failure("the restarted run differs from the unbroken one")
    print(f"killed {args.restarts} times: {steps} losses and norms, the weights and the optimizer have the same bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flatshard", type=os.path.abspath, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--transport", default="collectives")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--stops", type=int, default=3)
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--steps-between-restarts", type=int, default=100)
    parser.add_argument("--timeout", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for sent, count in ((signal.SIGKILL, args.kills), (signal.SIGSTOP, args.stops)):
                if count:
                    campaign(args, Path(scratch), sent, count)
            if args.restarts:
                restarts(args, Path(scratch))
        except Failure as failure:
            sys.exit(f"FAILED: {failure}")


if __name__ == "__main__":
    main()
