"""The watchdog's loop: receive, observe, decide, save the journal, apply."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_power.errors import SlurmPowerError
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.job_relay import JobRelay
from slurm_power.service.leader import Leadership
from slurm_power.service.metrics import Metric
from slurm_power.service.pause import handle_pause_request, pause_of
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError
from slurm_power.watchdog.apply import Applier, Command
from slurm_power.watchdog.cycle import FAST_POLL_S, CyclePlan, Snapshot
from slurm_power.watchdog.decide import decide
from slurm_power.watchdog.events import figures, health_status, no_action_events
from slurm_power.watchdog.journal import DEAD, REASON_PREFIX, journal_file
from slurm_power.watchdog.listener import Listener
from slurm_power.watchdog.nodes.dead import dead_finding, needs_no_watching
from slurm_power.watchdog.nodes.liveness import Silence
from slurm_power.watchdog.nodes.probes import Fences
from slurm_power.watchdog.observe import SlurmWait, read_slurm
from slurm_power.watchdog.rpc import NodeRequests, SelfRequeues
from slurm_power.wire import messages
from slurm_power.wire.messages import Finding, NodeQuery, PauseRequest, RelayRequest, ReleaseRequest, RestartRequest
from slurm_power.wire.rpc import Caller, RequestHandler, RpcServer
from slurm_power.wire.spooled_sender import RESEND_S, Envelope
from slurm_power.wire.status import HealthStatus

_DECISIONS_IN_A_ROW = 4  # enough to drain, to requeue, and to see both done
# With nothing urgent, a slow slurmctld is kept busy for at most a tenth of the time.
_REST_FACTOR = 10
_MAX_REST_S = 30.0
_STATUS_EVERY_S = 1.0
_MAX_UNSPOOLED = 1000
_FINDINGS_COME_AGAIN_S = RESEND_S + 1


class Watchdog:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("watchdog", config_path)
        self._fences = Fences()
        self._self_requeues = SelfRequeues()
        self._slurm_wait = SlurmWait(self._daemon)
        self._is_leader = False
        self._has_swept = False
        self._is_journal_saved = True
        self._has_all_findings = False
        self._dropped_findings_s = -math.inf  # when we last may have left a finding for its agent to send again
        self._unspooled: deque[Envelope] = deque(maxlen=_MAX_UNSPOOLED)  # findings that agents cannot send again
        self._done: set[Command] = set()
        self._refused: set[Command] = set()
        self._decision_due_s = self._status_sent_s = -math.inf

    def run(self) -> None:
        daemon, config = self._daemon, self._daemon.config
        with daemon.running():
            self._leadership = Leadership(daemon)
            self._access = Access(config.slurm.client(may_use_pyslurm=True))
            self._listener = Listener(daemon)
            self._node_requests = NodeRequests(daemon, self._access, self._listener, self._slurm_wait)
            at_once: dict[object, RequestHandler] = {RelayRequest: JobRelay(daemon, self._access).answer}
            at_once[RestartRequest] = self._answer_self_requeue
            requests = messages.WatchdogRequest | RelayRequest
            self._rpc = RpcServer(config, config.controller.control_port, requests, at_once)
            daemon.loop(Exporter(daemon, self._metrics).wrap_cycle(self._turn), [self._listener.inbox, self._rpc])

    def _turn(self) -> float:
        """One turn of the loop. Return the seconds until the next is due."""
        if not self._leadership.is_leader:
            self._is_leader = False
        elif not self._is_leader:
            self._journal_file = journal_file(self._daemon.config.paths.shared_dir)
            self._journal = self._journal_file.load()
            self._listener.take_over()
            self._dropped_findings_s, self._decision_due_s = time.monotonic(), -math.inf
            self._is_leader, self._has_swept, self._done = True, False, set()
        listener, config = self._listener, self._daemon.config
        self._has_all_findings = time.monotonic() - self._dropped_findings_s >= _FINDINGS_COME_AGAIN_S
        envelopes = listener.receive(is_leader=self._is_leader)
        self._rpc.serve(self._answer)
        self._daemon.attempt(self._send_status)
        if not self._is_leader:
            self._fences.follow(config, ())
            return math.inf

        harmless = [envelope for envelope in envelopes if envelope.message.action == "ignore"]
        for finding in (envelope.message for envelope in harmless):
            if "off" not in (config.mode_of("watchdog", finding.node), config.checks.mode_of(finding.check)):
                for event in no_action_events(finding):
                    self._daemon.record(event)
        listener.inbox.confirm(harmless)
        due_in_s = self._work_with_slurm([envelope for envelope in envelopes if envelope.message.action != "ignore"])
        return 0 if listener.unread else due_in_s

    def _work_with_slurm(self, serious: list[Envelope]) -> float:
        """Do what needs Slurm, and return the seconds until more is due."""
        if serious or self._has_new_evidence():
            self._decision_due_s = -math.inf
        if self._slurm_wait.is_waiting:
            self._dropped_findings_s = time.monotonic()
            self._unspooled += (envelope for envelope in serious if not envelope.name)
            return math.inf
        serious = [*self._unspooled, *serious]
        self._unspooled.clear()
        with self._asking_slurm():
            if time.monotonic() >= self._decision_due_s:
                self._decide_while_progressing([envelope.message for envelope in serious])
                self._sweep_once()
            # Confirm only now. If Slurm did not answer, the agents send their findings again. And an epilog waits for
            # this receipt, which keeps a crashed job COMPLETING, and its dependents waiting, until it is requeued.
            if self._is_journal_saved:  # Otherwise only the agents could tell a new watchdog why a node is drained.
                self._listener.inbox.confirm(serious)
            due_in_s = math.inf
            if self._self_requeues.has_work():
                due_in_s = self._self_requeues.clear_due_delays(self._daemon.config.slurm.client(), time.time())
            return min(due_in_s, self._decision_due_s - time.monotonic())

    @contextmanager
    def _asking_slurm(self) -> Iterator[None]:
        """After a failure the loop asks nothing until Slurm is back, since each try would hold it up for seconds."""
        try:
            yield
        except SlurmError:
            self._dropped_findings_s = time.monotonic()
            self._slurm_wait.begin()
            raise

    def _has_new_evidence(self) -> bool:
        journal, listener = self._journal, self._listener
        changed, listener.changed_nodes = listener.changed_nodes, set()
        if listener.probe_silent_nodes() or self._fences.has_news():
            return True
        if not changed:
            return False
        with_incident = (incident.node for incident in journal.incidents.values())
        return not changed.isdisjoint([*journal.silent_agents, *journal.waived, *journal.missed_jobs, *with_incident])

    def _decide_while_progressing(self, findings: list[Finding]) -> None:
        self._decision_due_s = time.monotonic() + 1  # in case Slurm does not answer
        for _ in range(_DECISIONS_IN_A_ROW):
            began_s, done_before = time.monotonic(), self._done
            plan = self._decide_and_apply(findings)
            findings = []
            rest_s = time.monotonic() - began_s
            if plan.wake_s > FAST_POLL_S:
                rest_s *= _REST_FACTOR
            self._decision_due_s = time.monotonic() + max(plan.wake_s, min(rest_s, _MAX_REST_S))
            if self._done <= done_before:  # Slurm may accept a command and ignore it.
                break
            self._decision_due_s = -math.inf  # The next step follows at once.

    def _sweep_once(self) -> None:
        """After a takeover, deal with our reservations and drains that the journal does not know."""
        if self._has_swept or not self._daemon.config.ever_acts("watchdog"):
            return
        due_s = self._decision_due_s
        self._decision_due_s = time.monotonic() + 1  # in case Slurm does not answer
        Applier(self._daemon.config.slurm).delete_unknown_reservations(self._journal)
        # Agents send their findings again, but nobody does for a node that we drained as dead with no journal.
        known = {incident.node for incident in self._journal.incidents.values()}
        nodes = self._daemon.config.slurm.client(may_use_pyslurm=True).nodes().values()
        names = [node.name for node in nodes if node.is_drained and node.reason.startswith(f"{REASON_PREFIX}{DEAD} ")]
        if findings := [dead_finding(name, time.time()) for name in names if name not in known]:
            self._decide_and_apply(findings)
            due_s = -math.inf
        self._has_swept, self._decision_due_s = True, due_s

    def _observe(self, findings: list[Finding], silences: dict[str, Silence]) -> Snapshot:
        config, listener = self._daemon.config, self._listener
        fences = self._fences.states()
        snapshot = read_slurm(config.slurm, self._journal, findings, silences)
        for name in silences:
            if name not in snapshot.nodes or needs_no_watching(snapshot.nodes[name]):
                listener.liveness.stop_watching(name)
        pause, heartbeats = pause_of(config, "watchdog", time.time()), listener.heartbeats()
        # Slurm may have taken seconds to answer, in which a node that is about to return may have failed again.
        repaired = {incident.node for incident in self._journal.incidents.values() if incident.is_repaired}
        has_relapse = self._has_all_findings and repaired and repaired & listener.nodes_with_new_findings()
        return replace(
            snapshot,
            heartbeats=heartbeats,
            pause=pause,
            done=self._done,
            refused=self._refused,
            fences=fences,
            has_all_findings=self._has_all_findings and not has_relapse,
            host=self._daemon.host,
        )

    def _decide_and_apply(self, findings: list[Finding]) -> CyclePlan:
        config, silences = self._daemon.config, self._listener.silences()
        if not (findings or silences or self._journal.has_work):
            self._done = set()
            return CyclePlan(self._journal)
        plan = decide(self._journal, self._observe(findings, silences), config, time.time())
        self._check_leadership()
        # Events go first: their ids make a repeat harmless, while one that is lost stays lost.
        for event in plan.events:
            self._daemon.record(event, should_log=not event.revision)
        self._journal = plan.journal
        self._listener.adopt(plan)
        self._is_journal_saved = self._journal_file.save(plan.journal)
        if self._is_journal_saved:
            self._fences.follow(config, plan.to_fence)
            self._apply(plan.commands)
        else:  # What is not on disk could be done twice, or never undone. A drain is harmless either way.
            self._fences.follow(config, ())
            self._apply([command for command in plan.commands if command.action is Slurm.drain])
        return plan

    def _check_leadership(self) -> None:
        if not self._leadership.is_leader:
            self._is_leader = False
            raise SlurmPowerError("another controller is taking over, and carries on from the journal")

    def _apply(self, commands: list[Command]) -> None:
        applier = Applier(self._daemon.config.slurm)
        self._done, self._refused = set(), set()
        for command in commands:
            self._check_leadership()
            try:
                applier.run(command)
                self._done.add(command)
            except SlurmError as error:  # One that fails does not hold up the others.
                self._refused.add(command)
                self._daemon.log_error(error)
                self._slurm_wait.ping()  # If Slurm is away, each of the others would take a timeout too.

    def _metrics(self) -> Iterator[Metric] | None:
        if not self._is_leader:
            return None
        return figures(self._journal, len(self._listener.heartbeats()), self._daemon.config, time.time())

    def _send_status(self) -> None:
        daemon = self._daemon
        if time.monotonic() - self._status_sent_s >= _STATUS_EVERY_S:
            self._status_sent_s = time.monotonic()
            if self._is_leader:
                heartbeats = self._listener.heartbeats() if self._journal.observed_at else {}
                daemon.send_status(health_status(daemon.host, self._journal, heartbeats, daemon.config, time.time()))
            else:
                daemon.send_status(HealthStatus(host=daemon.host, is_standby=True))

    def _answer_self_requeue(self, caller: Caller, request: RestartRequest) -> dict[str, Any]:
        config = self._daemon.config
        if not self._is_leader:
            return {"is_standby": True}
        if config.mode_of("watchdog") != "enforce" or pause_of(config, "watchdog", time.time()):
            raise SlurmPowerError("the watchdog is paused or does not enforce, so Slurm's delay stands")
        self._self_requeues.add(caller, request, time.time())
        return {}

    def _answer(self, caller: Caller, request: NodeQuery | ReleaseRequest | PauseRequest) -> dict[str, Any]:
        if isinstance(request, PauseRequest):
            self._decision_due_s = -math.inf
            return handle_pause_request(self._daemon.config, self._access, caller, request, self._daemon.record)
        if not self._is_leader:
            return {"is_standby": True}
        with self._asking_slurm():
            if isinstance(request, NodeQuery):
                return self._node_requests.show(caller, request, self._journal)
            result = self._node_requests.release(caller, request, self._journal)
        self._journal_file.save(self._journal)
        self._decision_due_s = -math.inf
        return result
