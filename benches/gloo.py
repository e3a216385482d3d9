"""Times PyTorch's CPU collectives as `collectives/examples/bandwidth.rs` times flatshard's.

flatshard launch --nproc-per-node 2 python3 benches/gloo.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

REPEATS = 31


def median_ms(collective: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        begun = time.perf_counter()
        collective()
        times.append(time.perf_counter() - begun)
    return statistics.median(times) * 1e3


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    for size in (16 << 10, 32 << 20):
        part = torch.ones(size // 4 // ranks)
        whole = torch.zeros(part.numel() * ranks)
        collectives: dict[str, Callable[[], object]] = {
            "all-gather": partial(dist.all_gather_into_tensor, whole, part),
            "reduce-scatter": partial(dist.reduce_scatter_tensor, part, whole),
            "all-reduce": partial(dist.all_reduce, whole),
        }
        for name, collective in collectives.items():
            ms = median_ms(collective)
            if dist.get_rank() == 0:
                print(f"{name:14} {size:9} bytes {ms:9.3f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
