import numpy as np

from slurm_power.config.schema import Paths
from slurm_power.prioritizer import state
from slurm_power.prioritizer.observe import kind_of
from slurm_power.prioritizer.state import RunTimes
from tests.prioritizer.jobs import job


def ran(raw, seconds, **fields):
    return job(raw, state="COMPLETED", started_at=raw, ended_at=raw + seconds, **fields)


def predicted(times, **fields):
    kind = kind_of(job(0, **fields))
    number = times.predictor.number(kind)
    return times.predictor.run_s(np.array([number]), np.array([kind.limit_s])).item(), times.predictor.basis(number)


def test_only_the_users_own_nearest_jobs_give_the_prediction(tmp_path):
    times = RunTimes(Paths(state=tmp_path))
    times.learn([ran(1, 800, uid=1, name="Eval-1"), ran(2, 1200, uid=1, name="train"), ran(3, 1, uid=3, gpus=0)])
    assert predicted(times, uid=1, name="eval_22") == (2900, "similar jobs")
    assert predicted(times, uid=1, name="new") == (2475, "the user's jobs")
    assert predicted(times, uid=1, name="eval", gpus=8) == (3600, "time limit")
    assert predicted(times, uid=2) == predicted(times, uid=3) == (3600, "time limit")
    assert predicted(times, uid=1, name="eval", minutes=90) == (5400, "time limit")


def test_a_prediction_is_within_the_limit_and_a_hundredth_of_it(tmp_path):
    times = RunTimes(Paths(state=tmp_path))
    times.learn([ran(1, 3630, uid=1), *(ran(raw, 20, uid=2) for raw in range(2, 299))])
    assert (predicted(times, uid=1)[0], predicted(times, uid=2)[0]) == (3600, 36)


def test_trivial_jobs_lower_a_prediction_by_no_more_than_they_ran(tmp_path):
    times = RunTimes(Paths(state=tmp_path))
    times.learn([ran(raw, 1, name="train") for raw in range(1, 101)])
    assert predicted(times, name="train")[0] == predicted(times, name="other")[0] == 3500


def test_a_job_counts_once_also_across_a_restart(tmp_path):
    jobs = [ran(1, 800), ran(2, 1200), job(3, state="RUNNING", started_at=1)]
    times = RunTimes(Paths(state=tmp_path))
    for _ in range(2):
        times.learn(jobs)
    again = RunTimes(Paths(state=tmp_path))
    again.learn(jobs)
    assert predicted(times) == predicted(again) == (2475, "similar jobs")


def test_endless_new_names_push_out_only_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "MAX_KINDS", 10)
    times = RunTimes(Paths(state=tmp_path))
    for raw in range(1, 40):
        times.learn([ran(raw, raw, name="x" * raw)])
        assert len(times.predictor) <= 33
    assert predicted(times, name="x" * 39)[1] == "similar jobs"
    assert predicted(times, name="x")[1] == "the user's jobs"
