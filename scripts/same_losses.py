#!/usr/bin/env python3
"""same_losses.py METRICS REFERENCE: fails unless every loss and gradient norm is within 1e-4 of the reference's."""

import json
import sys
from pathlib import Path


def values(path: str) -> list[float]:
    steps = map(json.loads, Path(path).read_text().splitlines())
    return [step[key] for step in steps for key in ("loss", "grad_norm")]


if __name__ == "__main__":
    got, want = map(values, sys.argv[1:])
    gap = max(abs(a - b) / b for a, b in zip(got, want, strict=True))
    print(f"largest relative difference {gap:.1e}")
    sys.exit(gap > 1e-4)
