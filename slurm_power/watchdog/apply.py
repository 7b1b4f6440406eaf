"""Carries out the watchdog's commands."""

from typing import assert_never

from slurm_power.config.schema import SlurmAccess
from slurm_power.slurm.boost import boosted
from slurm_power.slurm.moves import JOB_RESERVATION_PREFIX, Moves
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import JobStatus
from slurm_power.watchdog import commands as c
from slurm_power.watchdog.jobs.placement import CAN_CHANGE, reservation_of
from slurm_power.watchdog.journal import Journal


class Applier:
    def __init__(self, access: SlurmAccess) -> None:
        self._slurm = access.client()
        self._commands = access.commands()
        self._moves = Moves(self._commands)

    def run(self, command: c.Command) -> None:  # noqa: C901 (one flat case for each command)
        match command:
            case c.Drain(node, reason):
                self._slurm.drain(node, reason)
            case c.KeepNodes(name, nodes, uid, minutes):
                self._moves.keep_nodes(name, nodes, uid, minutes)
            case c.Requeue(job, is_held):
                self._slurm.requeue(job, is_held=is_held)
            case c.Hold(job):
                self._moves.hold(str(job.id.het_id or job.id))
            case c.HoldArray(array_id):
                self._moves.hold_waiting(array_id)
            case c.UndoRequeue(label):
                self._moves.cancel_waiting(label)
            case c.Postpone(job):
                self._moves.postpone(str(job.id))
            case c.SetDown(node, reason):
                self._moves.set_down(node, reason)
            case c.Renew():
                self._renew(command)
            case c.RestoreDependencies(dependencies):
                self._moves.restore_dependencies(dict(dependencies))
            case c.ReviveDependents(ids):
                self._moves.revive_dependents(ids)
            case c.Place():
                self._place(command)
            case c.ClearDelay(job):
                self._slurm.clear_requeue_delay(job)
            case c.SetNice(job, nice):
                self._moves.set_nice(str(job.id), nice)
            case c.LeaveReservation(job):
                self._moves.set_reservation(str(job.id), "")
            case c.DeleteReservation(name):
                self._moves.delete_reservation(name)
            case c.Notify(job_id, text):
                self._moves.notify(str(job_id), text)
            case c.Return(node):
                self._slurm.resume(node)
            case c.Reboot(node):
                self._moves.reboot(node)
            case _:
                assert_never(command)

    def _renew(self, renew: c.Renew) -> None:
        """All else comes first, since a user's own cancellation is lost between ours and the requeue."""
        due = [requeue for requeue in renew.requeues if self._needs_renewal(requeue.job)]
        if due and renew.dependents:
            self._moves.park_dependents(dict(renew.dependents))
        cancelled = [requeue for requeue in due if self._cancel(requeue.job)]
        for down in renew.between:
            self.run(down)
        for requeue in cancelled:
            self.run(requeue)

    def _needs_renewal(self, job: JobStatus) -> bool:
        """It can make a whole array count as failed, and a task with no GRES has no records to clear."""
        return not job.id.array_id or job.state == "CANCELLED" or self._moves.may_have_gres(job.id.raw)

    def _cancel(self, job: JobStatus) -> bool:
        """Return whether the cancellation is ours. A renewal that was cut short has made it already."""
        return job.state == "CANCELLED" or self._moves.cancel_waiting(str(job.id.het_id or job.id))

    def _place(self, place: c.Place) -> None:
        if place.reservation:
            try:
                for _, job in place.jobs:
                    self._moves.set_reservation(job, place.reservation)
            except SlurmError:
                # A reservation that the job cannot enter would keep its own nodes from it.
                self._moves.delete_reservation(place.reservation)
                raise
        for _, job in place.jobs:
            self._moves.set_nice(job, place.nice)

    def sweep(self, journal: Journal) -> None:
        """Delete the jobs' reservations that the journal does not know."""
        known = {reservation_of(raw_id) for raw_id in journal.placements}
        for name in self._commands.reservation_names():
            if name.startswith(JOB_RESERVATION_PREFIX) and name not in known:
                self._moves.delete_reservation(name)

    def abandon(self, journal: Journal) -> None:
        """For uninstall: take back every boost and reservation, and give dependents their dependencies back."""
        for placement in journal.placements.values():
            for job in self._slurm.statuses(placement.parts).values():
                detail = self._moves.detail(job.id.raw)
                if detail and detail.nice == boosted(placement.nice) and job.state in CAN_CHANGE:
                    self._moves.set_nice(str(job.id), placement.nice)
        for renewal in journal.renewals.values():
            self._moves.restore_dependencies(renewal.dependencies)
        self.sweep(Journal())
