"""`doctor --hardware --try-cap`: proof that each GPU of a drained and empty node takes a limit."""

import os
from collections.abc import Iterator
from contextlib import closing

from slurm_power.agent.caps.node import CapTrial
from slurm_power.agent.standalone import alone
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.driver import PATIENCE_S, Driver
from slurm_power.gpu.records import Gpu
from slurm_power.setup.doctor.examine import as_faults
from slurm_power.setup.doctor.findings import Finding, fault


def _require_out_of_service(config: Config, name: str) -> None:
    node = config.slurm.commands().nodes([name]).get(name)
    if not node:
        raise SlurmPowerError(f"Slurm knows no node {name}, so no cap was tried; give its name with --node")
    if not node.states & {"DRAIN", "DOWN", "FAIL"}:
        drain = f"scontrol update NodeName={name} State=DRAIN Reason=test"
        raise SlurmPowerError(f"a job could start on {name}, so no cap was tried; drain it first: {drain}")
    if node.states & {"ALLOCATED", "MIXED", "COMPLETING"}:
        raise SlurmPowerError(f"{name} still has jobs, so no cap was tried; wait until `squeue -w {name}` is empty")


def _verdict(gpu: Gpu, trial: CapTrial) -> Finding:
    name, by_hand = f"gpu{gpu.index}", f"nvidia-smi -i {gpu.index} -pl"
    if trial.tried.limit_w not in (None, trial.before_w) and trial.restored.limit_w != trial.before_w:
        return fault(f"{name} did not go back to {trial.before_w} W", f"run {by_hand} {trial.before_w}")
    if trial.tried.limit_w != trial.tried_w:
        cause = trial.tried.error or f"it reads {trial.tried.limit_w} W"
        step = "run this as root" if os.geteuid() else f"its jobs would run uncapped; try {by_hand} {trial.tried_w}"
        return fault(f"{name} did not take {trial.tried_w} W ({cause})", step)
    write_ms = round(trial.took_s * 1000, 1)
    message = f"{name} took {trial.tried_w} W in {write_ms} ms, and is back at {trial.before_w} W"
    return Finding("ok", message, figures={"index": gpu.index, "tried_w": trial.tried_w, "write_ms": write_ms})


def try_caps(config: Config, node: str) -> Iterator[Finding]:
    library = config.agent.nvml_library and for_node(config.agent.nvml_library, node)
    try:
        _require_out_of_service(config, node)
        # While this one has the GPUs open, the next NVML starts at once, and so holds the agent's lock only briefly.
        with closing(Driver(library, config.agent.nvml_timeout_s, start_wait_s=PATIENCE_S)) as opener:
            gpus = [gpu for gpu in opener.read() if gpu.limit_w and gpu.min_w != gpu.max_w]
            with alone(node, config) as caps:
                for gpu in gpus:
                    yield _verdict(gpu, caps.try_cap(gpu.uuid))
    except SlurmPowerError as error:
        yield from as_faults(error)
    except PermissionError as error:
        yield fault(f"cannot use {error.filename}, so no cap was tried", "run this as root")
