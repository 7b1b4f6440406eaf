"""Sends the watchdog's commands to Slurm."""

from typing import assert_never

from slurm_power.config.schema import SlurmAccess
from slurm_power.slurm import dependencies, reservations
from slurm_power.slurm.records import Job, SlurmError, boosted
from slurm_power.watchdog import commands as c
from slurm_power.watchdog.jobs.placement import CAN_CHANGE, reservation_name
from slurm_power.watchdog.journal import Journal


class Applier:
    def __init__(self, access: SlurmAccess) -> None:
        self._slurm = access.client(may_use_pyslurm=True)

    def run(self, command: c.Command) -> None:  # noqa: C901 (one flat case for each command)
        match command:
            case c.Drain(node, reason):
                self._slurm.drain(node, reason)
            case c.SetDown(node, reason):
                self._slurm.set_down(node, reason)
            case c.ResumeNode(node):
                self._slurm.resume(node)
            case c.Reboot(node):
                self._slurm.reboot(node)
            case c.Requeue(job, is_held):
                self._slurm.requeue(job, is_held=is_held)
            case c.UndoRequeue(label):
                self._slurm.cancel_waiting(label)
            case c.Hold(job):
                self._slurm.hold(job.whole_label)
            case c.HoldArray(array_id):
                self._slurm.hold_waiting_tasks(array_id)
            case c.ClearDelay(job):
                self._slurm.clear_requeue_delay(job)
            case c.Postpone(job):
                self._slurm.postpone(str(job.id))
            case c.Notify(job_id, text):
                self._slurm.notify(str(job_id), text)
            case c.ReserveNodes(name, nodes, uid, minutes):
                reservations.keep_for_job(self._slurm, name, nodes, uid, minutes)
            case c.Boost():
                self._boost(command)
            case c.SetNice(job, nice):
                self._slurm.set_nice(str(job.id), nice)
            case c.LeaveReservation(job):
                reservations.move_job(self._slurm, str(job.id), "")
            case c.DeleteReservation(name):
                reservations.delete_for_job(self._slurm, name)
            case c.RecheckDependents(ids):
                dependencies.revive(self._slurm, ids)
            case c.CancelAndRequeue():
                self._cancel_and_requeue(command)
            case c.RestoreDependencies(originals):
                dependencies.restore(self._slurm, dict(originals))
            case _:
                assert_never(command)

    def _boost(self, boost: c.Boost) -> None:
        if boost.reservation:
            try:
                for _, job in boost.parts:
                    reservations.move_job(self._slurm, job, boost.reservation)
            except SlurmError:
                # A reservation that the job cannot enter would keep its own nodes from it.
                reservations.delete_for_job(self._slurm, boost.reservation)
                raise
        for _, job in boost.parts:
            self._slurm.set_nice(job, boost.nice)

    def _cancel_and_requeue(self, command: c.CancelAndRequeue) -> None:
        """Cancel as late as possible, since a user's own scancel between our cancellation and the requeue is lost."""
        due = [requeue for requeue in command.requeues if self._needs_second_requeue(requeue.job)]
        if due and command.dependents:
            dependencies.park(self._slurm, dict(command.dependents))
        cancelled = [requeue for requeue in due if self._cancel(requeue.job)]
        for down in command.downs:
            self.run(down)
        for requeue in cancelled:
            self.run(requeue)

    def _needs_second_requeue(self, job: Job) -> bool:
        """An array task with no GRES has no records to clear, and cancelling it can make its array count as failed."""
        return not job.id.array_id or job.state == "CANCELLED" or self._slurm.may_have_gres(job.id.raw)

    def _cancel(self, job: Job) -> bool:
        """Return whether we cancelled the job, now or in an earlier try that was cut short."""
        return job.state == "CANCELLED" or self._slurm.cancel_waiting(job.whole_label)

    def delete_unknown_reservations(self, journal: Journal) -> None:
        known = {reservation_name(raw_id) for raw_id in journal.placements}
        for name in reservations.names(self._slurm):
            if name.startswith(reservations.JOB_RESERVATION_PREFIX) and name not in known:
                reservations.delete_for_job(self._slurm, name)

    def abandon(self, journal: Journal) -> None:
        """For uninstall: undo every boost and reservation, and give dependents their dependencies back."""
        for placement in journal.placements.values():
            for job in self._slurm.jobs(placement.parts).values():
                detail = self._slurm.job_detail(job.id.raw)
                if detail and detail.nice == boosted(placement.nice) and job.state in CAN_CHANGE:
                    self._slurm.set_nice(str(job.id), placement.nice)
        for second_requeue in journal.second_requeues.values():
            dependencies.restore(self._slurm, second_requeue.dependencies)
        self.delete_unknown_reservations(Journal())
