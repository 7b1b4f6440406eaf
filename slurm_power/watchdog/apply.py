"""Sends the watchdog's commands to Slurm."""

from typing import assert_never

from slurm_power.config.schema import SlurmAccess
from slurm_power.slurm.boost import boosted
from slurm_power.slurm.moves import JOB_RESERVATION_PREFIX, Moves
from slurm_power.slurm.parse import SlurmError
from slurm_power.slurm.records import JobStatus
from slurm_power.watchdog import commands as c
from slurm_power.watchdog.cycle import label_of
from slurm_power.watchdog.jobs.placement import CAN_CHANGE, reservation_name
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
            case c.SetDown(node, reason):
                self._moves.set_down(node, reason)
            case c.ResumeNode(node):
                self._slurm.resume(node)
            case c.Reboot(node):
                self._moves.reboot(node)
            case c.Requeue(job, is_held):
                self._slurm.requeue(job, is_held=is_held)
            case c.UndoRequeue(label):
                self._moves.cancel_waiting(label)
            case c.Hold(job):
                self._moves.hold(label_of(job))
            case c.HoldArray(array_id):
                self._moves.hold_waiting(array_id)
            case c.ClearDelay(job):
                self._slurm.clear_requeue_delay(job)
            case c.Postpone(job):
                self._moves.postpone(str(job.id))
            case c.Notify(job_id, text):
                self._moves.notify(str(job_id), text)
            case c.ReserveNodes(name, nodes, uid, minutes):
                self._moves.keep_nodes(name, nodes, uid, minutes)
            case c.Boost():
                self._boost(command)
            case c.SetNice(job, nice):
                self._moves.set_nice(str(job.id), nice)
            case c.LeaveReservation(job):
                self._moves.set_reservation(str(job.id), "")
            case c.DeleteReservation(name):
                self._moves.delete_reservation(name)
            case c.RecheckDependents(ids):
                self._moves.revive_dependents(ids)
            case c.CancelAndRequeue():
                self._cancel_and_requeue(command)
            case c.RestoreDependencies(dependencies):
                self._moves.restore_dependencies(dict(dependencies))
            case _:
                assert_never(command)

    def _boost(self, boost: c.Boost) -> None:
        if boost.reservation:
            try:
                for _, job in boost.parts:
                    self._moves.set_reservation(job, boost.reservation)
            except SlurmError:
                # A reservation that the job cannot enter would keep its own nodes from it.
                self._moves.delete_reservation(boost.reservation)
                raise
        for _, job in boost.parts:
            self._moves.set_nice(job, boost.nice)

    def _cancel_and_requeue(self, command: c.CancelAndRequeue) -> None:
        """Cancel as late as possible, since a user's own scancel between our cancellation and the requeue is lost."""
        due = [requeue for requeue in command.requeues if self._needs_second_requeue(requeue.job)]
        if due and command.dependents:
            self._moves.park_dependents(dict(command.dependents))
        cancelled = [requeue for requeue in due if self._cancel(requeue.job)]
        for down in command.downs:
            self.run(down)
        for requeue in cancelled:
            self.run(requeue)

    def _needs_second_requeue(self, job: JobStatus) -> bool:
        """An array task with no GRES has no records to clear, and cancelling it can make its array count as failed."""
        return not job.id.array_id or job.state == "CANCELLED" or self._moves.may_have_gres(job.id.raw)

    def _cancel(self, job: JobStatus) -> bool:
        """Return whether we cancelled the job, now or in an earlier try that was cut short."""
        return job.state == "CANCELLED" or self._moves.cancel_waiting(label_of(job))

    def delete_unknown_reservations(self, journal: Journal) -> None:
        known = {reservation_name(raw_id) for raw_id in journal.placements}
        for name in self._commands.reservation_names():
            if name.startswith(JOB_RESERVATION_PREFIX) and name not in known:
                self._moves.delete_reservation(name)

    def abandon(self, journal: Journal) -> None:
        """For uninstall: undo every boost and reservation, and give dependents their dependencies back."""
        for placement in journal.placements.values():
            for job in self._slurm.statuses(placement.parts).values():
                detail = self._moves.detail(job.id.raw)
                if detail and detail.nice == boosted(placement.nice) and job.state in CAN_CHANGE:
                    self._moves.set_nice(str(job.id), placement.nice)
        for second_requeue in journal.second_requeues.values():
            self._moves.restore_dependencies(second_requeue.dependencies)
        self.delete_unknown_reservations(Journal())
