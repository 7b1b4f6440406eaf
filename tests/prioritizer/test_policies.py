from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.config.types import PolicyName
from slurm_power.prioritizer.policies import POLICIES, Cluster, Queue, hps

HOUR = 3600
JOBS = st.lists(
    st.tuples(st.integers(1, 4096), st.integers(1, 10**8), st.integers(0, 10**8), st.integers(0, 3)),
    min_size=1,
    max_size=6,
)


def queue_of(*jobs, backlog_s=HOUR):
    """Each job is its GPUs, run time, wait and, if it has one, family."""
    rows = [(*job, 100 + number)[:4] for number, job in enumerate(jobs)]
    gpus, run_s, waited_s, family = np.array(rows, float).T
    return Queue(gpus, run_s, waited_s, np.ones(len(jobs)), family.astype(int), np.full(len(jobs), float(backlog_s)))


def cluster_of(gpus, *running):
    return Cluster(gpus, *np.array(running, float).reshape(-1, 2).T)


def order(name, *jobs, cluster=None):
    return np.argsort(-POLICIES[name].score(queue_of(*jobs), cluster or cluster_of(64)), kind="stable").tolist()


def test_the_config_offers_every_policy():
    assert set(get_args(PolicyName)) == set(POLICIES)


@pytest.mark.parametrize("name", POLICIES)
@given(JOBS, st.integers(0, 10**6))
def test_scores_are_shares_and_waiting_never_lowers_one(name, jobs, longer_s):
    queue, cluster = queue_of(*jobs), cluster_of(4096, (4000, 500), (90, 0))
    before = POLICIES[name].score(queue, cluster)
    after = POLICIES[name].score(queue._replace(waited_s=queue.waited_s + longer_s), cluster)
    assert ((before >= 0) & (before <= after) & (after <= 1)).all()


def test_each_baseline_has_its_own_key():
    jobs = (1, 900, 5), (16, 100, 9), (2, 200, 7)
    assert order("backfill", *jobs) == order("fifo", *jobs) == [1, 2, 0]
    assert order("sjf", *jobs) == [0, 2, 1]
    assert order("shortest", *jobs) == [1, 2, 0]
    assert order("shortest-gpu", *jobs) == [2, 0, 1]


def test_hps_has_the_published_scores_and_order():
    assert hps(7200, 8, 1800) == pytest.approx(0.222, abs=0.001)
    assert hps(600, 1, 0) == pytest.approx(0.686, abs=0.001)
    assert order("hps", (8, 7200, 1800), (1, 600, 0), (8, 7200, 0)) == [1, 0, 2]


def test_pbs_takes_efficient_then_small_then_short_jobs():
    rest, short, small, efficient = (4, 9 * HOUR, 0), (32, 3000, 0), (2, 20 * HOUR, 0), (8, 6000, 0)
    assert order("pbs", rest, short, small, efficient) == [3, 2, 1, 0]


def test_pbs_prefers_the_job_that_fits_the_coming_gap():
    wide, narrow = (16, 600, 0), (8, 2400, 0)
    assert order("pbs", wide, narrow, cluster=cluster_of(16, (16, 60))) == [0, 1]
    assert order("pbs", wide, narrow, cluster=cluster_of(16, (8, 60), (8, HOUR))) == [1, 0]


def test_sbs_starts_a_family_of_three_before_a_cheaper_loner():
    loner, member = (1, 60, 0), (2, HOUR, 0, 1)
    assert order("sbs", loner, member, member, member) == [1, 2, 3, 0]
    assert order("sbs", loner, member, member) == [0, 1, 2]
    assert order("sbs", loner, *[(4, HOUR, 0, 1)] * 3)[0] == 0, "three of these do not fit a node"


def test_balanced_lets_a_large_job_pass_once_it_has_outwaited_the_backlog():
    def first(waited_s, backlog_s):
        queue = queue_of((32, 4 * HOUR, waited_s), (1, 600, 60), backlog_s=backlog_s)
        return POLICIES["balanced"].score(queue, cluster_of(64)).argmax()

    assert first(HOUR, 4 * HOUR) == 1
    assert first(10 * HOUR, 4 * HOUR) == 0
    assert first(10 * HOUR, 50 * HOUR) == 1, "in order of arrival, too, everyone would wait that long"
