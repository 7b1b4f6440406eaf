import math

import numpy as np
import pytest

from slurm_power.reports.failure_statistics import (
    busy_seconds,
    count_interruptions,
    false_discovery_rates,
    find_lemons,
    mean_time,
    quantile,
    survival,
)
from slurm_power.reports.model import FailureData, Fault, Job, JobRun, WrapperMeasurements
from slurm_power.reports.reliability import LOSSES, Assumptions, expected_ettr, job_row, reliability
from tests.reports.records import DAY_S, HOUR_S


def test_the_interval_is_the_one_in_the_tables_of_poisson_limits():
    assert mean_time(1000, 10) == pytest.approx((100, 1000 / 18.390, 1000 / 4.7954), rel=1e-4)


def test_no_failure_gives_only_a_lower_bound_and_no_time_gives_nothing():
    assert mean_time(1000, 0) == (None, pytest.approx(1000 / -math.log(0.025)), None)
    assert mean_time(0, 0) == mean_time(0, 2) == (None, None, None)


def test_the_interval_covers_the_true_rate_of_censored_jobs():
    random, covered, trials = np.random.default_rng(1), 0, 2000
    for _ in range(trials):
        nodes, wanted = random.choice([1, 4, 64], 1000), random.exponential(1, 1000)
        lasts = random.exponential(200 / nodes)
        _, low, high = mean_time((nodes * np.minimum(wanted, lasts)).sum(), int((lasts < wanted).sum()))
        covered += low <= 200 <= high
    assert 0.94 < covered / trials < 0.97


def test_unfinished_repairs_lengthen_the_median():
    assert quantile(survival([1, 2, 3]), 0.5) == 2
    curve = survival([1, 2, 3], [2.5, 9])
    assert list(curve[1]) == pytest.approx([0.8, 0.6, 0.3])
    assert (quantile(curve, 0.5), quantile(curve, 0.9), quantile(survival([], [5]), 0.5)) == (3, None, None)


def test_false_discovery_rates():
    assert false_discovery_rates(np.array([0.04, 0.001, 1, 0.03])) == pytest.approx([0.16 / 3, 0.004, 1, 0.16 / 3])


def test_jobs_that_share_a_node_count_its_time_once_within_the_period():
    runs = [JobRun(["a", "b"], 1, 0, 50), JobRun(["a"], 1, 20, 30), JobRun(["a"], 1, 40, 70), JobRun(["b"], 1, 90, 200)]
    assert busy_seconds(runs, 10, 100) == {"a": 60, "b": 50}


def test_one_fault_under_two_jobs_or_two_faults_under_one_job_are_one_interruption():
    a, b, c = (JobRun(["n"], 1, 0, 1) for _ in range(3))
    faults = [Fault(node="n", at=1, cause="", runs=runs) for runs in ([a, b], [c], [c], [])]
    assert count_interruptions(faults) == 2


@pytest.mark.parametrize(("interval", "published"), [("60m", 0.70), ("5m", 0.93)])
@pytest.mark.parametrize("save", ["0s", "10s"])
def test_the_published_case(cli, interval, save, published):
    case = ("reliability", "--failure-rate", 6.5, "--gpus", 16_000, "--checkpoint-interval", interval)
    (row,) = cli(*case, "--save-time", save, "--json")["projections"]
    assert (row["nodes"], row["mttf_s"]) == (2000, pytest.approx(DAY_S / 13))
    assert [row["ettr"], row["ettr_first_order"]] == pytest.approx([published] * 2, abs=0.03)
    assert "that blocks for 10s, and 5m to restart" in " ".join(cli(*case).split())


@pytest.mark.parametrize("mttf_s", [1800, 6646, 86_400])
def test_the_ettr_model_matches_a_job_that_is_played_out(mttf_s):
    lives_s = np.random.default_rng(2).exponential(mttf_s, 200_000)
    saved_s = np.maximum(lives_s - 300, 0) // (3600 + 60) * 3600
    assumed = Assumptions(checkpoint_interval_s=3600, save_s=60, restart_s=300)
    assert expected_ettr(mttf_s, assumed) == pytest.approx(saved_s.sum() / lives_s.sum(), abs=0.005)


def test_the_ettr_model_has_no_overflow():
    assert expected_ettr(0.001, Assumptions()) == 0
    assert expected_ettr(1e15, Assumptions()) == pytest.approx(3600 / 3610)


def row_of(*runs):
    return job_row(Job("1", "ada", "", list(runs)), Assumptions())


def test_an_unmeasured_job_is_charged_by_the_assumptions():
    row = row_of(JobRun(["a"], 8, 0, 10_000, is_interrupted=True), JobRun(["b"], 8, 10_100, 12_000, is_restart=True))
    assert [row[loss] for loss in LOSSES] == [300, 20, 1800, 100]
    assert (row["ettr"], row["basis"], row["mfu"]) == (pytest.approx(1 - 2220 / 12_000), "assumed", None)


def test_a_short_job_loses_nothing_or_everything():
    assert row_of(JobRun(["a"], 8, 0, 60))["ettr"] == 1
    assert row_of(JobRun(["a"], 8, 0, 60, is_interrupted=True))["ettr"] == 0
    assert row_of(JobRun(["a"], 8, 5, 5))["ettr"] is None


def test_a_job_cannot_claim_more_loss_than_it_ran():
    assert row_of(JobRun(["a"], 8, 0, 60, measured=WrapperMeasurements(1e9, 1e9, 1e9)))["wasted_gpu_s"] == 480


def fleet(random, rates_per_day, days=300):
    faults = []
    for node, rate in enumerate(rates_per_day):
        at = 0
        while (at := at + random.exponential(DAY_S / rate)) < days * DAY_S:
            back_at = at + random.exponential(10 * DAY_S)
            faults.append(Fault(node=f"n{node}", at=at, cause="x", repaired_at=back_at))
            at = back_at
    faults.sort(key=lambda fault: fault.at)
    return FailureData(source="", since=0, until=days * DAY_S, faults=faults, fleet=len(rates_per_day))


def lemons(evidence):
    return {node["node"] for node in find_lemons(evidence, busy_seconds(evidence.runs(), 0, evidence.until))["lemons"]}


def test_lemons_are_found_and_bad_luck_is_not():
    random = np.random.default_rng(3)
    assert sum(bool(lemons(fleet(random, [1 / 200] * 200))) for _ in range(100)) <= 8
    assert lemons(fleet(random, [1 / 10] * 2 + [1 / 200] * 398)) == {"n0", "n1"}


@pytest.mark.parametrize("size", [None, 50])
def test_a_node_that_works_harder_is_no_lemon(size):
    def evidence(others_s):
        runs = [JobRun([f"n{n}"], 8, 0, others_s if n else 100 * DAY_S) for n in range(50)]
        faults = [Fault(node="n0", at=n * DAY_S, cause="x") for n in range(1, 9)]
        jobs = [Job("1", "", "", [run]) for run in runs]
        return FailureData(source="", since=0, until=100 * DAY_S, faults=faults, jobs=jobs, fleet=size)

    assert (lemons(evidence(HOUR_S)), lemons(evidence(100 * DAY_S))) == (set(), {"n0"})


def test_a_job_of_twice_the_nodes_lasts_half_as_long():
    faults = [Fault(node=f"n{n}", at=n * HOUR_S, cause="x") for n in range(10)]
    evidence = FailureData(source="", since=0, until=10 * DAY_S, faults=faults, fleet=100, is_dated=False)
    rows = reliability(evidence, Assumptions(sizes_gpus=[1, 40, 80], gpus_per_node=4))["projections"]
    assert [row["mttf_s"] / DAY_S for row in rows] == pytest.approx([100, 10, 5])
    assert all(row["ettr_low"] < row["ettr"] < row["ettr_high"] for row in rows)
    assert all(row["ettr"] <= row["ettr_at_best"] for row in rows)
