"""An emulated `nvidia-smi --gpu-reset`. Usage: python -m slurm_power.lab.reset NODE_FOLDER UUID"""

import fcntl
import os
import sys
from pathlib import Path

from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.hardware import reset


def main(folder: str, uuid: str) -> str | None:
    """Return why it failed."""
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)  # Each NVML session shares this lock.
    except BlockingIOError:
        return "the emulated GPU is in use by another process"
    with GpuBoard(Path(folder)).edit() as state:
        gpu = next((gpu for gpu in state.gpus if gpu.uuid.decode() == uuid), None)
        if not gpu or gpu.is_lost or state.is_hung:
            return f"the emulated GPU {uuid} cannot be reached"
        reset(gpu)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
