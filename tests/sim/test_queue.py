"""The queue simulator's schedules, against a plain second implementation and known answers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_power.inputs.jobs.read import read_trace
from slurm_power.inputs.jobs.trace import JobTrace
from slurm_power.prioritizer.policies import POLICIES, Policy
from slurm_power.sim.queue import machines
from slurm_power.sim.queue.replay import SchedulerRules, replay
from slurm_power.sim.queue.results import measure
from slurm_power.sim.queue.workload import ClusterShape, generate, prepare, usual_limit_s

# Each job is the time since the one before, its run time, how much longer its limit is, and its GPUs.
JOBS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(1, 30), st.integers(0, 20), st.integers(1, 12)), min_size=1, max_size=25
)
WAYS = st.sampled_from(["easy", "slurm"])


def workload_of(jobs, shape, nodes=0):
    gap_s, run_s, slack_s, gpus = np.array(jobs, float).T
    none = np.full(len(jobs), -1)
    times = {"submit_s": np.cumsum(gap_s), "run_s": run_s, "limit_s": run_s + slack_s}
    labels = {"user": none, "name": none, "array": none, "nodes": np.zeros(len(jobs), int) + nodes}
    return prepare(JobTrace(source="", layout="", gpus=gpus.astype(int), **times, **labels), shape)


def starts(jobs, shape, name="backfill", nodes=0, **rules):
    return replay(workload_of(jobs, shape, nodes), POLICIES[name], SchedulerRules(**rules)).start_s.tolist()


def plain_easy(jobs, size, key, backfills):
    """Second by second, with nothing kept between passes."""
    submit = np.cumsum([job[0] for job in jobs])
    started, now = {}, 0
    while len(started) < len(jobs):
        running = [j for j in started if started[j] + jobs[j][1] > now]
        free, shadow, spare = size - sum(jobs[j][3] for j in running), None, 0
        is_event = now in submit or any(started[j] + jobs[j][1] == now for j in started)
        for j in sorted((j for j in range(len(jobs)) if is_event and j not in started and submit[j] <= now), key=key):
            _, run, slack, gpus = jobs[j]
            is_long = shadow is not None and now + run + slack > shadow
            if gpus <= free and not (is_long and gpus > spare):
                started[j], free, spare = now, free - gpus, spare - gpus * is_long
                running.append(j)
            elif not backfills:
                break
            elif shadow is None:
                ends = {r: started[r] + jobs[r][1] + jobs[r][2] for r in running}
                room = {at: free - gpus + sum(jobs[r][3] for r in ends if ends[r] <= at) for at in ends.values()}
                shadow = min(at for at in room if room[at] >= 0)
                spare = room[shadow]
        now += 1
    return [started[j] for j in range(len(jobs))]


@settings(max_examples=150)
@given(JOBS, st.sampled_from(["fifo", "backfill", "sjf"]))
def test_a_pool_and_one_large_node_both_match_plain_easy_backfill(jobs, name):
    expected = plain_easy(jobs, 12, (lambda j: (jobs[j][3], j)) if name == "sjf" else int, name != "fifo")
    assert starts(jobs, ClusterShape(12, 1), name) == starts(jobs, ClusterShape(1, 12), name) == expected


@settings(max_examples=150)
@given(JOBS, st.sampled_from(list(POLICIES)), st.integers(0, 3), WAYS)
def test_no_policy_starts_a_job_early_or_uses_more_than_there_is(jobs, name, nodes, way):
    workload = workload_of(jobs, ClusterShape(3, 4), nodes)
    start_s = replay(workload, POLICIES[name], SchedulerRules(backfill=way)).start_s
    assert (start_s >= workload.submit_s).all()
    for now_s in start_s:
        assert workload.gpus[(start_s <= now_s) & (now_s < start_s + workload.run_s)].sum() <= 12


@settings(max_examples=300)
@given(JOBS, st.integers(0, 3), WAYS)
def test_on_nodes_backfill_never_delays_the_first_job_that_had_to_wait(jobs, nodes, way):
    exact = [(gap_s, run_s, 0, gpus) for gap_s, run_s, _, gpus in jobs]
    strict, filled = (starts(exact, ClusterShape(3, 4), name, nodes, backfill=way) for name in ("fifo", "backfill"))
    for first in np.flatnonzero(strict > np.cumsum([job[0] for job in jobs]))[:1]:
        assert filled[first] == strict[first]


def test_slurms_backfill_protects_every_waiting_job_and_keeps_whole_nodes():
    second_waits = [(0, 10, 0, 3), (0, 10, 0, 2), (0, 10, 0, 4), (0, 50, 0, 1), (0, 20, 0, 1)]
    assert starts(second_waits, ClusterShape(4, 1)) == [0, 10, 50, 0, 10]
    assert starts(second_waits, ClusterShape(4, 1), backfill="slurm") == [0, 10, 20, 30, 0]
    assert starts(second_waits, ClusterShape(4, 1), backfill="none") == [0, 10, 20, 30, 30]
    shares_a_node = [(0, 10, 0, 3), (0, 10, 0, 2), (0, 50, 0, 1)]
    assert starts(shares_a_node, ClusterShape(1, 4)) == [0, 10, 0]
    assert starts(shares_a_node, ClusterShape(1, 4), backfill="slurm") == [0, 10, 10]


@pytest.mark.parametrize(
    ("free", "count", "chosen"),
    [
        ([4, 4, 3, 4], 1, [2]),
        ([4, 1, 4, 0, 4], 1, [4]),  # A lone node is taken before a fuller one that has neighbours.
        ([4, 4, 4, 0, 4, 4], 2, [4, 5]),
        ([4, 0, 4, 4, 0, 2], 3, [2, 3, 5]),
    ],
)
def test_slurm_takes_nodes_from_the_tightest_stretch_of_neighbours(free, count, chosen):
    assert machines.choose_as_slurm([node for node, gpus in enumerate(free) if gpus], free, count) == chosen


def test_slurm_packs_small_jobs():
    assert starts([(0, 100, 0, 1), (0, 100, 0, 1), (0, 100, 0, 4)], ClusterShape(2, 4), backfill="slurm") == [0, 0, 0]


def test_free_gpus_on_different_nodes_do_not_make_room():
    jobs = [(0, 100, 0, 3), (0, 100, 0, 3), (0, 100, 0, 2)]
    assert (starts(jobs, ClusterShape(8, 1)), starts(jobs, ClusterShape(2, 4))) == ([0, 0, 0], [0, 0, 100])
    assert starts(jobs, ClusterShape(2, 4), nodes=[1, 1, 2]) == [0, 0, 0], "unless the job had two nodes"


def test_the_figures_of_a_small_schedule():
    workload = workload_of([(0, 2000, 0, 3), (0, 5, 0, 2), (0, 9, 0, 9)], ClusterShape(1, 4))
    figures = measure(workload, replay(workload, POLICIES["fifo"]))
    assert [(size["gpus"], size["jobs"]) for size in figures.pop("by_size")] == [("2-4", 2)]
    assert [skipped.count for skipped in workload.skipped] == [1]
    assert figures == pytest.approx(
        {"jobs": 2, "wait_mean_s": 1000, "wait_median_s": 1000, "wait_p99_s": 2000, "wait_max_s": 2000, "starved": 1}
        | {"utilization": 6010 / 8020, "jobs_per_hour": 7200 / 2005, "makespan_s": 2005, "fragmentation": 2010 / 8020}
        | {"bounded_slowdown": (1 + 200.5) / 2, "fairness_variance_s2": 1e6}
    )


def test_overhead_and_jobs_of_no_length():
    jobs = [(0, 0, 1, 1), (0, 10, 0, 1), (0, 0, 1, 1)]
    assert (starts(jobs, ClusterShape(1, 1)), starts(jobs, ClusterShape(1, 1), overhead_s=2)) == (
        [0, 0, 10],
        [0, 2, 14],
    )


def test_a_missing_limit_is_the_next_usual_one():
    assert (usual_limit_s(np.array([0, 3600, 3601, 721 * 3600.0])) / 3600).tolist() == [1, 1, 4, 1440]


@pytest.mark.parametrize("name", POLICIES)
def test_no_policy_sees_a_duration_before_its_job_ends(name):
    """Make one job run longer: until it would have ended, every pass must be told just the same."""
    workload = prepare(generate(3, jobs=200), ClusterShape(8, 8))

    def passes():
        told = []

        def spy(queue, cluster):
            told.append([np.copy(part) for part in (*queue, *cluster)])
            return POLICIES[name].score(queue, cluster)

        return replay(workload, Policy(spy, "")).start_s, told

    start_s, before = passes()
    job = int((start_s - workload.submit_s).argmax())
    end_s = start_s[job] + workload.run_s[job]
    workload.run_s[job] *= 1.5
    again_s, after = passes()
    assert (again_s[start_s < end_s] == start_s[start_s < end_s]).all()
    while_waiting = max(n for n, told in enumerate(before) if told[2].max() == max(t[2].max() for t in before))
    np.testing.assert_equal(after[: while_waiting + 1], before[: while_waiting + 1])


def test_prediction_learns_from_jobs_that_have_ended():
    # The last two wait together. The one with the longer limit is like the first, which ended early.
    jobs = [(0, 10, 990, 1), (20, 50, 0, 1), (1, 100, 895, 1), (1, 10, 990, 1)]
    assert starts(jobs, ClusterShape(1, 1), "shortest")[2:] == [80, 70]
    assert starts(jobs, ClusterShape(1, 1), "shortest", predicts=False)[2:] == [70, 170]


def test_the_generator_repeats_itself_and_asks_for_the_load():
    trace = generate(5)
    assert (len(trace), trace.run_s.tolist()) == (1000, generate(5).run_s.tolist())
    assert trace.run_s.tolist() != generate(6).run_s.tolist()
    assert (trace.gpus * trace.run_s).sum() / (64 * trace.submit_s[-1]) == pytest.approx(0.9, abs=0.02)


def test_the_known_answers_and_balanced_on_the_itp_traces(samples):
    means = []
    for name, gpus, fifo_s, known_s in [
        ("02", 104, 319_509.7, (96_497.6, 340_048, 529_990)),
        ("04", 576, 15_404.9, (11_487.8, 67_422, 112_211)),
        ("06", 104, 218_085.4, (97_404.6, 603_047, 637_532)),
    ]:
        workload = prepare(read_trace(samples / f"jobs/itp_cluster{name}.csv.gz"), ClusterShape(gpus, 1))
        figures = (measure(workload, replay(workload, POLICIES[name])) for name in ("fifo", "backfill", "balanced"))
        fifo, backfill, balanced = (np.array([f[f"wait_{key}_s"] for key in ("mean", "p99", "max")]) for f in figures)
        assert fifo[0] == pytest.approx(fifo_s, abs=0.05)
        assert backfill == pytest.approx(known_s, rel=0.03)
        assert (balanced[1:] / backfill[1:] <= (1, 1.8)).all()
        means.append(balanced[0] / backfill[0])
    assert np.prod(means) ** (1 / 3) <= 0.4
