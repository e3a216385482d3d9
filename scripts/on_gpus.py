#!/usr/bin/env python3
"""Runs every check, or every benchmark, on this node's GPUs, and writes one report.

  on_gpus.py checks        whether the results are right
  on_gpus.py benchmarks    speed and memory, beside the peers

On one GPU, jobs of several ranks share it in the checks, and are simulated in the benchmarks. On several they are real.
A part that fails does not stop the others. The peers and references need:

  pip install torch transformers peft megatron-fsdp liger-kernel torchao

Cargo builds what is needed. For a node without Rust, run it with `--build-into DIR` where there is one, copy the
checkout to the same path there, and give `--programs DIR`.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent

GPU_TESTS = "--ignored cuda --skip nvrtc"


@dataclass(frozen=True)
class Part:
    name: str
    command: str
    folder: str = "."


def crate_folder(crate: str) -> str:
    return "." if crate == "flatshard" else crate


def checks(programs: Path, gpus: int) -> list[Part]:
    flatshard = programs / "flatshard"
    # Some have more ranks than a small node has GPUs.
    script = f"env FLATSHARD_SHARE_GPUS=1 {sys.executable} scripts"
    on_cuda = f"--flatshard {flatshard} --device cuda"
    ranks = max(gpus, 4)
    faults = f"{script}/faults.py {on_cuda} --kills 2 --stops 1 --restarts 1 --steps-between-restarts 20"
    tests = [
        Part(f"tests/{path.parent.name}/{path.name}", f"{path} {GPU_TESTS}", crate_folder(path.parent.name))
        for path in sorted(programs.glob("tests/*/*"))
    ]
    return [
        *tests,
        Part("command", f"{script}/gpu_checks.py {on_cuda}"),
        Part("stress", f"{flatshard} stress --device cuda --cases 40"),
        Part("combinations", f"{script}/combinations.py {on_cuda} --cases 30 --ranks {ranks} --jobs 4"),
        Part("meshes", f"{script}/check_meshes.py {on_cuda} --most-ranks {ranks} --one-in {1 if gpus > 1 else 8}"),
        Part("gradients", f"{script}/gradient_accuracy.py --flatshard {flatshard}"),
        *(Part(f"faults/{transport}", f"{faults} --transport {transport}") for transport in ("collectives", "peer")),
    ]


def benchmarks(programs: Path, gpus: int) -> list[Part]:
    flatshard = programs / "flatshard"
    script = f"{sys.executable} benches"
    alone = f"--flatshard {flatshard}"
    node = f"{alone} --gpus {gpus}"
    compare = f"{script}/compare.py --binary {flatshard}"
    llama = "benches/models/llama-1b.json"
    traced = f"--model {llama} --mock-data --seq-length 2048 --micro-batch-size 4 --global-batch-size 16"
    traced += " --nproc-per-node 1 --lr 1e-20 --train-iters 7"
    scratch = tempfile.gettempdir()
    parts = [
        *(Part(f"peers/{work}", f"{compare} {work}") for work in ("1b", "3b", "135m", "32k")),
        Part("peers/node", f"{compare} --gpus {gpus} 8b {'1b' if gpus > 1 else ''}"),
        Part("families", f"{compare} qwen2.5 qwen3 gemma3 heads-80 heads-96"),
        *(Part(f"shapes/{work}", f"{script}/shapes.py {node} {work}") for work in ("odd", "sweep", "defaults")),
        Part("transports", f"{script}/transports.py {node} node"),
        *(Part(f"meshes/{work}", f"{script}/meshes.py {node} {work}") for work in ("overlap", "long")),
        *(Part(f"experts/{work}", f"{script}/experts.py {node} {work}") for work in ("one", "node")),
        Part("lora", f"{script}/fitting.py {alone} lora"),
        *(Part(f"offload/{work}", f"{script}/fitting.py {alone} {work}") for work in ("link", "offload", "8b", "3b")),
        Part("muon/flatshard", f"{programs / 'muon'}"),
        Part("muon/pytorch", f"{script}/fitting.py {alone} muon"),
        Part("generation", f"{script}/generation.py --program {programs / 'generate'}"),
        Part("packing", f"{script}/packing.py {alone} --model {llama}"),
        Part("checkpoints/stall", f"{script}/checkpoints.py stall {flatshard} {llama} {scratch} --save-interval 40"),
        Part("checkpoints/timer", f"{script}/checkpoints.py timer {flatshard} {llama} {scratch} --minutes 1.6"),
        Part("kernels", f"{programs / 'roofline'}"),
        Part("trace", f"{flatshard} train {traced} --trace {scratch}/flatshard-trace.json --trace-steps 5"),
    ]
    for flags in ("", "--dropout", "--non-causal"):
        name = flags.removeprefix("--") or "causal"
        parts.append(Part(f"attention/{name}", f"{script}/attention.py --binary {programs / 'attention'} {flags}"))
    return parts


SUITES = {"checks": checks, "benchmarks": benchmarks}


def cargo(arguments: str) -> list[tuple[str, str, str]]:
    """The crate, the name and the path of each program that it builds."""
    command = ["cargo", *arguments.split(), "--locked", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    built = []
    for message in map(json.loads, messages.splitlines()):
        if message.get("executable"):
            folder = Path(message["manifest_path"]).parent
            is_test = message["profile"]["test"] and message["target"]["kind"] != ["bench"]
            if is_test == arguments.startswith("test"):
                crate = "flatshard" if folder == ROOT else folder.name
                built.append((crate, message["target"]["name"], message["executable"]))
    return built


def build(suite: str, programs: Path) -> None:
    programs.mkdir(parents=True, exist_ok=True)
    benches = "--bench attention --bench generate --bench muon --bench roofline"
    for _, name, path in cargo(f"build --release --workspace --bin flatshard {benches}"):
        shutil.copy(path, programs / name)
    if suite == "benchmarks":
        return
    shutil.rmtree(programs / "tests", ignore_errors=True)
    for crate, name, path in cargo("test --no-run --workspace --tests"):
        listed = subprocess.run([path, "--list", *GPU_TESTS.split()], check=True, capture_output=True, text=True)
        if ": test" in listed.stdout:
            (programs / "tests" / crate).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, programs / "tests" / crate / name)


def count_gpus(flatshard: Path) -> int:
    report = subprocess.run([flatshard, "doctor", "--json"], check=False, stdout=subprocess.PIPE).stdout
    return len(json.loads(report)["gpus"])


def choose(parts: list[Part], prefixes: list[str]) -> list[Part]:
    for prefix in prefixes:
        if not any(part.name.startswith(prefix) for part in parts):
            sys.exit(f"{prefix} starts none of {', '.join(part.name for part in parts)}")
    return [part for part in parts if part.name.startswith(tuple(prefixes or [""]))]


def run(part: Part, report: TextIO) -> bool:
    def write(text: str) -> None:
        for output in (sys.stdout, report):
            print(text, end="", file=output, flush=True)

    write(f"\n## {part.name}\n\n```text\n$ {part.command}\n")
    begun = time.monotonic()
    words = shlex.split(part.command)
    with subprocess.Popen(
        words, cwd=ROOT / part.folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or []:
            write(line)
    passed = process.returncode == 0
    write(f"```\n\n{part.name} {'ended' if passed else 'FAILED'} after {time.monotonic() - begun:.0f} s.\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("parts", nargs="*", help="run only those whose names start so")
    parser.add_argument("--list", action="store_true", help="print the parts and their commands, and run nothing")
    parser.add_argument("--report", type=Path, help="by default SUITE.md; a report that is there is added to")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--build-into", type=Path, metavar="DIR", help="only build the programs, into this folder")
    where.add_argument("--programs", type=Path, metavar="DIR", help="build nothing, and take the programs from here")
    args = parser.parse_intermixed_args()
    programs = (args.programs or args.build_into or ROOT / "target/programs").resolve()

    if args.list:
        for part in SUITES[args.suite](programs, 1):
            print(f"{part.name:28}{part.command}")
        return
    if not args.programs:
        if not args.build_into and not shutil.which("nvidia-smi"):
            parser.error("this machine has no NVIDIA driver; --build-into builds for one that has")
        build(args.suite, programs)
    if args.build_into:
        return

    flatshard = programs / "flatshard"
    gpus = count_gpus(flatshard)
    if gpus == 0:
        sys.exit(f"no GPU can be used; `{flatshard} doctor` says why")
    os.environ["PYTHONUNBUFFERED"] = "1"
    parts = choose(SUITES[args.suite](programs, gpus), args.parts)
    machine = [Part("doctor", f"{flatshard} doctor")]
    machine += [Part("links", "nvidia-smi topo --matrix")] if gpus > 1 else []
    path = args.report or Path(f"{args.suite}.md")
    with path.open("a") as report:
        failed = [part.name for part in machine + parts if not run(part, report)]
    print(f"\nThe report is in {path}.")
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
