#!/usr/bin/env python3
"""Time and memory of tokenising, at growing sizes of text.

  data.py --flatshard target/release/flatshard --text some.txt --megabytes 100 1000

The text is repeated to each size, as one document. Each size is tokenised into an empty cache and then opened again.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak of resident MiB."""
    begun = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return time.monotonic() - begun, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def repeat(text: Path, size: int, out: Path) -> None:
    """Writes line by line, because a child's peak of memory starts at this process's."""
    with out.open("wb") as file:
        while file.tell() < size:
            with text.open("rb") as lines:
                for line in lines:
                    file.write(line)
                    if file.tell() >= size:
                        break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    if args.text.stat().st_size == 0:
        sys.exit(f"{args.text} is empty")

    print("| text | clock | CPU | CPU for each MB | peak memory | CPU to open it again |\n|---|---|---|---|---|---|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "text.txt")
            repeat(args.text, megabytes * 10**6, path)
            flags = ["--model", args.model, "--data-path", str(path), "--data-cache-path", scratch]
            (clock, cpu, peak), (_, again, _) = (measure([args.flatshard, "data", "prepare", *flags]) for _ in range(2))
            cells = f"{clock:.0f} s | {cpu:.0f} s | {cpu / megabytes:.2f} s | {peak:.0f} MiB | {again:.1f} s"
            print(f"| {megabytes} MB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
