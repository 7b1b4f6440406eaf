"""Suspends this node's jobs when it is cut off, so that the watchdog can restart them elsewhere with no fence.

The watchdog gives each node a few peers. `IsolationGuard` promises, in the heartbeat, to suspend the jobs if it can
reach neither the watchdog's host nor most of those. `PeerProber` is the other side: it tells the watchdog whether it
can reach a silent node that has this one for a peer. wire/isolation.py has the times that both rely on.
"""

import contextlib
import math
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from slurm_power.agent.health.heartbeat import HeartbeatSender
from slurm_power.agent.steps import NodeSteps, ProcessTable, Step, is_frozen, kill_stepd, proc_text
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.slurmd import REACHED, probe, probe_first
from slurm_power.wire.isolation import ARMED_S, EVIDENCE_S, PROBE_EVERY_S, PROBE_TIMEOUT_S, PROMISED_S, ROUNDS, SPAN_S
from slurm_power.wire.messages import Endpoint, IsolationPromise

# slurmd reports a failed launch if a slurmstepd dies as it starts, so a younger one is left to go on.
_STARTING_S = 2.0
# Each pass finds what was forked during the last.
_PASSES = 10


class _Stopped(Struct):
    is_active: bool = False
    job_ids: set[int] = set()
    started_s: dict[int, float] = {}  # by pid, parents first: the time since boot that tells it from a later process


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on, or none if the process has gone."""
    return proc_text(pid, "stat").rpartition(")")[2].split()


def _started_s(pid: int) -> float | None:
    return int(fields[19]) / os.sysconf("SC_CLK_TCK") if (fields := _status(pid)) else None


def is_starting(step: Step) -> bool:
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (_started_s(step.stepd.pid) or 0) < _STARTING_S


def _signal_all(pids: Iterable[int], number: int) -> None:
    """A process that we may not signal is skipped, so that the rest still get the signal."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Suspension:
    """Stops, continues and kills the jobs' processes, and remembers which it has stopped. Any thread may call it.

    It uses signals and not the cgroup freezer, which Slurm's own suspend uses, and which not every site has.
    """

    def __init__(self, run_dir: Path, steps: NodeSteps, record: Callable[[Event], None]) -> None:
        self.lock = threading.RLock()
        self.steps = steps
        self._record = record
        self._file = StateFile(run_dir / "suspended.json", _Stopped, _Stopped, durable=False)
        self._state = self._file.load_or_last_saved()
        self._is_closed = False

    @property
    def is_active(self) -> bool:
        return self._state.is_active

    def suspend(self) -> None:
        """Call it again for what starts later. slurmstepd is stopped too, so that it reports nothing of an old run."""
        with self.lock:
            if self._is_closed:
                return
            state, had_jobs = self._state, bool(self._state.job_ids)
            state.is_active, steps = True, self.steps.steps()
            state.job_ids |= {step.job_id for step in steps}
            self._stop(steps)
            if steps and not had_jobs:
                self._record_event("suspended", "it can reach neither the watchdog's host nor its peers", state.job_ids)

    def _stop(self, steps: Collection[Step]) -> list[int]:
        """Return the steps' processes. Any that Slurm or its user has stopped is not ours to continue."""
        ours = self._state.started_s
        for _ in range(_PASSES):
            table = ProcessTable()
            pids = [pid for step in steps for pid in table.pids_of(step)]
            stepds = [step.stepd.pid for step in steps if step.stepd.is_running() and not is_starting(step)]
            not_stopped = [pid for pid in (*stepds, *pids) if _status(pid)[:1] != ["T"]]
            running = {pid: at_s for pid in not_stopped if (at_s := _started_s(pid))}
            is_new = not running.items() <= ours.items()
            ours |= running
            self._file.save(self._state)  # first, so that a later agent can continue them
            _signal_all(running, signal.SIGSTOP)
            if not is_new:
                break
        return pids

    def _continue(self, pids: Iterable[int]) -> None:
        """Children first, so that no shell sees one stopped."""
        ours = self._state.started_s
        pids = [pid for pid in reversed(list(pids)) if pid in ours]
        _signal_all((pid for pid in pids if _started_s(pid) == ours[pid]), signal.SIGCONT)
        for pid in pids:
            ours.pop(pid, None)

    def kill(self, steps: Collection[Step]) -> None:
        """End these steps of one old run, with no chance for them to write or to report."""
        with self.lock:
            steps = [step for step in steps if step.stepd.is_running()]
            if self._is_closed or not steps:
                return
            pids = self._stop(steps)
            sruns = [pid for pid in pids if proc_text(pid, "comm") == "srun\n"]
            # A parent's death can continue its stopped children, and an srun that wakes cancels the new run's step.
            _signal_all([*reversed(sruns), *reversed(pids)], signal.SIGKILL)
            started = [step for step in steps if not is_starting(step)]
            stepds = [step.stepd.pid for step in started]
            if any(map(is_frozen, pids)):  # Only slurmstepd would thaw them, as Slurm aborts the job.
                self._continue(stepds)
            else:
                for step in started:
                    kill_stepd(step)
            for pid in (*pids, *stepds):
                self._state.started_s.pop(pid, None)
            self._file.save(self._state)

    def resume(self, why: str, ended: Collection[int] = ()) -> None:
        """`ended` are the jobs that were killed meanwhile."""
        with self.lock:
            if not (self._state.is_active or self._state.started_s):
                return
            self._continue(self._state.started_s)
            job_ids, self._state = self._state.job_ids, _Stopped()
            self._file.save(self._state)
            if job_ids:
                self._record_event("resumed", why, job_ids - set(ended))

    def close(self, why: str, ended: Collection[int] = ()) -> None:
        """Resume, and never suspend again."""
        with self.lock:
            self._is_closed = True
            self.resume(why, ended)

    def _record_event(self, verb: str, why: str, job_ids: Collection[int]) -> None:
        node, ids = self.steps.node, sorted(job_ids)
        jobs = ", ".join(f"job {job_id}" for job_id in ids) or "no job"
        summary = f"{node} has {verb} {jobs}, since {why}"
        kind = "jobs_suspended" if verb == "suspended" else "jobs_resumed"
        self._record(Event(kind=kind, summary=summary, node=node, details={"job_ids": ids}))


def resume_abandoned(run_dir: Path) -> None:
    """For an agent that was killed with jobs suspended, and will not start again."""
    Suspension(run_dir, NodeSteps(run_dir.name, run_dir), lambda _: None).close("its agent is gone")


_IDLE_S = 0.5
_RETRY_S = 30.0  # for a peer that could not be reached
_SAVE_EVERY_S = 30.0
_STALL_S = 2.0
_CAP_KILL = 1 << 5
_PROBES_AT_ONCE = 128
# With a longer gap between two probes of a silent node, it may have reached us in between.
_MAX_GAP_S = PROBE_TIMEOUT_S + 2 * PROBE_EVERY_S


class PromiseTargets(Struct, frozen=True):
    """The hosts that a promise is about. Each has one numeric address, since no name server is left in a cut."""

    watchdog: Endpoint
    peers: tuple[Endpoint, ...]

    @property
    def promise(self) -> IsolationPromise:
        return IsolationPromise(self.watchdog.name, tuple(peer.name for peer in self.peers))

    def are_lost(self, unreachable: Collection[Endpoint]) -> bool:
        return self.watchdog in unreachable and sum(peer in unreachable for peer in self.peers) >= self.promise.majority


class _SavedTargets(Struct):
    targets: list[PromiseTargets] = []
    armed_until_s: float = 0


def _reachable_at(endpoint: Endpoint) -> Endpoint | None:
    """The endpoint with an address that answers now, or None. So no firewall can make a peer look lost."""
    try:
        found = socket.getaddrinfo(endpoint.hosts[0], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    for address in (str(entry[4][0]) for entry in found):
        if probe(address, endpoint.port, PROBE_TIMEOUT_S, waits=False) in REACHED:
            return replace(endpoint, hosts=(address,))
    return None


def _unreachable(endpoints: Collection[Endpoint]) -> set[Endpoint]:
    """Any failure counts, since with its interface gone a host fails in many ways."""
    with ThreadPoolExecutor(len(endpoints)) as pool:
        answers = pool.map(lambda end: probe(end.hosts[0], end.port, PROBE_TIMEOUT_S, waits=False), endpoints)
        return {endpoint for endpoint, answer in zip(endpoints, answers, strict=True) if answer not in REACHED}


def _may_signal_users() -> bool:
    """An agent that is not root serves a Slurm that is not either, whose jobs are all its own user's."""
    found = re.search(r"(?m)^CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return os.geteuid() != 0 or bool(found and int(found[1], 16) & _CAP_KILL)


class IsolationGuard:
    """`arm`, `probe` and `keep_suspended` are each repeated by a thread, and return the time to sleep."""

    def __init__(
        self, daemon: Daemon, heartbeats: HeartbeatSender, suspension: Suspension, may_act: Callable[[], bool]
    ) -> None:
        self.may_act = may_act
        self.is_cut_off = suspension.is_active  # as the latest round found
        self.sequence = 1  # The watchdog has had a heartbeat since the last cut, once it has answered this.
        self._daemon = daemon
        self._heartbeats = heartbeats
        self._suspension = suspension
        self._file = StateFile(daemon.run_dir / "peers.json", _SavedTargets, _SavedTargets, durable=False)
        saved = self._file.load_or_last_saved()
        # The last is the newest. The others stay in force until the watchdog has seen that one.
        self._targets, self._armed_until_s = saved.targets, saved.armed_until_s
        self._armed_ticket = 1
        self._offer: tuple[Endpoint, ...] = ()
        self._retry_s = self._saved_s = -math.inf
        self._is_host_lost = False
        self._lost_rounds = self._host_absences = self._stalls = 0
        self._awake = time.monotonic(), time.time()

    @property
    def absences(self) -> int:
        """A count that grows with each sign that this node has been away."""
        self._notice_stall()
        return self._heartbeats.absences + self._host_absences + self._stalls

    def arm(self) -> float:
        """Follow the watchdog's choice of peers."""
        heartbeats, reply, now_s = self._heartbeats, self._heartbeats.reply, time.monotonic()
        if not self.may_act():
            self._targets, self._offer = [], ()
        elif heartbeats.is_answered():
            self._armed_until_s = now_s + self._daemon.config.watchdog.silent_s + ARMED_S
            if reply.sequence >= self._armed_ticket:
                self._targets = self._targets[-1:]
            if reply.watchdog and ((reply.watchdog, *reply.peers) != self._offer or now_s >= self._retry_s):
                self._accept_offer(reply.watchdog, reply.peers)
        self._update_promise()
        if now_s - self._saved_s >= _SAVE_EVERY_S and heartbeats.is_answered():
            self._save()
        return _IDLE_S

    def _accept_offer(self, watchdog: Endpoint, peers: tuple[Endpoint, ...]) -> None:
        self._offer, self._retry_s = (watchdog, *peers), time.monotonic() + _RETRY_S
        usable = peers if peers and bool(self._daemon.attempt(self._check_can_suspend)) else ()
        with ThreadPoolExecutor(1 + len(usable)) as pool:
            host, *checked = pool.map(_reachable_at, (watchdog, *usable))
        if not host:
            return
        targets = PromiseTargets(host, tuple(filter(None, checked)))
        if len(targets.peers) == len(peers):
            self._retry_s = math.inf
        if self._targets[-1:] != [targets]:
            self._targets = [*self._targets, targets]
            self._save()
            self._update_promise()
            self._armed_ticket = self._heartbeats.new_ticket()

    def _check_can_suspend(self) -> bool:
        """A node that could not suspend its jobs, or not find out whether to resume them, must promise nothing."""
        if not _may_signal_users():
            raise SlurmPowerError("the agent lacks CAP_KILL to suspend jobs in a cut; run `slurm-power install` again")
        self._suspension.steps.find_spool(self._daemon.config.slurm.client())
        return True

    def _update_promise(self) -> None:
        heartbeats = self._heartbeats
        is_lasting = time.monotonic() - heartbeats.answered_s < PROMISED_S
        promise = self._targets[-1].promise if is_lasting and self._targets and self._targets[-1].peers else None
        if promise != heartbeats.promise:
            heartbeats.promise = promise
            heartbeats.send_now()

    def _save(self) -> None:
        self._saved_s = time.monotonic()
        self._file.save(_SavedTargets(self._targets, self._armed_until_s + _SAVE_EVERY_S))

    def probe(self) -> float:
        """The peers are not probed while the watchdog answers, or its host does."""
        began_s, targets = time.monotonic(), self._targets
        is_armed = began_s < self._armed_until_s or self._suspension.is_active
        unreachable: set[Endpoint] = set()
        if targets and not self._heartbeats.is_answered() and (is_armed or self._is_host_lost):
            endpoints = {each.watchdog for each in targets}
            if is_armed and self._is_host_lost:
                endpoints |= {peer for each in targets for peer in each.peers}
            unreachable = _unreachable(endpoints)
        was_host_lost = self._is_host_lost
        self._is_host_lost = any(each.watchdog in unreachable for each in targets)
        if was_host_lost and not self._is_host_lost:
            self._host_absences += 1
            self._retry_s = -math.inf  # It may be back under another address.
        if was_host_lost or not self._is_host_lost:  # Otherwise the peers have yet to be tried.
            self._note_round(is_lost=any(each.are_lost(unreachable) for each in targets))
        return max(0, began_s + PROBE_EVERY_S - time.monotonic()) if unreachable or was_host_lost else PROBE_EVERY_S

    def _note_round(self, *, is_lost: bool) -> None:
        self._lost_rounds = self._lost_rounds + 1 if is_lost else 0
        with self._suspension.lock:
            if is_lost and (self._lost_rounds >= ROUNDS or self._suspension.is_active) and self.may_act():
                self.is_cut_off, self.sequence = True, self._heartbeats.new_ticket()
                self._suspension.suspend()
            else:
                self.is_cut_off = False

    def _notice_stall(self) -> None:
        """Count a time in which this whole process did not run."""
        then_s, then = self._awake
        self._awake = time.monotonic(), time.time()
        # A virtual machine's monotonic clock may stand still in a pause, and its wall clock is set afterwards.
        if max(self._awake[0] - then_s, self._awake[1] - then) > _STALL_S:
            self._stalls += 1

    def keep_suspended(self) -> float:
        """Keep what starts meanwhile suspended too."""
        self._notice_stall()  # here too, since this thread never waits for Slurm
        with self._suspension.lock:
            if self._suspension.is_active and self.may_act():
                self._suspension.suspend()
            elif self._suspension.is_active:
                self._suspension.resume("the watchdog no longer enforces there")
        return _IDLE_S


class PeerProber:
    """One thread repeats `probe`, which returns the time to sleep."""

    def __init__(self, heartbeats: HeartbeatSender) -> None:
        self._heartbeats = heartbeats
        self._since_s: dict[str, float] = {}  # by key: since when every probe has found it unreachable
        self._probed_s = 0.0

    def probe(self) -> float:
        heartbeats, began_s = self._heartbeats, time.monotonic()
        # A watchdog that is busy with Slurm answers late, and must not break the span by that.
        suspects = heartbeats.reply.suspects if began_s - heartbeats.answered_s < EVIDENCE_S else {}
        # One that was reached once was up, perhaps with no agent to suspend anything. That stands for this silence.
        reached = {key for key in heartbeats.reply.suspects if heartbeats.unreachable.get(key) is False}
        asked = {key: suspect for key, suspect in suspects.items() if key not in reached}
        with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
            results = pool.map(lambda s: probe_first(s.hosts, s.port, PROBE_TIMEOUT_S, waits=False), asked.values())
            answers = dict(zip(asked, results, strict=True))
        known = self._since_s if began_s - self._probed_s < _MAX_GAP_S else {}
        self._since_s = {key: known.get(key, began_s) for key, answer in answers.items() if answer == "unreachable"}
        self._probed_s = began_s
        reports = {key: True for key, since_s in self._since_s.items() if began_s - since_s >= SPAN_S}
        reports |= dict.fromkeys(reached | {key for key, answer in answers.items() if answer in REACHED}, False)
        if reports != heartbeats.unreachable:
            heartbeats.unreachable = reports
            heartbeats.send_now()
        return max(0, began_s + PROBE_EVERY_S - time.monotonic()) if asked else _IDLE_S
