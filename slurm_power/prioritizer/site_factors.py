"""Writes site factors, each only over the value that we read, which the job-submit filter checks under Slurm's lock."""

import logging
import os
from collections.abc import Mapping

from slurm_power.config.schema import SlurmAccess
from slurm_power.prioritizer.decide import Snapshot, address_of
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import Job

log = logging.getLogger(__name__)

_UNGUARDED_AT_ONCE = 100


def _take_back_unguarded(slurm: Slurm, jobs: Mapping[str, Job], before: Mapping[int, int]) -> dict[int, int]:
    """Our removal begins with the filter's. Each few writes follow a fresh reading, which is all that Slurm offers."""
    present, addresses = slurm.site_factors(), list(jobs)
    for first in range(0, len(addresses), _UNGUARDED_AT_ONCE):
        raw_ids = {address: jobs[address].id.raw for address in addresses[first : first + _UNGUARDED_AT_ONCE]}
        present = slurm.set_site_factors({job: 0 for job, raw in raw_ids.items() if present.get(raw) == before[raw]})
    return present


def set_factors(
    access: SlurmAccess, snapshot: Snapshot, updates: Mapping[str, int]
) -> tuple[dict[int, int], list[Job]]:
    """Return the factors afterwards, and the jobs that kept the one that they had."""
    slurm, before = access.commands(), snapshot.factors
    eligible = (job for job in snapshot.jobs if job.state == "PENDING" and job.id.raw in before)
    jobs = {address: job for job in eligible if (address := address_of(job)) in updates}
    after = access.client().set_site_factors(updates, {address: before[jobs[address].id.raw] for address in updates})
    log.debug("set %d site factors", len(updates))
    unmoved = {address: job for address, job in jobs.items() if after.get(job.id.raw) == before[job.id.raw]}
    if not unmoved:
        return after, []
    first = next(iter(unmoved))
    if os.geteuid() not in (0, slurm.settings().slurm_uid):
        raise SlurmError(f"job {first} did not take its site factor; run this as root or the Slurm user")
    if not slurm.lacks_filter(first):
        return after, list(unmoved.values())
    after = _take_back_unguarded(slurm, {job: unmoved[job] for job in unmoved if not updates[job]}, before)
    if any(updates.values()):
        raise SlurmError(
            "no site factors are set, since only the job-submit filter can keep them from overwriting an admin's, "
            "and slurmctld does not call it; run `slurm-power doctor`"
        )
    return after, []
