"""Asynchronous checkpoints; see docs/training.md.

`checkpointer` is the public class. When a program makes one, `runs` claims the folder for it and chooses the checkpoint
to load. Each `save` takes a snapshot, and writes and publishes it in the background. `storage` has the folder's layout
and the file operations. `pytorch` does the same for PyTorch, with `pytorch_state`.

All but the `pytorch` modules use the standard library alone and run on Python 3.8.
"""

from slurm_power.job.checkpoint.checkpointer import Checkpointer
from slurm_power.job.checkpoint.storage import Checkpoint, CheckpointError, SupersededError

__all__ = ["Checkpoint", "CheckpointError", "Checkpointer", "SupersededError"]
