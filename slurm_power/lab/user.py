"""Uses a lab as a person would: through Slurm's commands and ours."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.lab.cluster import ask_service_manager, start, wait_for
from slurm_power.lab.gpu_board import read_gpus
from slurm_power.lab.layout import Lab
from slurm_power.lab.services import service_names
from slurm_power.recorder.client import ask_events
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Job
from slurm_power.wire.messages import EventsQuery

_SLURM_INPUTS = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SCANCEL_", "SPRIO_")


class LabUser:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.slurm = Slurm(lab.slurm_conf)
        self.folder = lab.folder / "train"
        # Defaults meant for the machine's own cluster would name partitions that the lab lacks.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_SLURM_INPUTS)}
        self.environment = inherited | lab.environment()

    def attempt(self, *argv: str | Path, timeout_s: float = 60) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=self.environment,
            cwd=self.folder,
            timeout=timeout_s,
        )

    def run(self, *argv: str | Path) -> str:
        done = self.attempt(*argv)
        if done.returncode:
            raise SlurmPowerError(f"{argv[0]} failed in the lab: {done.stderr.strip()}")
        return done.stdout

    def submit(self, *arguments: str | Path) -> int:
        return int(self.run("sbatch", "--parsable", *arguments))

    def status(self, job_id: int) -> Job:
        return self.slurm.jobs([job_id])[job_id]

    def wait_state(self, job_id: int, state: str, attempt: int = 0, timeout_s: float = 60) -> Job:
        def reached() -> Job | None:
            job = self.status(job_id)
            return job if (job.state, job.attempt) == (state, attempt) else None

        return wait_for(f"job {job_id} to be {state}", reached, timeout_s)

    def output(self, job_id: int | str) -> str:
        path = self.folder / f"slurm-{job_id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def limits_w(self, *nodes: str) -> list[int]:
        return [gpu["limit_w"] for gpu in read_gpus(self.lab) if not nodes or gpu["node"] in nodes]

    def edit_slurm_conf(self, edit: Callable[[str], str]) -> None:
        self.lab.slurm_conf.write_text(edit(self.lab.slurm_conf.read_text()))
        self.run("scontrol", "shutdown")  # Unlike kill -9, this saves slurmctld's state first.
        daemons = [name for name in service_names(self.lab) if name.startswith("slurm")]
        wait_for("Slurm to stop", lambda: not set(daemons) & set(ask_service_manager(self.lab, "list")), 60)
        for name in daemons:
            start(self.lab, name)

    def events(self, kind: str | None = None, since: float | None = None) -> list[dict[str, Any]]:
        found = ask_events(load_config(self.lab.config_path), EventsQuery(since=since))["events"]
        return [event for event in found if kind in (None, event["kind"])]
