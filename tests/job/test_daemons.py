"""What the recorder and the watchdog do for the wrapper."""

import time
from contextlib import closing
from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from slurm_power.errors import SlurmPowerError
from slurm_power.history.records import DEFAULT_GPU_S_PER_FAILURE, Event, RunSummary, Usage
from slurm_power.history.store import Store
from slurm_power.recorder import queries
from slurm_power.slurm.records import Job, JobId
from slurm_power.watchdog.rpc import SelfRequeues
from slurm_power.wire.messages import RecorderRequest, RestartRequest, WireError, decode, encode
from slurm_power.wire.rpc import Caller

OWNER, OTHER = Caller(1000, "owner"), Caller(1001, "other")
BEGAN_AT = time.time() - 1000
SUMMARY = RunSummary(job_id=7, attempt=0, started_at=BEGAN_AT, seconds=60, ending="finished")


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "history.sqlite")) as store:
        store.add([Usage(job_id=7, attempt=0, node="n1", uid=1000, started_at=BEGAN_AT, seconds=900, gpus=["a", "b"])])
        yield store


@pytest.mark.parametrize(
    ("caller", "change", "words"),
    [
        (OTHER, {}, "no record that other ran job 7"),
        (OWNER, {"attempt": 1}, "no record"),
        (OWNER, {"seconds": 10**6}, "outside job 7"),
        (OWNER, {"started_at": 5}, "outside job 7"),
    ],
)
def test_a_summary_must_fit_its_senders_own_job(store, caller, change, words):
    with pytest.raises(SlurmPowerError, match=words):
        queries.WrapperRequests(store).accept(caller, replace(SUMMARY, **change))
    assert store.runs(7) == []


@pytest.mark.parametrize("change", [{"lost_s": float("nan")}, {"steps": -1}, {"ending": "x" * 99}, {"version": 2}])
def test_a_summary_holds_only_sound_numbers(change):
    with pytest.raises(WireError):
        decode(encode(replace(SUMMARY, **change)), RecorderRequest)


def test_the_first_summary_stands_until_it_is_old(store):
    for ending in ("hang", "lost"):
        queries.WrapperRequests(store).accept(OWNER, replace(SUMMARY, ending=ending))
    assert [run.ending for run in store.runs(7)] == ["hang"]
    store.forget_before(time.time())
    assert store.runs(7) == []


@pytest.mark.parametrize(("limit", "words"), [("MAX_PER_ATTEMPT", "wrap fewer"), ("MAX_PER_MINUTE", "in a minute")])
def test_summaries_are_limited(store, monkeypatch, limit, words):
    monkeypatch.setattr(queries, limit, 2)
    monkeypatch.setattr(queries.time, "monotonic", lambda: 0)
    recorded = queries.WrapperRequests(store)
    for later_s in (0, 1):
        recorded.accept(OWNER, replace(SUMMARY, started_at=BEGAN_AT + later_s))
    with pytest.raises(SlurmPowerError, match=words):
        recorded.accept(OWNER, replace(SUMMARY, started_at=BEGAN_AT + 2))


def test_the_rate_counts_each_fault_that_hit_a_job_once(store):
    hits = [("requeue", 7, 1), ("requeue", 8, 1), ("job_held", 7, 2), ("drain", None, 3), ("requeue", 9, None)]
    store.add(Event(kind=kind, summary="", job_id=job, incident=incident) for kind, job, incident in hits)
    assert queries.WrapperRequests(store).rate() == {"failures_per_gpu_s": 3 / (1800 + DEFAULT_GPU_S_PER_FAILURE)}


class OneJob:
    def __init__(self):
        self.job = Job(
            id=JobId(raw=7), state="RUNNING", attempt=0, uid=1000, qos="", nodes=(), can_requeue=True, eligible_at=0
        )
        self.cleared = []

    def jobs(self, raw_ids):
        return {7: self.job}

    def clear_requeue_delays(self, jobs):
        self.cleared.append(self.now)


@pytest.mark.parametrize(
    ("caller", "then", "cleared"),
    [
        (OWNER, {}, [106]),
        (OTHER, {}, []),
        (OWNER, {"state": "CANCELLED"}, []),
        (OWNER, {"eligible_at": 90_000}, []),
        (OWNER, {"state": "RUNNING", "attempt": 0}, []),
    ],
)
def test_the_delay_is_cleared_two_seconds_after_the_callers_own_job_is_pending(caller, then, cleared):
    slurm, restarts = OneJob(), SelfRequeues()
    restarts.add(caller, RestartRequest(job_id=7, attempt=0), 100)
    for slurm.now in range(100, 170):
        if slurm.now == 102:
            slurm.job = changed(slurm.job, state="COMPLETING", attempt=1, eligible_at=223)
        if slurm.now == 104:
            slurm.job = changed(slurm.job, **{"state": "PENDING"} | then)
        restarts.clear_due_delays(slurm, slurm.now)
    assert (slurm.cleared, restarts.has_work()) == (cleared, False)
