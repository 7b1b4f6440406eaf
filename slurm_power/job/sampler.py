"""Readings of the job: of this node's GPUs, which are cheap, and of all its nodes, which cost a step."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import msgspec

from slurm_power.gpu.driver import Driver
from slurm_power.job import probe
from slurm_power.job.api import FOLDER_VARIABLE
from slurm_power.job.environment import Component, JobEnvironment
from slurm_power.job.readings import Reading, Stacks
from slurm_power.slurm.own_job import OwnJob
from slurm_power.slurm.parse import SlurmError

PROBE_TIMEOUT_S = 20.0


class Eyes:
    def __init__(self, place: JobEnvironment, folder: Path, job: OwnJob | None) -> None:
        self._place, self._folder, self._job = place, folder, job
        self._driver, self._turns = Driver(None, probe.NVML_TIMEOUT_S), threading.Lock()

    def gpus_here(self) -> Reading:
        with self._turns:
            gpus = probe.read_gpus(self._driver, os.environ)
            return Reading(node=self._place.node, at_s=time.monotonic(), gpus=gpus)

    def everywhere(self) -> dict[str, Reading]:
        """Those of the nodes that answer. Two components of a job may share a node, each with GPUs of its own."""
        return {
            f"{line.node}+{part.het_group}": line
            for part in self._place.components
            for line in self._probe("reading", part)
            if isinstance(line, Reading)
        }

    def is_whole(self, readings: dict[str, Reading]) -> bool:
        return len(readings) == self._place.nodes

    def stacks(self) -> dict[str, str]:
        found: dict[str, str] = defaultdict(str)
        for part in self._place.components:
            for line in self._probe("stacks", part):
                if isinstance(line, Stacks):
                    found[line.node] += line.text
        return found

    def _probe(self, what: str, part: Component) -> list[Reading | Stacks]:
        lines, argv = [], [sys.executable, "-P", "-m", probe.__name__, what, str(self._folder)]
        with contextlib.suppress(SlurmError, OSError, subprocess.TimeoutExpired):
            for line in self._run(argv, part).splitlines():
                with contextlib.suppress(msgspec.DecodeError):  # A site's task prolog may print too.
                    lines.append(msgspec.json.decode(line, type=Reading | Stacks))
        return lines

    def _run(self, argv: list[str], part: Component) -> bytes:
        place = self._place
        # A task may be kept from the GPUs of the others, even on its own node.
        if self._job and (place.nodes > 1 or place.tasks > 1 or not place.node):
            path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []
            return self._job.run_everywhere(part.nodes, part.gpus_per_node, part.het_group, ["env", *path, *argv])
        environment = {name: value for name, value in os.environ.items() if name != FOLDER_VARIABLE}
        return subprocess.run(
            argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_TIMEOUT_S
        ).stdout
