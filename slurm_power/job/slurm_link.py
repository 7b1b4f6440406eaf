"""The wrapper's requests to Slurm and to our daemons. Any of them may go unanswered, and the job goes on.

It reads the job's state and requeues the job through a daemon if one answers, and else directly.
Direct requests are rationed. slurmctld's `rl_enable` gives a user two requests a second, for all their jobs and their
own commands together, so the jobs of a user who has many spread their requests over time.
"""

import contextlib
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from slurm_power.config.load import load_contact
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import RunSummary
from slurm_power.job.environment import JobEnvironment, RunOptions, log
from slurm_power.job.folder import RunFolder, list_names
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.own_job import JobState, OwnJob
from slurm_power.slurm.records import SlurmError
from slurm_power.wire import messages
from slurm_power.wire.rpc import BusyError, ask
from slurm_power.wire.tokens import CredentialError

_AGENT_REPORT_DELAY_S = 6.0  # from an attempt's start until a busy node has reported it to the recorder
_END_TIMEOUT_S = 2.0  # for all the requests at an attempt's end
_MIN_RELAY_TIMEOUT_S = 1.0
_MAX_BUSY_DELAY_S = 2.0

Response = dict[str, Any] | None  # None if there was none
_log_once = cache(log)
POLL_TIMEOUT_S = 45.0
_COMMAND_TIMEOUT_S = 20.0
_RELAY_SHARE = 0.6  # of a poll's timeout; the rest is for asking Slurm directly
_FEW_JOBS_RELAY_TIMEOUT_S = 6.0  # A restart may be waiting for us, and a user with few jobs has requests to spare.
_MAX_AGE_S = 30.0  # of a daemon's reading, for a regular poll
# The slower slurmctld answers, the less often it is asked, but at least once in this many intervals.
_BACKOFF_FACTOR, _MAX_BACKOFF_INTERVALS = 20, 10
_QUICK_FAILURE_S = 5.0
_FEW_JOBS = 10
# Each further job of the user adds this to the time over which their jobs spread a poll or a requeue.
_DIRECT_SPREAD_S = 8.0  # Four requests then take a quarter of the user's allowance.
_RELAYED_SPREAD_S = 0.1
_REQUESTS_BEFORE_REQUEUE = 3  # that may lie between the deadline and the requeue
# How long a state can be trusted. Slurm starts no other attempt this soon, unless it or an agent has stopped us.
_TRUST_S = 120.0
_TIME_LIMIT_LAG_S = 60.0  # Slurm looks at time limits every 30 s.
_REQUEUE_TRIES = 3  # if the error is not transient
_REQUEUE_TIMEOUT_S, _MAX_RETRY_DELAY_S = 3600.0, 5.0
_TRANSIENT = re.compile(r"(?i)no answer|unable to contact|timed out|zero bytes|communication|standby|temporarily")


class RelayedState(NamedTuple):
    state: JobState
    read_s: float  # when the daemon began to ask Slurm, on our monotonic clock
    ended_jobs: list[int]  # among the other jobs that it was asked about


def _call_in_parallel(timeout_s: float, *calls: Callable[[], Any]) -> list[Any]:
    """Return each call's result, or None for one that has not returned in time."""
    results: list[Any] = [None] * len(calls)

    def call(index: int) -> None:
        results[index] = calls[index]()

    threads = [threading.Thread(target=call, args=(index,), daemon=True) for index in range(len(calls))]
    deadline_s = time.monotonic() + timeout_s
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline_s - time.monotonic()))
    return list(results)


class DaemonClient:
    """Without a config, it sends nothing and gets no answer."""

    def __init__(self, config: Config | None, job: OwnJob, env: JobEnvironment) -> None:
        self._config, self._job, self._env, self._job_id = config, job, env, env.job_id or 0
        self._relays: list[tuple[str, int]] = []  # the daemons that speak to Slurm for us, in the order to try
        if config:
            # The recorder comes first, since the watchdog may be busy with a recovery.
            self._relays.append((config.controller.hosts[0], config.controller.query_port))
            self._relays += [(host, config.controller.control_port) for host in config.controller.hosts]

    def failures_per_gpu_s(self) -> float | None:
        response = self._ask_recorder(messages.FailureRateQuery())
        return float(response["failures_per_gpu_s"]) if response else None

    def job_report(self) -> Response:
        """What `slurm-power job --json` prints."""
        return self._ask_recorder(messages.JobQuery(self._job.address))

    def record(self, summary: RunSummary) -> bool:
        """The recorder refuses a summary until a node has reported the attempt, so a very short one needs retries."""
        deadline_s = time.monotonic() + _AGENT_REPORT_DELAY_S - summary.seconds
        while self._ask_recorder(summary) is None:
            if (
                time.monotonic() > deadline_s or self._ask_recorder(messages.FailureRateQuery()) is None
            ):  # The recorder is away.
                return False
            time.sleep(0.2)
        return True

    def report_end(
        self, summary: RunSummary, record_earlier: Callable[[], None], *, will_requeue: bool
    ) -> tuple[bool, Response, bool]:
        """Return whether the summary is recorded, the job's report, and whether the restart will come early."""
        is_recorded, _, report, restarts_early = _call_in_parallel(
            max(_END_TIMEOUT_S, _AGENT_REPORT_DELAY_S - summary.seconds),
            partial(self.record, summary),
            record_earlier,
            self.job_report,
            lambda: will_requeue and self._request_early_restart(),
        )
        return bool(is_recorded), report, bool(restarts_early)

    def job_state(self, since_s: float, timeout_s: float, others: Collection[int]) -> RelayedState | None:
        """The job's state, as a daemon has read it from Slurm at `since_s` or later."""

        def query() -> messages.JobStateQuery:
            return messages.JobStateQuery(self._job_id, self._env.attempt, time.monotonic() - since_s, tuple(others))

        if not (response := self._ask_relays(query, timeout_s, lambda: False)):
            return None
        read_s = max(since_s, time.monotonic() - response["age_s"])
        return RelayedState(msgspec.convert(response["standing"], JobState), read_s, response["ended"])

    def requeue(self, timeout_s: float, is_cancelled: Callable[[], bool]) -> bool | None:
        """Have a daemon requeue the job. False if this attempt was over already, and None if no daemon answers."""
        request = messages.RequeueRequest(self._job_id, self._env.attempt)
        response = self._ask_relays(lambda: request, timeout_s, is_cancelled)
        return bool(response["is_done"]) if response else None

    def _request_early_restart(self) -> bool:
        """Slurm makes a requeued job wait two minutes. The watchdog outlives the job, so it can cut that short."""
        if not self._config:
            return False
        request = messages.RestartRequest(job_id=self._job_id, attempt=self._env.attempt)
        controller = self._config.controller
        responses = (self._ask(host, controller.control_port, request) for host in controller.hosts)
        return any(response is not None and not response.get("is_standby") for response in responses)

    def _ask(self, host: str, port: int, request: messages.RpcRequest, *, may_wait: bool = True) -> Response:
        """None is a failure. A busy daemon is asked again, or without `may_wait` gives {}, which means "not yet"."""
        while self._config:
            try:
                return ask("the daemon", [host], port, self._config, request)
            except BusyError:
                if not may_wait:
                    return {}
                time.sleep(random.uniform(0.1, _MAX_BUSY_DELAY_S))
            except CredentialError as error:
                _log_once(f"going on without the daemons: {str(error).splitlines()[0]}")
                break
            except SlurmPowerError:
                break
        return None

    def _ask_recorder(self, request: messages.RpcRequest) -> Response:
        if not (self._config and self._env.has_gpus):  # It knows only jobs with GPUs.
            return None
        return self._ask(self._config.controller.hosts[0], self._config.controller.query_port, request)

    def _ask_relays(
        self, make_request: Callable[[], messages.RpcRequest], timeout_s: float, is_cancelled: Callable[[], bool]
    ) -> Response:
        """Repeat the request until a daemon has the answer. One that fails is tried last from then on."""
        began_s, relays = time.monotonic(), list(self._relays)
        while relays and (waited_s := time.monotonic() - began_s) < timeout_s:
            # A frozen daemon still takes connections, so each try has its own timeout.
            ask_first = partial(self._ask, *relays[0], make_request(), may_wait=False)
            response: Response = _call_in_parallel(max(_MIN_RELAY_TIMEOUT_S, timeout_s / 3), ask_first)[0]
            if response:
                return response
            if response is None:
                failed = relays.pop(0)
                self._relays = [*(relay for relay in self._relays if relay != failed), failed]
            else:
                time.sleep(min(0.1 + waited_s / 2, _MAX_BUSY_DELAY_S) * random.uniform(0.7, 1))
            if is_cancelled():
                break
        return None


def _state_from_environment() -> JobState | None:
    """Slurm 23.02 and later give a job its start and end times."""
    start, end = os.environ.get("SLURM_JOB_START_TIME", ""), os.environ.get("SLURM_JOB_END_TIME", "")
    if start.isdecimal() and end.isdecimal() and int(end) > max(int(start), time.time()):
        return JobState(started_at=int(start), ends_at=int(end))
    return None


@dataclass
class SlurmLink:
    """Each poll has its own thread, so a slow response delays nothing and is still used when it comes."""

    daemons: DaemonClient
    job: OwnJob
    env: JobEnvironment
    interval_s: float
    folder: RunFolder | None = None
    signals_step: bool = False  # A stop then runs scancel, which costs the user's requests even if a daemon answers.

    def __post_init__(self) -> None:
        self.state = _state_from_environment()  # The last state stands while Slurm gives none.
        self.read_s = self._poll_due_s = self._relayed_s = -math.inf
        self._began_s = self._jobs_counted_s = time.monotonic()
        self._slot = random.random()  # from 0 to 1: when this job's turn comes among its user's
        self._user_jobs = self.env.array_size
        self._latency_s = 0.0
        self._has_warned = self._is_rate_limited = False
        self._regular_poll: threading.Thread | None = None

    @property
    def lead_s(self) -> float:
        """How much earlier than usual to stop for the time limit, so that the requeue gets through."""
        is_direct = self.signals_step or time.monotonic() - self._relayed_s >= 3 * self.interval_s
        spread_s = _DIRECT_SPREAD_S if self._is_rate_limited and is_direct else _RELAYED_SPREAD_S
        latency_s = self._latency_s if self._latency_s > 1 else 0
        return self._slot * self._further_jobs * spread_s + _REQUESTS_BEFORE_REQUEUE * latency_s

    def poll_if_due(self) -> None:
        """Begin a regular poll in the background."""
        if time.monotonic() >= self._poll_due_s and not (self._regular_poll and self._regular_poll.is_alive()):
            self._regular_poll = threading.Thread(target=self._poll_regularly, daemon=True)
            self._regular_poll.start()

    def poll(self, *, is_planned: bool = False) -> JobState | None:
        """Read the state now, and return the latest that is known."""
        timeout_s = self._timeout_s(0.2)
        self.begin_poll(timeout_s, is_planned=is_planned).join(timeout_s)
        return self.state

    def begin_poll(self, timeout_s: float, *, is_planned: bool = False) -> threading.Thread:
        """At a planned stop, the nodes' states do not matter, and a recent state will do if requests are scarce."""
        began_s = time.monotonic()

        def read() -> None:
            relay_timeout_s = _RELAY_SHARE * timeout_s
            if not self._further_jobs:
                relay_timeout_s = min(relay_timeout_s, _FEW_JOBS_RELAY_TIMEOUT_S)
            if self._ask_daemon(began_s, relay_timeout_s):
                return
            are_requests_scarce = self._is_rate_limited and self._further_jobs > 0
            if not (is_planned and are_requests_scarce and began_s - self.read_s < _TRUST_S):
                self._ask_slurm(with_nodes=not is_planned)

        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        return thread

    def ended_jobs(self, job_ids: Collection[int]) -> list[int]:
        """Those of the user's other jobs that Slurm is sure have ended."""
        if relayed := self._ask_daemon(time.monotonic() - _MAX_AGE_S, POLL_TIMEOUT_S, job_ids):
            return relayed.ended_jobs
        # Where many jobs share a folder, a few of them are enough to tidy it.
        if self._is_rate_limited and random.random() * (self._count_job_folders() - len(job_ids)) >= _FEW_JOBS / 2:
            return []
        try:
            return self.job.has_ended(job_ids)
        except SlurmError:
            return []

    def requeue(self, is_ending: Callable[[], bool], has_finished: Callable[[], bool] = lambda: False) -> bool | None:
        """Try until Slurm accepts or refuses, or `is_ending` shows that its signal has come.

        Return False if this attempt was over already, and None if the command finished while Slurm gave no answer.
        After a try with no answer, an attempt that is over counts as requeued by that try.
        """
        tries, give_up_s = 0, time.monotonic() + _REQUEUE_TIMEOUT_S
        while True:
            is_done = self.daemons.requeue(self._timeout_s(0.5), is_ending)
            if is_done is not None or is_ending():
                return is_done is not False or tries > 0
            tries += 1
            try:
                return self._requeue_directly() or tries > 1
            except SlurmError as error:
                if time.monotonic() > give_up_s or (tries >= _REQUEUE_TRIES and not _TRANSIENT.search(str(error))):
                    raise
            time.sleep(min(0.2 * tries, _MAX_RETRY_DELAY_S))
            if has_finished():
                return None

    def _requeue_directly(self) -> bool:
        """An old run on a lost node could requeue a later attempt, so it takes a recent state.

        Right at the time limit, that is a smaller risk than timing out.
        """
        if time.monotonic() - self.read_s > _TRUST_S:
            self.poll(is_planned=True)
        if self.state and not self.state.is_running:
            return False
        if time.monotonic() - self.read_s > _TRUST_S and abs(self._time_left_s()) > _TIME_LIMIT_LAG_S:
            raise SlurmError("there is no answer to whether this attempt still runs")
        self.job.requeue()
        return True

    @property
    def _further_jobs(self) -> int:
        return max(0, self._user_jobs - _FEW_JOBS)

    def _count_job_folders(self) -> int:
        return len(list_names(self.folder.path.parents[1])) if self.folder else 0

    def _time_left_s(self) -> float:
        return self.state.ends_at - time.time() if self.state and self.state.ends_at else math.inf

    def _timeout_s(self, share: float) -> float:
        """At most that share of the time that the job has left."""
        left_s = self._time_left_s()
        return min(POLL_TIMEOUT_S, max(2, share * left_s)) if left_s > -_TIME_LIMIT_LAG_S else POLL_TIMEOUT_S

    def _poll_regularly(self) -> None:
        began_s = time.monotonic()
        since_s = began_s - min(self.interval_s / 2, _MAX_AGE_S)
        if not self._ask_daemon(since_s, POLL_TIMEOUT_S) and self._is_our_turn():
            self._ask_slurm(with_nodes=True, uid=self.env.uid)
        interval_s = self.interval_s * random.uniform(0.8, 1)  # so that an array's tasks drift apart
        if self._relayed_s >= began_s:
            self._poll_due_s = self.read_s + interval_s
            return
        if self.read_s >= began_s:
            interval_s = max(interval_s, min(_BACKOFF_FACTOR * self._latency_s, _MAX_BACKOFF_INTERVALS * interval_s))
        self._poll_due_s = time.monotonic() + interval_s

    def _is_our_turn(self) -> bool:
        if not self._is_rate_limited:
            return True
        waited_s = time.monotonic() - self._jobs_counted_s
        if self.read_s > -math.inf:
            # After a daemon's last response, all of a user's jobs would otherwise ask in the same minute.
            share = self._slot if self._jobs_counted_s <= self._relayed_s else 1
            return waited_s >= share * self._further_jobs * _DIRECT_SPREAD_S
        # Slurm has not counted the user's jobs yet, so this is a guess.
        self._user_jobs = max(self.env.array_size, self._count_job_folders())
        return not self.state or waited_s >= self._slot * (self._further_jobs * _DIRECT_SPREAD_S + self.interval_s)

    def _ask_daemon(self, since_s: float, timeout_s: float, other_jobs: Collection[int] = ()) -> RelayedState | None:
        began_s = time.monotonic()
        # A reading from before our start may not have this attempt.
        relayed = self.daemons.job_state(max(since_s, self._began_s), timeout_s, other_jobs)
        if relayed:
            self._update(relayed.state, relayed.read_s, began_s)
            self._relayed_s = time.monotonic()
        if self.signals_step or not relayed:
            with contextlib.suppress(SlurmError):
                self._is_rate_limited = self.job.is_rate_limited()
        return relayed

    def _ask_slurm(self, *, with_nodes: bool, uid: int | None = None, may_retry: bool = True) -> None:
        began_s = time.monotonic()
        try:
            state = self.job.state(with_nodes=with_nodes, uid=uid)
        except SlurmError as error:
            if may_retry and time.monotonic() - began_s < _QUICK_FAILURE_S:  # A signal to the job ends our squeue too.
                self._ask_slurm(with_nodes=with_nodes, uid=uid, may_retry=False)
                return
            self._latency_s = time.monotonic() - began_s
            if not self._has_warned:
                log(f"cannot ask Slurm about this job, and may miss a drain or a change of its time limit: {error}")
            self._has_warned = True
            return
        if self.state and not with_nodes:
            state = replace(state, drained=self.state.drained, down=self.state.down)
        self._update(state, began_s, began_s)

    def _update(self, state: JobState, read_s: float, began_s: float) -> None:
        self._latency_s = time.monotonic() - began_s
        if state.user_jobs:
            self._user_jobs, self._jobs_counted_s = state.user_jobs, time.monotonic()
        if read_s >= self.read_s:
            self.state, self.read_s = state, read_s
            self.job.learn_label(state)


def connect(env: JobEnvironment, options: RunOptions, folder: RunFolder | None = None) -> SlurmLink:
    try:
        config = load_contact(options.config)
        slurm = Slurm(config.slurm.conf, config.slurm.bin, _COMMAND_TIMEOUT_S)
    except SlurmPowerError as error:
        config, slurm = None, Slurm(timeout_s=_COMMAND_TIMEOUT_S)
        if options.config:  # Otherwise the site may just not run the daemons.
            _log_once(f"going on without the daemons: {error}")
    job, signals_step = OwnJob(slurm, env.job_id or 0, env.label, env.attempt), bool(options.signal) and env.tasks > 1
    return SlurmLink(DaemonClient(config, job, env), job, env, options.poll_every_s, folder, signals_step)
