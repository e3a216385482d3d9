"""Draws the charts of the documentation, with Matplotlib.

Usage: python benches/charts.py speed OUT.svg RESULTS.jsonl     the first work in a file of `compare.py --json`
       python benches/charts.py loss OUT.svg METRICS.jsonl...   the validation losses of runs, named after their files
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def speed(paths: list[Path]) -> None:
    results = read(paths[0])
    work = results[0]["work"]
    left_out = ("floor", "floor-float8", "flatshard-fp8-head", "flatshard-unfused", "flatshard-deterministic")
    shown = [result for result in results if result["work"] == work and result["engine"] not in left_out]
    shown.sort(key=lambda result: result["tokens_per_s"])
    engines = [result["engine"] for result in shown]
    colours = ["tab:blue" if engine.startswith("flatshard") else "darkgray" for engine in engines]
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(8, 2.4), layout="constrained")
    figure.suptitle(work)
    measures = [("tokens_per_s", 1e3, "thousand tokens/s"), ("gpu_bytes", 2**30, "GiB of GPU memory")]
    for panel, (key, unit, label) in zip(panels, measures, strict=True):
        bars = panel.barh(engines, [result[key] / unit for result in shown], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(xlabel=label, xticks=[])
        panel.spines[["top", "right", "bottom"]].set_visible(False)


def loss(paths: list[Path]) -> None:
    _, panel = plt.subplots(figsize=(6, 3), layout="constrained")
    for index, path in enumerate(paths):
        steps, losses = zip(
            *((line["step"], line["valid_loss"]) for line in read(path) if "valid_loss" in line), strict=True
        )
        panel.plot(steps, losses, "--" if index else "-", label=path.stem)
    panel.set(xlabel="step", ylabel="validation loss")
    panel.legend()


def main() -> None:
    charts = {"speed": speed, "loss": loss}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    args = parser.parse_args()
    plt.rcParams["svg.fonttype"] = "none"
    charts[args.chart](args.data)
    plt.savefig(args.out)


if __name__ == "__main__":
    main()
