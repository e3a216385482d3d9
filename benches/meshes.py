#!/usr/bin/env python3
"""Speed and exposed communication of llama-8b under tensor and context parallelism, on a node or simulated.

meshes.py --flatshard target/release/flatshard overlap   a tensor size of 2, on each transport and without overlap
meshes.py --flatshard target/release/flatshard long      131,072 tokens on several meshes
"""

import argparse
import json
import tempfile
from pathlib import Path

from runs import MODELS, NVLINK, add_node, measure

JOB = f"--model {MODELS / 'llama-8b.json'} --mock-data --micro-batch-size 1"
SHARDED = "--data-parallel-sharding-strategy optim_grads_params --keep-gathered never"
TENSOR = "--tensor-model-parallel-size"
CONTEXT = "--context-parallel-size"


def row(args: argparse.Namespace, work: str, variant: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        flags = f"{JOB} {SHARDED} {args.node.flags(args.link)} {work} {variant} --trace {trace}"
        result = measure(args.flatshard, f"{flags} --trace-steps {args.steps}", args.steps)
        summary = json.loads(trace.read_text())["summary"]
    total = summary["exposed_communication_seconds"]
    tensor, context = (summary["exposed_seconds_by_axis"].get(axis, 0.0) for axis in ("tensor", "context"))
    shares = [
        f"{seconds / summary['step_seconds']:.1%}" for seconds in (total - tensor - context, tensor, context, total)
    ]
    print(
        f"| `{variant}` | {summary['step_seconds']:.3f} | {result.buffer_gib:.1f} | {' | '.join(shares)} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["overlap", "long"])
    parser.add_argument("--flatshard", required=True)
    parser.add_argument("--link", type=int, default=NVLINK, help="in GB/s, where it is simulated")
    parser.add_argument("--steps", type=int, default=3)
    add_node(parser)
    args = parser.parse_args()
    ranks = args.node.ranks
    print(f"As {args.node}:\n")
    print("| flags | s a step | GiB | exposed: sharding | tensor | context | all |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    if args.work == "long":
        for mesh in (f"{CONTEXT} {ranks}", f"{TENSOR} {ranks}"):
            row(args, "--seq-length 131072 --global-batch-size 1 --recompute", mesh)
        return
    for overlap in ("", " --no-overlap"):
        for transport in ("collectives", "peer"):
            row(args, f"--seq-length 8192 --global-batch-size {ranks} {TENSOR} 2", f"--transport {transport}{overlap}")
    row(args, f"--seq-length 4096 --global-batch-size {2 * ranks}", f"{TENSOR} 1")


if __name__ == "__main__":
    main()
