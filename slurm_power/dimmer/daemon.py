"""dimmerd's loop, sockets and files. It never waits for Slurm, so it guards the devices while slurmctld is down."""

import ctypes
import gc
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from slurm_power.dimmer import curtail
from slurm_power.dimmer.controller import Controller, SavedState
from slurm_power.dimmer.curtail import SavedCurtailments
from slurm_power.dimmer.load_shedding import Requeue
from slurm_power.dimmer.reporting import DimmerMetrics, MinuteSummarizer, StatusBuilder
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.history.records import Event
from slurm_power.meters.poller import Poller
from slurm_power.service.access import Access
from slurm_power.service.daemon import Daemon
from slurm_power.service.exporter import Exporter
from slurm_power.service.pause import pause_of
from slurm_power.slurm import hostlist, reservations
from slurm_power.slurm.records import HOLDS_NODES, SLURM_SAVES_S, SlurmError
from slurm_power.slurm.reservations import POWER_HOLD
from slurm_power.wire.messages import Curtailment, CurtailRequest, PowerReport, WireError, decode, encode
from slurm_power.wire.rpc import Caller, RpcServer
from slurm_power.wire.sockets import Hub

# Time between polls of the agents and the meters. Waking for each report would cost more than the report.
_POLL_S = 0.05
_QUEUE = 4  # messages for each agent
# Dimming a whole hall makes thousands of events, and leases must not wait while they are written.
_EVENTS_PER_TURN = 50
_SAVE_S = 5.0


class Dimmerd:
    def __init__(self, config_path: Path) -> None:
        self._daemon = Daemon("dimmerd", config_path)
        folder = self._daemon.state_dir
        self._curtailments_file = StateFile(folder / curtail.CURTAILMENTS_FILE, SavedCurtailments, SavedCurtailments)
        self._state_file = StateFile(folder / "keepsake.json", SavedState, SavedState, durable=False)
        self._save_s = time.monotonic() + _SAVE_S
        self._poller = Poller({}, 1)
        self._peers: dict[str, bytes] = {}
        self._events: deque[Iterator[Event]] = deque()
        self._was_standby = False
        self._minutes, self._status = MinuteSummarizer(), StatusBuilder(self._daemon.host)

    def run(self) -> None:
        daemon, config = self._daemon, self._daemon.config
        with daemon.running():
            self._controller = Controller(config, time.monotonic())
            self._saved = self._curtailments_file.load()
            self._revisions = curtail.Revisions(self._saved.revision)
            self._set_curtailments(self._saved)
            self._controller.restore(self._state_file.load())
            self._events_until = time.time()
            self._access = Access(config.slurm.client(may_use_pyslurm=True))
            self._slurm = SlurmThread(daemon)
            self._slurm.start()
            self._hub = Hub(config.controller.listen_address, config.controller.dimmerd_port, daemon.key, _QUEUE)
            self._rpc = RpcServer(config, config.controller.curtail_port, CurtailRequest)
            self._apply_config()
            self._metrics = DimmerMetrics(self._controller)
            exporter = Exporter(daemon, self._metrics.figures, [self._metrics.decisions])
            daemon.loop(exporter.wrap_cycle(self._cycle), [self._rpc])
            for event in chain(*self._events):
                daemon.record(event)

    def _cycle(self) -> float:
        if self._daemon.config is not self._controller.config:
            self._controller.configure(self._daemon.config, time.time())
            self._set_curtailments(self._saved)
            self._apply_config()
        began_s = time.monotonic()
        self._take_reports()
        self._rpc.serve(self._answer)
        now = time.time()
        self._change_curtailments(self._saved.at(now), None, now)
        if self._controller.is_due(self._poller.readings, now_s := time.monotonic()):
            self._tick(now_s)
        self._record_some_events()
        return began_s + _POLL_S - time.monotonic()

    def _record_some_events(self) -> None:
        for _ in range(_EVENTS_PER_TURN):
            if not self._events:
                return
            if event := next(self._events[0], None):
                self._daemon.record(event)
            else:
                self._events.popleft()

    def _take_reports(self) -> None:
        controller = self._controller
        # If we have fallen behind, each node's newest report is enough to catch up.
        for peer, frames in dict(self._hub.receive()).items():
            try:
                report: PowerReport = decode(frames[-1], PowerReport)
            except WireError as error:
                self._daemon.log_error(WireError(f"dropped a report: {error}"))
                continue
            self._peers[report.node] = peer
            if report.curtailments.revision != self._saved.revision:
                ours = self._saved.current
                if (merged := self._revisions.learn(ours, report.curtailments, controller.config, time.time())) != ours:
                    self._set_curtailments(self._saved.with_current(merged))
            if lease := controller.take_report(report, time.monotonic()):
                self._hub.send(peer, encode(lease))

    def _apply_config(self) -> None:
        config = self._controller.config
        settle_heap()
        if (nodes := len(config.tree.feeds)) > self._hub.max_peers:
            problem = f"the limit on open files allows {self._hub.max_peers} agents, but the tree has {nodes} nodes"
            self._daemon.log_error(SlurmPowerError(f"{problem}; raise LimitNOFILE or `ulimit -Hn`"))
        meters = {device.name: device.meter for device in config.device if device.meter and config.mode != "off"}
        if (meters, config.dimmer.interval_s) != (self._poller.meters, self._poller.interval_s):
            self._poller.close()
            self._poller = Poller(meters, config.dimmer.interval_s)

    def _tick(self, now_s: float) -> None:
        controller, slurm = self._controller, self._slurm
        controller.asleep = slurm.asleep
        controller.may_requeue = not slurm.is_paused
        decision = controller.tick(self._poller.readings, now_s, time.time(), self._poller.errors)
        self._metrics.decisions.observe(time.monotonic() - now_s)
        for node, lease in decision.leases.items():
            self._hub.send(self._peers[node], encode(lease))
        # A standby decides and leases like the other, so that no cap changes when the first one is lost.
        slurm.has_silent_nodes = not decision.snapshot.nodes.is_live.all()
        is_starting = decision.snapshot.is_starting
        is_in_charge = controller.is_standby is False and not is_starting
        slurm.nodes_to_hold = decision.held if is_in_charge else None
        if controller.is_standby:
            self._events.append(self._standby_events(decision.events))
        else:
            self._events.append(decision.events)
            slurm.requeues.extend(decision.requeues)
            if self._was_standby:
                summary = f"the standby dimmerd on {self._daemon.host} has taken over; look at the first one"
                self._daemon.record(Event(kind="takeover", summary=summary))
        self._was_standby = bool(controller.is_standby) and not is_starting
        if not (controller.is_standby or is_starting or controller.config.mode == "off"):
            for minute in self._minutes.note(controller.devices, time.time(), decision.snapshot):
                self._daemon.record(minute, keep=False)  # In the spool, an outage's minutes would push out events.
        if now_s >= self._save_s:
            self._save_s = now_s + _SAVE_S
            self._state_file.save(controller.saved_state())
        self._daemon.send_status(self._status.write(controller, decision, self._poller.errors, time.time()))

    def _standby_events(self, events: Iterator[Event]) -> Iterator[Event]:
        """A standby reports only on its meters. If it cannot read one it leases less, and the lower lease wins."""
        for event in events:
            if event.kind in ("meter_lost", "meter_back"):
                summary = f"for the standby dimmerd on {self._daemon.host}, {event.summary}"
                yield Event(kind=event.kind, summary=summary, node=self._daemon.host, details=event.details)

    def _set_curtailments(self, saved: SavedCurtailments) -> None:
        """Fit the curtailments to the present tree, put them in force, and save them."""
        tree = self._controller.config.tree
        self._saved = saved.matched_to(tree)
        self._controller.set_curtailments(self._saved.current, time.time())
        self._curtailments_file.save(self._saved)  # If the disk is full, they are recovered from the agents' copies.
        if not self._controller.is_standby:
            for event in curtail.reload_events(saved, self._saved, tree):
                self._daemon.record(event)

    def _change_curtailments(self, saved: SavedCurtailments, user: str | None, now: float) -> None:
        """With no `user`, the change is the clock's doing."""
        before, config = self._controller.curtailments, self._controller.config
        by = user or "the clock"
        events = list(curtail.change_events(before, self._events_until, saved.current, now, config, by))
        self._events_until = now
        if events or saved != self._saved:
            self._set_curtailments(saved)
        if user or not self._controller.is_standby:
            for event in events:
                self._daemon.record(event)

    def _answer(self, caller: Caller, request: CurtailRequest) -> dict[str, Any]:
        controller, config, now = self._controller, self._controller.config, time.time()
        if request.clear or request.to is not None or request.device is not None:
            if not self._access.is_admin(caller.uid):
                raise SlurmPowerError(f"{caller.name} may not change a budget; run this as root or as the Slurm user")
            cleared = request if request.clear else None
            amended = curtail.amend(controller.curtailments, request, config, caller.name, now)
            self._revisions.note_own(amended.revision, request)
            self._change_curtailments(self._saved.with_current(amended, cleared), caller.name, now)
        elif self._access.hides("nodes", caller.uid):
            raise SlurmPowerError(f"PrivateData keeps the nodes' power from {caller.name}; run this as root")
        listed = [self._describe(c, now) for c in self._saved.curtailments if c.device in config.tree.devices]
        return {"curtailments": listed, "lost": list(self._saved.lost)}

    def _describe(self, curtailment: Curtailment, now: float) -> dict[str, Any]:
        controller, config, tree = self._controller, self._controller.config, self._controller.config.tree
        nodes = tree.nodes_under[curtailment.device]
        if curtailment.is_in_force(now):
            safe_w = {node: controller.safe_cap_w(node) for node in nodes}
        else:
            then_w = controller.curtailments.lowest_budgets_w(tree.devices, curtailment.starts_at)
            safe_w = config.safe_caps_w(then_w, nodes)
        lowest = min(safe_w, key=safe_w.__getitem__, default=None)
        lower = curtail.lower_than(curtailment, controller.curtailments, now)
        return msgspec.structs.asdict(curtailment) | {
            "held_lower_to_w": lower.to_w if lower else None,
            "is_in_force": curtailment.is_in_force(now),
            "budget_w": tree.devices[curtailment.device].budget,
            "safe_cap_w": safe_w[lowest] if lowest else None,
            "floor_w": config.dimmer.floor_w("flexible", tree.hardware[lowest].gpu_max) if lowest else None,
            "nodes_not_enforced": sum(config.mode_of("dimmer", node) != "enforce" for node in nodes),
        }


def settle_heap() -> None:
    """Keep memory management out of a decision's time. Call this whenever a config has been loaded."""
    # A large tree is a great many objects that last, and walking them would stall a decision now and then.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    # glibc hands numpy's scratch arrays back to the kernel, and faulting them in again is a quarter of a decision.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, 64 * 2**20)  # M_TRIM_THRESHOLD: how much is kept
        mallopt(-3, 16 * 2**20)  # M_MMAP_THRESHOLD: above the largest array


# The reservation is renewed while it is needed, so a dimmerd that dies leaves no node held for long.
_HOLD_MINUTES = 10
_RENEW_S = 60.0
_ASK_S = 5.0
# How long Slurm's list of powered-down nodes is trusted. No node boots and takes a job in this time.
_ASLEEP_VALID_S = 30.0
_DAY_S = 86_400


class SlurmThread(threading.Thread):
    """Makes all calls to Slurm and reads the shared folder, either of which can hang and must not delay a lease."""

    def __init__(self, daemon: Daemon) -> None:
        super().__init__(name="slurm", daemon=True)
        self.nodes_to_hold: frozenset[str] | None = None  # None leaves the reservation to another dimmerd
        self.has_silent_nodes = False
        self.is_paused = True  # until it is known not to be
        self._service = daemon
        self._held: frozenset[str] | None = None  # None until Slurm has been asked
        self._renewed_s = self._changed_s = -math.inf
        self._asleep: tuple[float, frozenset[str]] = -math.inf, frozenset()
        self.requeues: deque[Requeue] = deque()
        self._requeued: list[tuple[int, float]] = []  # the job and the time of each of our requeues in the last day

    @property
    def asleep(self) -> frozenset[str]:
        asked_s, nodes = self._asleep
        return nodes if time.monotonic() - asked_s < _ASLEEP_VALID_S else frozenset()

    def run(self) -> None:
        attempt = self._service.attempt
        while True:
            has_failed = not attempt(self._hold)
            attempt(self._read_pause)
            while self.requeues:
                attempt(partial(self._requeue, self.requeues.popleft()))
            has_failed |= not attempt(self._find_asleep)
            time.sleep(_ASK_S if has_failed else 0.5)

    def _read_pause(self) -> None:
        config = self._service.config
        self.is_paused = config.dimmer.requeue_flexible and pause_of(config, "dimmer", time.time()) is not None

    def _find_asleep(self) -> bool:
        now_s = time.monotonic()
        if self.has_silent_nodes and now_s - self._asleep[0] >= _ASK_S:
            self._asleep = now_s, self._service.config.slurm.client().powered_down()
        return True

    def _hold(self) -> bool:
        wanted, slurm, now_s = self.nodes_to_hold, self._service.config.slurm.client(), time.monotonic()
        if wanted is None:
            self._held = None
            return True
        # Until slurmctld has saved a change, a crash can undo it.
        is_saved = self._renewed_s - self._changed_s >= SLURM_SAVES_S
        every_s = _RENEW_S if is_saved else _ASK_S  # Even with no node to hold: a standby may have held some.
        if wanted == self._held and now_s - self._renewed_s < every_s:
            return True
        before = reservations.nodes_of(slurm, POWER_HOLD)
        # Slurm refuses the whole list for one node that it does not know.
        after = wanted.intersection(slurm.node_states()) if wanted else wanted
        if after:
            reservations.hold_nodes(slurm, POWER_HOLD, after, _HOLD_MINUTES)
        elif before:
            reservations.delete(slurm, POWER_HOLD)
        self._held, self._renewed_s = wanted, now_s
        if after != before:
            self._changed_s = time.monotonic()
        if added := hostlist.fold(after - before):
            summary = f"no new job starts on {added} until there is power for it (reservation {POWER_HOLD})"
            self._service.record(Event(kind="hold", summary=summary, details={"nodes": added}))
        if freed := hostlist.fold(before - after):
            self._service.record(Event(kind="unhold", summary=f"jobs may start on {freed}", details={"nodes": freed}))
        return True

    def _requeue(self, requeue: Requeue) -> None:
        slurm, job_id = self._service.config.slurm.client(may_use_pyslurm=True), requeue.job_id
        job = slurm.jobs([job_id]).get(job_id)
        self._read_pause()  # A slow slurmctld may have kept this waiting since before a pause.
        if self.is_paused or not job or job.state not in HOLDS_NODES:
            return
        why = f"{requeue.device} is over its budget with every cap as low as it may go"
        now_s = time.monotonic()
        self._requeued = [(other, at_s) for other, at_s in self._requeued if now_s - at_s < _DAY_S]
        times = sum(other == job_id for other, _ in self._requeued)
        try:
            if not job.can_requeue:
                raise SlurmError("it was submitted with --no-requeue, or is not a batch job")
            if times >= self._service.config.watchdog.max_requeues:
                raise SlurmError(f"dimmerd has requeued it {times} times in a day, which is [watchdog] max_requeues")
            slurm.requeue(job)
        except SlurmError as error:
            summary = f"{why}, but flexible job {job.id} cannot be requeued: {error}"
            self._service.record(Event(kind="requeue_failed", job_id=job_id, summary=summary))
        else:
            self._requeued.append((job_id, now_s))
            details = {"device": requeue.device, "attempt": job.attempt, "cause": f"no power on {requeue.device}"}
            summary = f"flexible job {job.id} requeued: {why}"
            self._service.record(Event(kind="requeue", job_id=job_id, summary=summary, details=details))
