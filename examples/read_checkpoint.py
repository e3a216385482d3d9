"""Rebuilds one tensor of a flatshard checkpoint, with only safetensors (and its NumPy) and json.

python examples/read_checkpoint.py runs/demo/step-00000100 weights/model.norm.weight
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open


def read_tensor(folder: Path, name: str) -> np.ndarray:
    """Reads an F32 tensor, which is what trained weights and optimizer state are. Checksums are not compared."""
    tensor = json.loads((folder / "manifest.json").read_bytes())["tensors"][name]
    whole = np.empty(tensor["shape"], np.float32)
    for box in tensor["boxes"]:
        pieces = []
        for piece in box["pieces"]:
            with safe_open(folder / piece["shard"], "numpy") as shard:
                pieces.append(shard.get_tensor(piece.get("key", name)))
        place = tuple(slice(start, start + side) for start, side in zip(box["offset"], box["shape"], strict=True))
        whole[place] = np.concatenate(pieces).reshape(box["shape"])
    return whole


if __name__ == "__main__":
    print(read_tensor(Path(sys.argv[1]), sys.argv[2]))
