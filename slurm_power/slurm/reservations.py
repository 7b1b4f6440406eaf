"""The reservations that the suite makes: dimmerd's hold on nodes, and the nodes kept for a restarting job."""

import re
from collections.abc import Collection

from slurm_power.slurm import hostlist
from slurm_power.slurm.client import JOB_HAS_ENDED, Slurm
from slurm_power.slurm.records import SlurmError

RESERVATION_PREFIX = "slurm-power-"
POWER_HOLD = f"{RESERVATION_PREFIX}hold"
JOB_RESERVATION_PREFIX = f"{RESERVATION_PREFIX}job-"
# FLEX lets the job add any other free node, and outlive the reservation. With OVERLAP it could also take the nodes
# of other people's reservations.
_KEEP_FLAGS = "Flags=FLEX,IGNORE_JOBS,STATIC_ALLOC,NO_HOLD_JOBS_AFTER_END"


def _show(slurm: Slurm) -> str:
    return slurm.text("scontrol", "--oneliner", "show", "reservation")


def names(slurm: Slurm) -> list[str]:
    return re.findall(r"(?m)^ReservationName=(\S+)", _show(slurm))


def nodes_of(slurm: Slurm, name: str) -> frozenset[str]:
    """Empty if there is no such reservation."""
    found = re.search(rf"(?m)^ReservationName={re.escape(name)} .*? Nodes=(\S+)", _show(slurm))
    return frozenset(hostlist.expand(found[1] if found else ""))


def any_has_cores(slurm: Slurm) -> bool:
    """Whether any reservation holds single cores rather than whole nodes."""
    return " CoreIDs=" in _show(slurm)


def hold_nodes(slurm: Slurm, name: str, nodes: Collection[str], minutes: int) -> None:
    """Keep new jobs off the nodes for that long from now. Running jobs and other reservations go on."""
    terms = [f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}", f"EndTime=now+{minutes}minutes"]
    if nodes_of(slurm, name):
        slurm.run("scontrol", "update", *terms)
    else:
        slurm.run("scontrol", "create", *terms, "StartTime=now", "Users=root", "Flags=IGNORE_JOBS,OVERLAP")
    if nodes_of(slurm, name) != frozenset(nodes):
        raise SlurmError(f"the reservation {name} has other nodes than were asked for; see slurmctld's log")


def delete(slurm: Slurm, name: str) -> None:
    slurm.run("scontrol", "delete", f"ReservationName={name}")
    if name in names(slurm):
        raise SlurmError(f"the reservation {name} is still there after its deletion; see slurmctld's log")


def name_for_job(raw_id: int) -> str:
    return f"{JOB_RESERVATION_PREFIX}{raw_id}"


def job_reservations(slurm: Slurm) -> dict[str, list[int]]:
    """The reservations that we have made for jobs, each with the raw ids of the jobs in it."""
    ours = [name for name in names(slurm) if name.startswith(JOB_RESERVATION_PREFIX)]
    if not ours:
        return {}
    inside = dict(re.findall(r"(?m)^(\d+)\|([^|(]+)\|$", slurm.squeue(("JobID", "Reservation"))))
    return {name: [int(job) for job, theirs in inside.items() if name in theirs.split(",")] for name in ours}


def keep_for_job(slurm: Slurm, name: str, nodes: Collection[str], uid: int, minutes: int) -> None:
    if (kept := nodes_of(slurm, name)) == set(nodes):
        return
    if kept:  # It is left from the job's last restart.
        delete_for_job(slurm, name)
    terms = (f"ReservationName={name}", f"Nodes={hostlist.fold(nodes)}", f"Users={uid}", f"Duration={minutes}")
    slurm.run("scontrol", "create", *terms, "StartTime=now", _KEEP_FLAGS)


def move_job(slurm: Slurm, job: str, name: str) -> None:
    """An empty name takes the job out of its reservation."""
    slurm.update_job(job, f"Reservation={name}", harmless=JOB_HAS_ENDED)


def delete_for_job(slurm: Slurm, name: str) -> None:
    """Slurm refuses to delete a reservation while any job is in it."""
    if (inside := job_reservations(slurm).get(name)) is not None:
        for job in slurm.jobs(inside).values():
            move_job(slurm, str(job.id), "")
        delete(slurm, name)
