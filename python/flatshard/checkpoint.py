"""A reader of the checkpoint format, version 1."""

import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

VERSION = 1
FILE_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,199}")
DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": np.bool_,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


class CheckpointError(Exception):
    """A folder holds no checkpoint, or a damaged one."""


class Checkpoint(Mapping[str, NDArray[Any]]):
    """The tensors of one step by their names, such as `weights/model.norm.weight`.

    A tensor is read when it is asked for, and compared with its checksums. bf16 has the type of `ml_dtypes`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Opens one step's folder, or the newest checkpoint in a run's folder."""
        self.path = _find(Path(path))
        self._manifest = _read_manifest(self.path)
        self._headers: dict[str, tuple[int, Any]] = {}
        self.step: int = self._manifest["step"]

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest["tensors"])

    def __len__(self) -> int:
        return len(self._manifest["tensors"])

    def __contains__(self, name: object) -> bool:
        return name in self._manifest["tensors"]

    def __getitem__(self, name: str) -> NDArray[Any]:
        tensor = self._manifest["tensors"][name]
        whole = np.empty(tensor["shape"], DTYPES[tensor["dtype"]])
        for box in tensor["boxes"]:
            values = np.empty(math.prod(box["shape"]), whole.dtype)
            for piece in box["pieces"]:
                self._read_piece(name, piece, values[piece["start"] : piece["end"]])
            place = tuple(slice(first, first + side) for first, side in zip(box["offset"], box["shape"], strict=True))
            whole[place] = values.reshape(box["shape"])
        return whole

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, without reading it."""
        return tuple(self._manifest["tensors"][name]["shape"])

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Each parameter's name and main weights, one at a time."""
        return ((name.removeprefix("weights/"), self[name]) for name in self if name.startswith("weights/"))

    def file(self, name: str) -> bytes:
        """An attached file, such as `config.json` or `state.json`."""
        listed = self._manifest["files"][name]
        content = self._path_of(name).read_bytes()
        self._check(name, _checksum(content), listed["crc32"])
        return content

    def _read_piece(self, name: str, piece: dict[str, Any], out: NDArray[Any]) -> None:
        raw = out.view(np.uint8).data
        with self._path_of(piece["shard"]).open("rb") as shard:
            if piece["shard"] not in self._headers:
                length = min(int.from_bytes(shard.read(8), "little"), os.fstat(shard.fileno()).st_size)
                try:
                    self._headers[piece["shard"]] = (8 + length, json.loads(shard.read(length)))
                except ValueError:
                    raise CheckpointError(f"{shard.name} is damaged: its header is no JSON") from None
            data_start, header = self._headers[piece["shard"]]
            shard.seek(data_start + header[piece.get("key", name)]["data_offsets"][0])
            shard.readinto(raw)
        chunk = self._manifest["chunk_bytes"]
        found = "".join(_checksum(raw[start : start + chunk]) for start in range(0, len(raw), chunk))
        self._check(f"{name} in {piece['shard']}", found, piece["crc32"])

    def _path_of(self, name: str) -> Path:
        if not FILE_NAME.fullmatch(name) or not (self.path / name).is_file():
            raise CheckpointError(f"{self.path} is damaged: it lacks the file {name!r}")
        return self.path / name

    def _check(self, what: str, found: str, listed: str) -> None:
        if found != listed:
            raise CheckpointError(f"{self.path} is damaged: {what} has another checksum")


def _checksum(content: bytes | memoryview) -> str:
    return f"{zlib.crc32(content):08x}"


def _read_manifest(folder: Path) -> Any:
    text = (folder / "manifest.json").read_bytes()
    try:
        manifest = json.loads(text)
    except ValueError:
        raise CheckpointError(f"{folder} is damaged: its manifest is no JSON") from None
    if manifest.get("version") != VERSION:
        raise CheckpointError(f"{folder} has format version {manifest.get('version')}; upgrade flatshard")
    if _checksum(text.partition(b"\n")[2]) != manifest["crc32"]:
        raise CheckpointError(f"{folder} is damaged: its manifest has another checksum")
    return manifest


def _find(path: Path) -> Path:
    if (path / "manifest.json").exists():
        return path
    steps = [manifest.parent for manifest in path.glob("step-*/manifest.json")]
    if not steps:
        raise CheckpointError(f"{path} holds no checkpoint")
    # Damage to an earlier step does not hide the later ones.
    ages = {}
    for step in steps:
        try:
            ages[step] = _age(step)
        except CheckpointError:
            if step == max(steps):
                raise
    return max(ages, key=ages.__getitem__)


def _age(folder: Path) -> tuple[int, int]:
    """The newest is the highest step of the latest start."""
    manifest = _read_manifest(folder)
    return max((start["time"] for start in manifest.get("starts", [])), default=0), manifest["step"]
