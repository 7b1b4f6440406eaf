"""Reads and repairs the dependencies of the jobs that wait for a job which is being restarted."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from slurm_power.slurm import hostlist
from slurm_power.slurm.client import JOB_HAS_ENDED, Slurm
from slurm_power.slurm.records import Job, SlurmError

_DEPENDENCY_STATE = re.compile(r"\((?:failed|unfulfilled|fulfilled)\)")
_FAILED_ITEM = re.compile(r"\w+:(\d+(?:_\d+)?)[^,?]*\(failed\)")
_PARKED = "+99999"  # minutes after a job's start or cancellation, for which a parked dependent waits
_PARENT_IS_GONE = "Job dependency problem"


class Dependent(NamedTuple):
    job_id: int
    uid: int
    dependency: str  # as `scontrol update` takes it

    def names(self, job: Job) -> bool:
        ids = "|".join(map(re.escape, (str(job.id), str(job.id.array_or_raw))))
        return re.search(rf":(?:{ids})(?![\d_])", self.dependency) is not None

    def waits_for(self, job: Job) -> bool:
        return self.names(job) or ("singleton" in self.dependency and self.uid == job.uid and self.job_id != job.id.raw)

    @property
    def is_parked(self) -> bool:
        return self.dependency.endswith(_PARKED)


class _Waiting(NamedTuple):
    raw_id: int
    label: str  # An update needs it, since the raw id of an array's last task means the whole array.
    uid: int
    shown: str  # its dependency, with the state of each item


def _plain(dependency: str) -> str:
    return _DEPENDENCY_STATE.sub("", dependency).replace("_*", "")


def without_failed(dependency: str, is_lasting: Callable[[str], bool] = lambda _: True) -> str | None:
    """The dependency to set again, or None if the job can never run.

    Slurm takes a job that it has forgotten for a success.
    `is_lasting` gets the id in each failed item, and says whether that failure must stand.
    """
    lasting = {item[0] for item in _FAILED_ITEM.finditer(dependency) if is_lasting(item[1])}
    if not lasting:
        return _plain(dependency)
    others = [item for item in dependency.split("?") if item not in lasting]
    return _plain("?".join(others)) if "?" in dependency and others else None


def _waiting_jobs(slurm: Slurm) -> list[_Waiting]:
    shown = slurm.squeue(("JobID", "JobArrayID", "UserID", "Dependency"), "--states=PENDING")
    labels = defaultdict(list)  # Tasks that share a record have a line each.
    for raw_id, label, uid, text in re.findall(r"(?m)^(\d+)\|([^|\s]+)\|(\d+)\|([\w:,?+*()]+)\|$", shown):
        if text != "(null)":
            labels[int(raw_id), int(uid), text].append(label)
    return [_Waiting(raw_id, hostlist.fold(tasks), uid, text) for (raw_id, uid, text), tasks in labels.items()]


def dependents(slurm: Slurm) -> list[Dependent]:
    """The waiting jobs that have a dependency and can still run."""
    rows = ((job, without_failed(job.shown)) for job in _waiting_jobs(slurm))
    return [Dependent(job.raw_id, job.uid, text) for job, text in rows if text]


def _given_up(slurm: Slurm) -> set[int]:
    """This is a separate query, since a reason can hold free text that imitates a dependency."""
    shown = slurm.squeue(("JobID", "Reason"), "--states=PENDING")
    return set(map(int, re.findall(r"(?m)^(\d+)\|DependencyNeverSatisfied\|$", shown)))


def revive(slurm: Slurm, ids: Collection[str]) -> None:
    """Let the jobs that wait for these requeued jobs run after all.

    Slurm never looks again at a dependency that it has found failed, until the dependency is set again.
    In a partition that is down it takes the new one, but goes on saying that it can never be satisfied.
    """
    named = re.compile(rf":(?:{'|'.join(map(re.escape, ids))})(?:_\*)?(?:\+\d+)?\((\w+)\)")
    theirs = {job.raw_id: job for job in _waiting_jobs(slurm) if named.search(job.shown)}
    if not theirs:
        return

    def is_forgotten(job: str) -> bool:
        return not slurm.squeue(("JobID",), "--states=all", f"--jobs={job}")

    # Slurm would be right to give up on one for another job's failure.
    given_up = _given_up(slurm) & {job.raw_id for job in theirs.values() if "(failed)" not in job.shown}
    for job in theirs.values():
        is_due = job.raw_id in given_up or "failed" in named.findall(job.shown)
        if is_due and (rewritten := without_failed(job.shown, is_forgotten)):
            slurm.update_job(job.label, f"Dependency={rewritten}", harmless=(*JOB_HAS_ENDED, _PARENT_IS_GONE))
    unfailed = {job.raw_id for job in _waiting_jobs(slurm) if job.raw_id in theirs and "(failed)" not in job.shown}
    if stuck := unfailed & _given_up(slurm):
        raise SlurmError(f"job {min(stuck)} stays DependencyNeverSatisfied; see whether its partition is down")


def park(slurm: Slurm, parents: Mapping[int, str]) -> None:
    """Make each job wait for something that its parent's cancellation neither satisfies nor fails."""
    for job in _waiting_jobs(slurm):
        if job.raw_id in parents:
            slurm.update_job(job.label, f"Dependency=after:{parents[job.raw_id]}{_PARKED}", harmless=JOB_HAS_ENDED)


def restore(slurm: Slurm, originals: Iterable[tuple[int, str]]) -> None:
    """Undo `park`, given each job's raw id and real dependency."""
    dependencies = dict(originals)
    for job in _waiting_jobs(slurm):
        if job.raw_id in dependencies and _plain(job.shown).endswith(_PARKED):
            slurm.update_job(job.label, f"Dependency={dependencies[job.raw_id]}", harmless=JOB_HAS_ENDED)
