"""The watchdog's commands: the calls to Slurm that a decision asks for, and the order in which they are sent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVarTuple

from slurm_power.config.schema import SlurmAccess
from slurm_power.slurm import dependencies, reservations
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import CAN_CHANGE, Job, SlurmError, boosted
from slurm_power.watchdog.journal import Journal

Arguments = TypeVarTuple("Arguments")


@dataclass(init=False, unsafe_hash=True)
class Command:
    """A call that is yet to be made. All but a reboot may be repeated without harm."""

    action: Callable[..., object]
    arguments: tuple[Any, ...]

    def __init__(self, action: Callable[[Slurm, *Arguments], object], *arguments: *Arguments) -> None:
        self.action, self.arguments = action, arguments


def boost(slurm: Slurm, parts: tuple[str, ...], reservation: str | None, nice: int) -> None:
    """Put a pending job in its reservation and at the head of the queue."""
    if reservation:
        try:
            for part in parts:
                reservations.move_job(slurm, part, reservation)
        except SlurmError:
            # A reservation that the job cannot enter would keep its own nodes from it.
            reservations.delete_for_job(slurm, reservation)
            raise
    for part in parts:
        slurm.set_nice(part, nice)


def cancel_and_requeue(
    slurm: Slurm,
    jobs: tuple[tuple[Job, bool], ...],  # each with whether to hold it
    dependents: tuple[tuple[int, str], ...],  # each by raw id, with the job that it waits for
    downs: tuple[Command, ...],  # sent between the two steps, for the nodes on which the jobs are COMPLETING
) -> None:
    """Requeue jobs a second time, while their dependents wait for something else. See jobs/slurm_workarounds.py."""
    # An array task with no GRES has no records to clear, and cancelling it can make its array count as failed.
    due = [job for job, _ in jobs if not job.id.array_id or job.state == "CANCELLED" or slurm.may_have_gres(job.id.raw)]
    if due and dependents:
        dependencies.park(slurm, dict(dependents))
    # As late as possible, since a user's own scancel between our cancellation and the requeue is lost.
    cancelled = [job for job in due if job.state == "CANCELLED" or slurm.cancel_waiting(job.whole_label)]
    for down in downs:
        down.action(slurm, *down.arguments)
    for job, is_held in jobs:
        if job in cancelled:
            slurm.requeue(job, is_held)


# A reservation must exist before its nodes come free, a second requeue may have to begin before DOWN, and an old boost
# or reservation must have ended before its job can start.
ORDER: tuple[Callable[..., object], ...] = (
    Slurm.drain,
    *(Slurm.set_nice, reservations.move_job, reservations.delete_for_job, reservations.keep_for_job),
    *(Slurm.requeue, Slurm.hold, Slurm.hold_waiting_tasks, Slurm.cancel_waiting, Slurm.postpone, cancel_and_requeue),
    Slurm.set_down,
    *(dependencies.restore, dependencies.revive, boost, Slurm.clear_requeue_delay, Slurm.notify),
    *(Slurm.resume, Slurm.reboot),
)


class Applier:
    def __init__(self, access: SlurmAccess) -> None:
        self._slurm = access.client(may_use_pyslurm=True)

    def run(self, command: Command) -> None:
        command.action(self._slurm, *command.arguments)

    def delete_unknown_reservations(self, journal: Journal) -> None:
        known = set(map(reservations.name_for_job, journal.placements))
        for name in reservations.job_reservations(self._slurm).keys() - known:
            reservations.delete_for_job(self._slurm, name)

    def abandon(self, journal: Journal) -> None:
        """For uninstall: undo every boost and reservation, and give dependents their dependencies back."""
        for placement in journal.placements.values():
            for job in self._slurm.jobs(placement.parts).values():
                detail = self._slurm.job_detail(job.id.raw)
                if detail and detail.nice == boosted(placement.nice) and job.state in CAN_CHANGE:
                    self._slurm.set_nice(str(job.id), placement.nice)
        for second_requeue in journal.second_requeues.values():
            dependencies.restore(self._slurm, second_requeue.dependencies.items())
        self.delete_unknown_reservations(Journal())
