"""A synchronous training job on emulated GPUs: all ranks step together, checkpoint, and resume."""

import os
import time

from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.job import api
from slurm_power.lab.gpu_board import GpuBoard, GpuState
from slurm_power.lab.layout import Lab
from slurm_power.slurm import hostlist

FULL_SPEED_STEP_S = 0.1
CHECKPOINT_EVERY = 10
_LOAD_DURATION_S = 1.5
_POLL_S = 0.02


class Rank:
    def __init__(self, lab: Lab) -> None:
        positions = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
        if not positions or "SLURMD_NODENAME" not in os.environ:
            raise SlurmPowerError("this runs in a job with GPUs; try: srun --gres=gpu:2 slurm-power lab train")
        node, self._job = os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_ID"]
        # From the lab's own record of the wiring, so that a mistake in the hooks' numbering would show.
        self._indices = {lab.spec.slurm_order(node)[int(position)] for position in positions.split(",")}
        self._board = GpuBoard(lab.node_dir(node))
        self._ranks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
        self._rank = int(os.environ.get("SLURM_PROCID", 0))
        self._nodes = hostlist.fold(hostlist.expand(os.environ.get("SLURM_STEP_NODELIST", node)))
        step = f"{self._job}.{os.environ.get('SLURM_STEP_ID', 'batch')}"
        self._barrier = lab.folder / "train" / f"{step}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        self._checkpoint = StateFile(lab.folder / "train" / f"{self._job}.json", int, int, durable=False)

    def train(self, steps: int) -> None:
        self._barrier.mkdir(exist_ok=True)
        first = self._checkpoint.load()
        self._wait_for_all_ranks(first)
        beginning = f"resumed from checkpoint at step {first}" if first else "started at step 0"
        self._print_once(f"{beginning} on {self._nodes}")
        due_s = time.monotonic()
        for step in range(first + 1, steps + 1):
            step_s = FULL_SPEED_STEP_S / min(map(self._board.speed, self._working_gpus()))
            # By the clock, so that the pace is the GPUs' and not that of a busy host. A stall is not made up for.
            due_s = max(due_s + step_s, time.monotonic())
            time.sleep(max(0.0, due_s - time.monotonic()))
            self._wait_for_all_ranks(step)
            api.step(step)
            if step % CHECKPOINT_EVERY == 0 and self._rank == 0:
                self._checkpoint.save(step)
                self._print_once(f"step {step}: checkpoint saved")
        self._board.load(self._indices, 0)
        if self._rank == 0:
            self._checkpoint.path.unlink(missing_ok=True)  # A later step of this job starts afresh.
        self._print_once(f"finished {steps} steps")

    def _print_once(self, line: str) -> None:
        if self._rank == 0:
            print(line, flush=True)

    def _working_gpus(self) -> list[GpuState]:
        """Load this rank's GPUs and return them. While one is broken, hang, as a collective operation does."""
        while True:
            gpus = self._board.load(self._indices, _LOAD_DURATION_S)
            if not any(gpu.is_lost or gpu.recovery_action for gpu in gpus):
                return gpus
            time.sleep(_LOAD_DURATION_S / 2)

    def _wait_for_all_ranks(self, step: int) -> None:
        """A barrier. Each rank shows its step, plus one, as its file's size, since a size changes atomically."""
        with (self._barrier / str(self._rank)).open("ab") as mine:
            mine.truncate(step + 1)
        while sum(file.stat().st_size > step for file in self._barrier.iterdir()) < self._ranks:
            time.sleep(_POLL_S)
