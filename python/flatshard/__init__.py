"""Reads flatshard's checkpoints. The training itself is the command `flatshard`."""

from .checkpoint import Checkpoint, CheckpointError

__all__ = ["Checkpoint", "CheckpointError"]
