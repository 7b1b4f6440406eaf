"""Picks up the jobs that are announced on this node but hold no claim.

They began under `mode = "off"` or before the hooks were installed, or their prolog failed, was skipped, or was told of
no GPUs, as Slurm 22.05 does just after slurmctld has restarted.
"""

import contextlib

import psutil

from slurm_power.agent.caps import claims
from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.steps import Step, find_steps, jobs_with_steps
from slurm_power.config.job_options import HOOK_VARIABLES
from slurm_power.config.schema import Config
from slurm_power.files import make_folder
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import HOLDS_NODES, Job

# Marks a job that was running when the agent started. Nothing is amiss if our prolog has not run for it.
_WAS_RUNNING = "WAS_RUNNING"


def _options_of(steps: list[Step]) -> dict[str, str]:
    """From a task's environment, the batch script's first. Slurm shows a job's options nowhere else."""
    for step in sorted(steps, key=lambda step: step.name != "batch"):
        with contextlib.suppress(psutil.Error):
            for task in step.stepd.children():
                with contextlib.suppress(psutil.Error):
                    if options := claims.options_in_task(task.environ()):
                        return options
    return {}


def _prolog_variables(slurm: Slurm, job: Job, node: str) -> dict[str, str]:
    """What a prolog would have been told, but for the options. Empty if the job has no GPU here."""
    if not slurm.may_hold_gpus(job.id.raw):
        return {}
    partition, account, positions = slurm.allocation(job.id.raw)
    gpus = ",".join(map(str, positions.get(node, ())))
    told = {"ID": job.id.raw, "RESTART_COUNT": job.attempt, "UID": job.uid, "QOS": job.qos, "GPUS": gpus}
    told |= {"PARTITION": partition, "ACCOUNT": account}
    variables = {f"SLURM_JOB_{name}": str(value) for name, value in told.items()}
    return variables | {"SLURM_HET_JOB_ID": str(job.id.het_id or 0)} if gpus else {}


class UnclaimedJobs:
    def __init__(self, caps: NodeCaps, daemon: Daemon) -> None:
        self._caps = caps
        self._announcements = caps.announcements
        self._daemon = daemon
        self._handled: set[tuple[int, float]] = set()  # the announcements that need no claim, with their times
        self._handled_under: Config | None = None
        self._has_announced_running = False

    def _announce_running(self) -> None:
        """At the agent's start. A job that began before the plugin was there may never launch another step."""
        make_folder(self._announcements.folder, 0o700)  # The plugin makes none.
        known = {*self._announcements.written_at(), *(claim.usage.job_id for claim in self._caps.view.claims)}
        job_ids = jobs_with_steps(self._caps.name) - known
        if not job_ids:
            return
        steps = list(find_steps())  # A socket alone would not do, since anybody can give one a step's name.
        for job_id in job_ids & {step.job_id for step in steps}:
            options = _options_of([step for step in steps if step.job_id == job_id])
            self._announcements.write(job_id, options | {_WAS_RUNNING: "1"})

    def pick_up(self) -> bool:
        """Return whether there is a new claim. Slurm is asked once about a job, unless it gives no answer."""
        if not self._has_announced_running:
            self._announce_running()
            self._has_announced_running = True
        config = self._daemon.config
        if config.mode == "off":
            return False
        announced = set(self._announcements.written_at().items())
        if config is not self._handled_under:
            self._handled, self._handled_under = set(), config
        self._handled &= announced
        held = {claim.usage.job_id for claim in self._caps.view.claims}
        has_claimed = False
        for job_id, written_at in sorted(announced - self._handled):
            if job_id not in held:
                has_claimed |= self._claim(job_id, config)
                self._handled.add((job_id, written_at))
        return has_claimed

    def _claim(self, job_id: int, config: Config) -> bool:
        node, variables = self._caps.name, self._announcements.read(job_id)
        if "SLURM_JOB_ID" in variables:  # The prolog wrote it, so a change of mode sends no crowd to slurmctld.
            from_prolog = claims.claim_from(variables, node)
            if not claims.finished([from_prolog], config):
                return self._caps.pick_up(from_prolog)
            self._announcements.remove(job_id)
            return False

        slurm = config.slurm.client()
        job = slurm.jobs([job_id]).get(job_id)
        if not (job and job.state in HOLDS_NODES and node in job.nodes):
            self._announcements.remove(job_id)  # So that its next run is announced afresh.
            return False
        # Only the options come from the user, and the node bounds those.
        options = {name: value for name, value in variables.items() if name in HOOK_VARIABLES}
        from_slurm = _prolog_variables(slurm, job, node)
        if not (from_slurm and self._caps.pick_up(claims.claim_from(from_slurm | options, node))):
            return False
        if _WAS_RUNNING not in variables:
            summary = f"job {job_id}'s GPUs are claimed only at its first step; the site's prolog may have missed them"
            self._daemon.record(Event(kind="missed_prolog", summary=summary, node=node, job_id=job_id))
        return True
