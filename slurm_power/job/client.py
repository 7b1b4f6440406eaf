"""The wrapper's requests to the recorder and the watchdog. Any of them may go unanswered, and the job goes on."""

import random
import threading
import time
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slurm_power.config.load import load_contact
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import RunSummary
from slurm_power.job.environment import JobEnvironment
from slurm_power.job.log import log
from slurm_power.slurm.own_job import JobState, OwnJob
from slurm_power.wire.messages import (
    FailureRateQuery,
    JobQuery,
    JobStateQuery,
    RequeueRequest,
    RestartRequest,
    RpcRequest,
)
from slurm_power.wire.rpc import BusyError, ask
from slurm_power.wire.tokens import CredentialError

_AGENT_REPORT_DELAY_S = 6.0  # from an attempt's start until a busy node has reported it to the recorder
_END_TIMEOUT_S = 2.0  # for all the requests at an attempt's end
_MIN_RELAY_TIMEOUT_S = 1.0
_MAX_RETRY_DELAY_S = 2.0

_log_once = cache(log)


class RelayedState(NamedTuple):
    state: JobState
    read_s: float  # when the daemon began to ask Slurm, on our monotonic clock
    ended_jobs: list[int]  # among the other jobs that it was asked about


def load_site_config(path: Path | None) -> Config | None:
    try:
        return load_contact(path)
    except SlurmPowerError as error:
        if path:  # Otherwise the site may just not run the daemons.
            _log_once(f"going on without the daemons: {error}")
        return None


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
        response = self._ask_recorder(FailureRateQuery())
        return float(response["failures_per_gpu_s"]) if response else None

    def job_report(self) -> dict[str, Any] | None:
        """What `slurm-power job --json` prints."""
        return self._ask_recorder(JobQuery(self._job.address))

    def record(self, summary: RunSummary) -> bool:
        """The recorder refuses a summary until a node has reported the attempt, so a very short one needs retries."""
        deadline_s = time.monotonic() + _AGENT_REPORT_DELAY_S - summary.seconds
        while self._ask_recorder(summary) is None:
            if time.monotonic() > deadline_s or self._ask_recorder(FailureRateQuery()) is None:  # The recorder is away.
                return False
            time.sleep(0.2)
        return True

    def report_end(
        self, summary: RunSummary, record_earlier: Callable[[], None], *, will_requeue: bool
    ) -> tuple[bool, dict[str, Any] | None, bool]:
        """Return whether the summary is recorded, the job's report, and whether the restart will come early."""
        is_recorded, _, report, restarts_early = _call_in_parallel(
            max(_END_TIMEOUT_S, _AGENT_REPORT_DELAY_S - summary.seconds),
            partial(self.record, summary),
            record_earlier,
            self.job_report,
            lambda: will_requeue and self._request_early_restart(),
        )
        return bool(is_recorded), report, bool(restarts_early)

    def job_state(self, since_s: float, timeout_s: float, other_jobs: Collection[int]) -> RelayedState | None:
        """The job's state, as a daemon has read it from Slurm at `since_s` or later."""

        def query() -> JobStateQuery:
            return JobStateQuery(self._job_id, self._env.attempt, time.monotonic() - since_s, tuple(other_jobs))

        if not (response := self._ask_relays(query, timeout_s)):
            return None
        read_s = max(since_s, time.monotonic() - response["age_s"])
        return RelayedState(msgspec.convert(response["standing"], JobState), read_s, response["ended"])

    def requeue(self, timeout_s: float, is_cancelled: Callable[[], bool]) -> bool | None:
        """Have a daemon requeue the job. False if this attempt was over already, and None if no daemon answers."""
        response = self._ask_relays(partial(RequeueRequest, self._job_id, self._env.attempt), timeout_s, is_cancelled)
        return bool(response["is_done"]) if response else None

    def _request_early_restart(self) -> bool:
        """Slurm makes a requeued job wait two minutes. The watchdog outlives the job, so it can cut that short."""
        if not self._config:
            return False
        request, controller = RestartRequest(job_id=self._job_id, attempt=self._env.attempt), self._config.controller
        responses = (self._ask(host, controller.control_port, request) for host in controller.hosts)
        return any(response is not None and not response.get("is_standby") for response in responses)

    def _ask(self, host: str, port: int, request: RpcRequest, *, may_wait: bool = True) -> dict[str, Any] | None:
        """None is a failure. A busy daemon is asked again, or without `may_wait` gives {}, which means "not yet"."""
        while self._config:
            try:
                return ask("the daemon", [host], port, self._config, request)
            except BusyError:
                if not may_wait:
                    return {}
                time.sleep(random.uniform(0.1, _MAX_RETRY_DELAY_S))
            except CredentialError as error:
                _log_once(f"going on without the daemons: {str(error).splitlines()[0]}")
                break
            except SlurmPowerError:
                break
        return None

    def _ask_recorder(self, request: RpcRequest) -> dict[str, Any] | None:
        if not (self._config and self._env.has_gpus):  # It knows only jobs with GPUs.
            return None
        return self._ask(self._config.controller.hosts[0], self._config.controller.query_port, request)

    def _ask_relays(
        self, make_request: Callable[[], RpcRequest], timeout_s: float, is_cancelled: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """Repeat the request until a daemon has the answer. One that fails is tried last from then on."""
        began_s, relays = time.monotonic(), list(self._relays)
        while relays and (waited_s := time.monotonic() - began_s) < timeout_s:
            # A frozen daemon still takes connections, so each try has its own timeout.
            ask_first = partial(self._ask, *relays[0], make_request(), may_wait=False)
            response: dict[str, Any] | None = _call_in_parallel(max(_MIN_RELAY_TIMEOUT_S, timeout_s / 3), ask_first)[0]
            if response:
                return response
            if response is None:
                failed = relays.pop(0)
                self._relays = [*(relay for relay in self._relays if relay != failed), failed]
            else:
                time.sleep(min(0.1 + waited_s / 2, _MAX_RETRY_DELAY_S) * random.uniform(0.7, 1))
            if is_cancelled():
                break
        return None
