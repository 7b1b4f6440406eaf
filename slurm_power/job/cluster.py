"""The wrapper's questions to our daemons. Each may go unanswered, and the job goes on."""

import random
import threading
import time
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from slurm_power.config.load import load_contact
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import RunSummary
from slurm_power.job.contact import NODES_REPORT_S, Contact, Relayed
from slurm_power.job.environment import JobEnvironment
from slurm_power.job.log import say
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.job_state import JobState
from slurm_power.slurm.own_job import OwnJob
from slurm_power.wire.messages import JobQuery, JobStateQuery, Question, RateQuery, RequeueRequest, RestartRequest
from slurm_power.wire.rpc import BusyError, ask
from slurm_power.wire.tokens import CredentialError

_SLURM_TIMEOUT_S = 20.0
_LEAST_ANSWER_S = 1.0
_MAX_PAUSE_S = 2.0


_say_once = cache(say)


def _load(config_path: Path | None) -> Config | None:
    try:
        return load_contact(config_path)
    except SlurmPowerError as error:
        if config_path:  # Otherwise the site may just not run the suite.
            _say_once(f"going on without the daemons: {error}")
        return None


def _within(seconds: float, question: Callable[[], dict[str, Any] | None]) -> dict[str, Any] | None:
    answers: list[dict[str, Any] | None] = [None]
    thread = threading.Thread(target=lambda: answers.append(question()), daemon=True)
    thread.start()
    thread.join(seconds)
    return answers[-1]


class ClusterContact(Contact):
    job: OwnJob

    def __init__(self, place: JobEnvironment, job_id: int, config_path: Path | None) -> None:
        self._place, self._job_id, self._config = place, job_id, _load(config_path)
        self._relays: list[tuple[str, int]] = []
        slurm = Slurm(timeout_s=_SLURM_TIMEOUT_S)
        if self._config:
            slurm = Slurm(self._config.slurm.conf, self._config.slurm.bin, _SLURM_TIMEOUT_S)
            # The recorder first, since the watchdog may have a recovery to see to.
            hosts, controller = self._config.controller.hosts, self._config.controller
            self._relays = [(hosts[0], controller.query_port), *((host, controller.control_port) for host in hosts)]
        self.job = OwnJob(slurm, job_id, place.label, place.attempt)

    def _ask(self, host: str, port: int, question: Question, *, may_wait: bool = True) -> dict[str, Any] | None:
        """A busy daemon is asked again, or counts as one whose answer is not ready."""
        while self._config:
            try:
                return ask("the daemon", [host], port, self._config, question)
            except BusyError:
                if not may_wait:
                    return {}
                time.sleep(random.uniform(0.1, _MAX_PAUSE_S))
            except CredentialError as error:
                _say_once(f"going on without the daemons: {str(error).splitlines()[0]}")
                break
            except SlurmPowerError:
                break
        return None

    def _ask_recorder(self, question: Question) -> dict[str, Any] | None:
        if not (self._config and self._place.has_gpus):  # It knows only jobs with GPUs.
            return None
        return self._ask(self._config.controller.hosts[0], self._config.controller.query_port, question)

    def failures_per_gpu_s(self) -> float:
        answer = self._ask_recorder(RateQuery())
        return float(answer["failures_per_gpu_s"]) if answer else super().failures_per_gpu_s()

    def job_report(self) -> dict[str, Any] | None:
        return self._ask_recorder(JobQuery(self.job.address))

    def _relay(
        self, question: Callable[[], Question], patience_s: float, is_called_off: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """Repeat it until a daemon has the answer. One that fails is tried last from then on."""
        began_s, relays = time.monotonic(), list(self._relays)
        while relays and (waited_s := time.monotonic() - began_s) < patience_s:
            # A frozen daemon still takes connections.
            put = partial(self._ask, *relays[0], question(), may_wait=False)
            answer = _within(max(_LEAST_ANSWER_S, patience_s / 3), put)
            if answer:
                return answer
            if answer is None:
                failed = relays.pop(0)
                self._relays = [*(relay for relay in self._relays if relay != failed), failed]
            else:
                time.sleep(min(0.1 + waited_s / 2, _MAX_PAUSE_S) * random.uniform(0.7, 1))
            if is_called_off():
                break
        return None

    def relayed_standing(self, since_s: float, patience_s: float, others: Collection[int]) -> Relayed | None:
        def query() -> JobStateQuery:
            return JobStateQuery(self._job_id, self._place.attempt, time.monotonic() - since_s, tuple(others))

        if not (answer := self._relay(query, patience_s)):
            return None
        read_s = max(since_s, time.monotonic() - answer["age_s"])
        return Relayed(msgspec.convert(answer["standing"], JobState), read_s, answer["ended"])

    def relay_requeue(self, patience_s: float, is_called_off: Callable[[], bool]) -> bool | None:
        order = RequeueRequest(self._job_id, self._place.attempt)
        answer = self._relay(lambda: order, patience_s, is_called_off)
        return bool(answer["is_done"]) if answer else None

    def record(self, summary: RunSummary) -> bool:
        """The recorder refuses it until a node has reported the attempt, which may be after a very short one ends."""
        deadline_s = time.monotonic() + NODES_REPORT_S - summary.seconds
        while self._ask_recorder(summary) is None:
            if time.monotonic() > deadline_s or self._ask_recorder(RateQuery()) is None:
                return False
            time.sleep(0.2)
        return True

    def hasten_restart(self) -> bool:
        if not self._config:
            return False
        request, controller = RestartRequest(job_id=self._job_id, attempt=self._place.attempt), self._config.controller
        answers = (self._ask(host, controller.control_port, request) for host in controller.hosts)
        return any(answer is not None and not answer.get("is_standby") for answer in answers)
