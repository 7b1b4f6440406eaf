"""The watchdog's loop."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import Event
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.job_relay import JobRelay
from slurm_power.service.leader import Leadership
from slurm_power.service.metrics import Metric
from slurm_power.service.pause import answer_pause, pause_of
from slurm_power.slurm.parse import SlurmError
from slurm_power.watchdog import metrics, rpc
from slurm_power.watchdog.apply import Applier
from slurm_power.watchdog.commands import Command, Drain
from slurm_power.watchdog.cycle import BUSY_S, Plan
from slurm_power.watchdog.decide import decide
from slurm_power.watchdog.journal import DEAD, REASON_PREFIX, journal_file
from slurm_power.watchdog.listener import Listener
from slurm_power.watchdog.nodes.dead import dead_finding, is_excused
from slurm_power.watchdog.nodes.fence import Fences
from slurm_power.watchdog.observe import Observer
from slurm_power.watchdog.report import notice
from slurm_power.watchdog.restarts import Restarts
from slurm_power.watchdog.slurm_wait import SlurmWait
from slurm_power.watchdog.status import health_bulletin
from slurm_power.wire.messages import (
    Finding,
    NodeQuery,
    PauseRequest,
    RelayQuestion,
    ReleaseRequest,
    RestartRequest,
    WatchdogQuestion,
)
from slurm_power.wire.rpc import Answerer, Caller, RpcServer
from slurm_power.wire.spooled_sender import RESEND_S, Envelope
from slurm_power.wire.status import HealthStatus

# Enough to drain, to requeue, and to see both done.
_DECISIONS_IN_A_ROW = 4
# With nothing urgent, a slow slurmctld is kept busy for at most a tenth of the time.
_REST_FACTOR = 10
_MAX_REST_S = 30.0
_BULLETIN_EVERY_S = 1.0
_MAX_UNSPOOLED = 1000
_FINDINGS_COME_AGAIN_S = RESEND_S + 1


class Watchdog:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("watchdog", config_path)
        self._observer = Observer()
        self._fences = Fences()
        self._restarts = Restarts()
        self._slurm_wait = SlurmWait(self._daemon)
        self._is_acting = self._is_swept = self._has_all_findings = False
        self._passed_over_s = -math.inf  # when we last may have left a finding for its agent to send again
        self._unspooled: deque[Envelope] = deque(maxlen=_MAX_UNSPOOLED)  # Their agents cannot send these again.
        self._is_saved = True
        self._done: set[Command] = set()
        self._refused: set[Command] = set()
        self._due_s = self._announced_s = -math.inf

    def run(self) -> None:
        daemon, config = self._daemon, self._daemon.config
        with daemon.running():
            self._leadership = Leadership(daemon)
            self._access = Access(config.slurm.client())
            self._listener = Listener(daemon)
            at_once: dict[object, Answerer] = {
                RelayQuestion: JobRelay(daemon, self._access).answer,
                RestartRequest: self._note_restart,
            }
            self._desk = RpcServer(config, config.controller.control_port, WatchdogQuestion | RelayQuestion, at_once)
            daemon.loop(Exporter(daemon, self._figures).around(self._cycle), [self._listener.inbox, self._desk])

    def _figures(self) -> Iterator[Metric] | None:
        if not self._is_acting:
            return None
        return metrics.figures(self._journal, len(self._listener.alive()), self._daemon.config, time.time())

    def _cycle(self) -> float:
        if not self._leadership.is_ours:
            self._is_acting = False
        elif not self._is_acting:
            self._take_over()
        listener, config = self._listener, self._daemon.config
        self._has_all_findings = time.monotonic() - self._passed_over_s >= _FINDINGS_COME_AGAIN_S
        parcels = listener.collect(is_acting=self._is_acting)
        self._desk.serve(self._answer)
        self._daemon.attempt(self._announce)
        if not self._is_acting:
            self._fences.follow(config, ())
            return math.inf

        mild = [parcel for parcel in parcels if parcel.message.action == "ignore"]
        for finding in (parcel.message for parcel in mild):
            if "off" not in (config.mode_of("watchdog", finding.node), config.checks.mode_of(finding.check)):
                for event in notice(finding):
                    self._daemon.record(event)
        listener.inbox.confirm(mild)
        due_in_s = self._attend([parcel for parcel in parcels if parcel.message.action != "ignore"])
        return 0 if listener.unread else due_in_s

    def _attend(self, serious: list[Envelope]) -> float:
        """Do what needs Slurm, and return the seconds until more is due."""
        if serious or self._has_news():
            self._due_s = -math.inf
        if self._slurm_wait.is_waiting:
            self._passed_over_s = time.monotonic()
            self._unspooled += (parcel for parcel in serious if not parcel.name)
            return math.inf
        serious = [*self._unspooled, *serious]
        self._unspooled.clear()
        with self._asking_slurm():
            if time.monotonic() >= self._due_s:
                self._work([parcel.message for parcel in serious])
            # Only now. If Slurm did not answer, the agents send their findings again. And an epilog waits for this
            # receipt, which keeps a crashed job COMPLETING, and its dependents waiting, until it is requeued.
            if self._is_saved:  # Otherwise only the agents could tell a new watchdog why a node is drained.
                self._listener.inbox.confirm(serious)
            return min(self._hasten_restarts(), self._due_s - time.monotonic())

    @contextmanager
    def _asking_slurm(self) -> Iterator[None]:
        """After a failure the loop asks nothing until Slurm is back, since each try would hold it up for seconds."""
        try:
            yield
        except SlurmError:
            self._passed_over_s = time.monotonic()
            self._slurm_wait.begin()
            raise

    def _announce(self) -> float:
        daemon = self._daemon
        if time.monotonic() - self._announced_s >= _BULLETIN_EVERY_S:
            self._announced_s = time.monotonic()
            if self._is_acting:
                heartbeats = self._listener.alive() if self._journal.noted_at else {}
                daemon.announce(health_bulletin(daemon.host, self._journal, heartbeats, daemon.config, time.time()))
            else:
                daemon.announce(HealthStatus(host=daemon.host, is_standby=True))
        return 0

    def _hasten_restarts(self) -> float:
        if not self._restarts.has_work():
            return math.inf
        return self._restarts.attend(self._daemon.config.slurm.commands(), time.time())

    def _take_over(self) -> None:
        self._file = journal_file(self._daemon.config.paths.shared_dir)
        self._journal = self._file.load()
        self._listener.take_over()
        self._passed_over_s = time.monotonic()
        self._is_acting, self._is_swept, self._done, self._due_s = True, False, set(), -math.inf

    def _has_news(self) -> bool:
        journal, listener = self._journal, self._listener
        changed, listener.changed = listener.changed, set()
        cared_for = chain(
            journal.silent, journal.waived, journal.missed_jobs, (i.node for i in journal.incidents.values())
        )
        return listener.knock() or self._fences.has_news() or bool(changed and not changed.isdisjoint(cared_for))

    def _work(self, findings: list[Finding]) -> None:
        self._due_s = time.monotonic() + 1  # in case Slurm does not answer
        for _ in range(_DECISIONS_IN_A_ROW):
            began_s, done_before = time.monotonic(), self._done
            plan = self._decide(findings)
            rest_s = (time.monotonic() - began_s) * (1 if plan.wake_s <= BUSY_S else _REST_FACTOR)
            self._due_s, findings = time.monotonic() + max(plan.wake_s, min(rest_s, _MAX_REST_S)), []
            if self._done <= done_before:  # Slurm may accept a command and ignore it.
                break
            self._due_s = -math.inf  # The next step follows at once.
        if not self._is_swept and self._daemon.config.ever_acts("watchdog"):
            self._due_s, due_s = time.monotonic() + 1, self._due_s
            Applier(self._daemon.config.slurm).sweep(self._journal)
            if orphans := self._orphans():
                self._decide(orphans)
            self._is_swept, self._due_s = True, -math.inf if orphans else due_s

    def _orphans(self) -> list[Finding]:
        """The nodes drained as dead while the journal could not be written. Of other faults, agents tell again."""
        known = {incident.node for incident in self._journal.incidents.values()}
        ours = f"{REASON_PREFIX}{DEAD} "
        nodes = self._daemon.config.slurm.client().nodes().values()
        names = [node.name for node in nodes if node.is_drained and node.reason.startswith(ours)]
        return [dead_finding(name, time.time()) for name in names if name not in known]

    def _decide(self, findings: list[Finding]) -> Plan:
        config, journal, listener = self._daemon.config, self._journal, self._listener
        silences = listener.silences()
        if not (findings or silences or journal.has_work):
            self._done = set()
            return Plan(journal)
        fences = self._fences.states()
        seen = self._observer.look(config.slurm, journal, findings, silences)
        for name in silences:
            if name not in seen.nodes or is_excused(seen.nodes[name]):
                listener.forget(name)  # until its agent speaks again
        pause = pause_of(config, "watchdog", time.time())
        seen = replace(seen, heartbeats=listener.alive(), pause=pause, done=self._done, refused=self._refused)
        mended = {incident.node for incident in journal.incidents.values() if incident.is_mended}
        # Slurm may have taken seconds to answer.
        has_all_findings = self._has_all_findings and not (mended and mended & listener.nodes_with_new_findings())
        seen = replace(seen, fences=fences, host=self._daemon.host, has_all_findings=has_all_findings)
        plan = decide(journal, seen, config, time.time())
        self._check_lead()
        # Events go first: their ids make a repeat harmless, while one that is lost stays lost.
        for event in plan.events:
            self._daemon.record(event, is_news=not event.revision)
        self._journal, listener.resets, listener.stranded = plan.journal, plan.resets, plan.stranded
        listener.missed_jobs = {node: tuple(raw_ids) for node, raw_ids in plan.journal.missed_jobs.items()}
        for name in plan.recalled:
            listener.recall(name)  # Only a fresh verdict marks it DOWN again.
        self._is_saved = self._file.save(plan.journal)
        self._fences.follow(config, plan.fences if self._is_saved else ())
        # What is not on disk could be done twice, or never undone. A drain is harmless either way.
        self._apply([command for command in plan.commands if self._is_saved or isinstance(command, Drain)])
        return plan

    def _check_lead(self) -> None:
        if not self._leadership.is_ours:
            self._is_acting = False
            raise SlurmPowerError("another controller is taking over, and carries on from the journal")

    def _apply(self, commands: list[Command]) -> None:
        applier, self._done, self._refused = Applier(self._daemon.config.slurm), set(), set()
        for command in commands:
            self._check_lead()
            try:
                applier.run(command)
                self._done.add(command)
            except SlurmError as error:  # One that fails does not hold up the others.
                self._refused.add(command)
                self._daemon.complain(error)
                self._slurm_wait.ask()  # If it is away, each of the others would take a timeout too.

    def _note_restart(self, asker: Caller, request: RestartRequest) -> dict[str, Any]:
        config = self._daemon.config
        if not self._is_acting:
            return {"is_standby": True}
        if config.mode_of("watchdog") != "enforce" or pause_of(config, "watchdog", time.time()):
            raise SlurmPowerError("the watchdog is paused or does not enforce, so Slurm's delay stands")
        self._restarts.add(asker, request, time.time())
        return {}

    def _answer(self, asker: Caller, question: NodeQuery | ReleaseRequest | PauseRequest) -> dict[str, Any]:
        config = self._daemon.config
        if isinstance(question, PauseRequest):
            self._due_s = -math.inf
            return answer_pause(config, self._access, asker, question, self._daemon.record)
        if not self._is_acting:
            return {"is_standby": True}
        with self._asking_slurm():
            return self._answer_about_node(asker, question)

    def _answer_about_node(self, asker: Caller, question: NodeQuery | ReleaseRequest) -> dict[str, Any]:
        config, records = self._daemon.config, self._listener.records
        heard, is_admin = self._listener.alive().get(question.node), self._access.is_admin(asker.uid)
        if isinstance(question, NodeQuery):
            if self._access.hides("nodes", asker.uid) or (question.with_evidence and not is_admin):
                raise SlurmPowerError(f"{asker.name} may not see that; run this as root")
            node = rpc.find_node(config, question.node, self._slurm_wait, asker)
            view = rpc.node_view(config, self._journal, records, node, heard, time.time())
            if view["incident"] and not is_admin:
                view["incident"] |= {"evidence": None} | ({"jobs": []} if self._access.hides("jobs", asker.uid) else {})
            return view | ({"dossiers": rpc.dossiers_view(records, node.name)} if question.with_evidence else {})
        if not is_admin:
            raise SlurmPowerError(f"{asker.name} may not release a node; run this as root or the Slurm user")
        done = rpc.release(config, self._journal, records, question, heard, self._slurm_wait, asker)
        self._file.save(self._journal)
        summary = f"{asker.name} released {question.node}" + " with a new baseline" * question.new_baseline
        self._daemon.record(Event(kind="release", node=question.node, summary=summary, details=done))
        self._due_s = -math.inf
        return done
