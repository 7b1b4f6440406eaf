"""The twin's physics, against figures worked out by hand or published."""

import itertools

import numpy as np
import pytest

from benchmarks.twin import steady_schedule
from slurm_power.config.load import parse_config
from slurm_power.curves.curve import Curve
from slurm_power.curves.measured import MEASURED
from slurm_power.sim.power import hardware as breakers
from slurm_power.sim.power.hall import Hall, ScheduledJob, jobs_by_second, schedule, training_load
from slurm_power.sim.power.hardware import Gpus, Meters
from slurm_power.sim.power.optimum import Optimum
from slurm_power.sim.power.strategies import FixedStrategy, PerNodeStrategy, SimulatedAgent
from slurm_power.sim.power.twin import run_strategy
from slurm_power.wire.messages import Lease

CURVE = Curve("test", (200, 400, 800), (0.2, 0.6, 1), (200, 400, 800))


def job(nodes, load=1.0):
    return ScheduledJob(np.array(nodes), 0, np.array([load]), CURVE)


def optimum_of(hall, jobs):
    return Optimum(hall, jobs).work_gpu_s(next(jobs_by_second(hall, jobs, 1)))


def test_a_job_runs_at_its_slowest_gpus_pace_and_the_others_wait(pair):
    jobs = [job([0, 1])]
    second = Gpus(pair, jobs).run(next(jobs_by_second(pair, jobs, 1)), np.array([400.0, 800]))
    assert second.work_gpu_s == pytest.approx(4 * 0.6)
    assert second.gpu_w == pytest.approx([400, 0.6 * 800 + 0.4 * 80])


def test_an_idle_node_draws_little_and_does_nothing(pair):
    jobs = [job([0], load=0.5)]
    second = Gpus(pair, jobs).run(next(jobs_by_second(pair, jobs, 1)), np.array([800.0, 800]))
    assert second.work_gpu_s == pytest.approx(1)
    assert second.node_w == pytest.approx([0.9 * 170 + 2 * 440, 0.8 * 170 + 2 * 80])


def test_the_optimum_holds_a_job_to_its_tightest_panel(pair):
    assert optimum_of(pair, [job([0, 1])]) == pytest.approx(4 * 0.6)
    assert optimum_of(pair, [job([0]), job([1])]) == pytest.approx(2 * 0.6 + 2 * 0.794)


def test_the_optimum_uses_the_watts_that_a_dip_frees(pair):
    assert optimum_of(pair, [job([0], load=0.25)]) == pytest.approx(2 * 0.25)


def test_the_optimum_allows_for_a_lost_feed_and_for_a_phase():
    hardware = 'hardware = [{ nodes = "n1", gpus = 2, gpu_max = "800W", overhead = "170W" }]\n'
    feeds = ", ".join(f'{{ name = "{feed}", feed = "{feed}", budget = "1kW", nodes = "n1" }}' for feed in "AB")
    phase = '{ name = "a", amps = 10, volts = 173.2051, power_factor = 1, nodes = "n1", phases = { L2 = "n1" } }'
    for devices in (feeds, phase):
        assert optimum_of(Hall(parse_config(f"{hardware}device = [{devices}]")), [job([0])]) == pytest.approx(1.2)


def test_no_caps_within_the_targets_beat_the_optimum(example):
    rng = np.random.default_rng(3)
    jobs = schedule(example, MEASURED, training_load, 300, rng)
    gpus, optimum, shares = Gpus(example, jobs), Optimum(example, jobs), []
    for moment in itertools.islice(jobs_by_second(example, jobs, 300), 0, None, 15):
        best = optimum.work_gpu_s(moment)
        for _ in range(40):
            second = gpus.run(moment, (rng.uniform(380, 560) + rng.normal(0, 30, len(jobs)))[moment.job])
            if (example.loads.total_w(second.node_w) <= example.target_w).all():
                shares.append(second.work_gpu_s / best)
    assert len(shares) > 100
    assert 0.95 < max(shares) <= 1


def test_under_steady_load_one_cap_and_per_node_come_out_as_expected(example):
    one_cap, per_node = [], []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        jobs = steady_schedule(example, MEASURED, 90, rng)
        best = optimum_of(example, jobs)
        one_cap.append(
            run_strategy(example, jobs, FixedStrategy(np.full(96, example.safe_cap_w.min())), 1).work_gpu_s[0] / best
        )
        per_node.append(run_strategy(example, jobs, PerNodeStrategy(example, rng), 90).work_gpu_s[-20:].mean() / best)
    assert 0.92 < np.mean(one_cap) < 0.95
    assert 0.96 < np.mean(per_node) < 1


def test_jobs_never_share_a_node_and_large_ones_start_on_idle_nodes(example):
    jobs = schedule(example, MEASURED, training_load, 3600, np.random.default_rng(1))
    for one, other in itertools.combinations(jobs, 2):
        assert one.end_s <= other.start_s or not set(one.nodes) & set(other.nodes)
    busy = np.array([(moment.job >= 0).sum() for moment in jobs_by_second(example, jobs, 3600)])
    assert 0.85 < busy.mean() / 96 < 0.99
    assert np.diff(busy).max() >= 16


def test_the_load_swings_by_16_percent_and_stops_for_checkpoints():
    load = training_load(np.random.default_rng(1), 3600, 0.35)
    power = 0.35 + 0.65 * load
    computing = (load[2:] > 0) & (load[:-2] > 0)
    assert 0.15 < (power[2:] - power[:-2])[computing].max() < 0.2
    assert 0.01 < (load == 0).mean() < 0.07


@pytest.mark.parametrize(
    ("curve", "load", "held_s"),
    [(breakers.PANEL, 1.1, 1020), (breakers.PANEL, 1.4, 60), (breakers.SWITCHBOARD, 1.05, 120)],
)
def test_breakers_hold_an_overload_for_the_published_time(curve, load, held_s):
    assert breakers.trip_time_s(np.full(2000, load), curve) == pytest.approx(held_s, abs=1)
    assert breakers.trip_time_s(np.ones(2000), curve) is None


def test_a_breaker_remembers_an_overload_until_it_has_cooled():
    burst = np.full(40, 1.4)
    assert breakers.trip_time_s(np.concatenate([burst, np.full(10, 0.9), burst]), breakers.PANEL)
    assert not breakers.trip_time_s(np.concatenate([burst, np.full(900, 0.9), burst]), breakers.PANEL)


def test_an_overload_is_judged_by_its_7_s_average():
    loads = np.full(100, 0.9)
    loads[10] = 1.5
    assert breakers.longest_overload(loads) == (0, 0)
    loads[50:70] = 1.05
    assert breakers.longest_overload(loads) == (18, 54)


def test_a_meter_tells_of_the_past_with_a_little_noise():
    meters, ages_s, errors = Meters((1,), 3, np.random.default_rng(1)), [], []
    for now_s in range(3000):
        before_s = meters.taken_s[0]
        meters.step(np.array([100.0 * (now_s + 1)]), now_s)
        if (taken_s := meters.taken_s[0]) != before_s:
            ages_s.append(now_s - taken_s)
            errors.append(meters.watts[0] / (100 * (taken_s + 1)) - 1)
    assert (min(ages_s), np.median(ages_s), max(ages_s)) == (1, 1, 5)
    assert np.std(errors) == pytest.approx(0.005, rel=0.1)


def test_an_agent_takes_a_lease_reports_the_change_and_falls_back_when_it_ends(pair):
    agent = SimulatedAgent("n1", pair.config, 400)
    agent.reconcile(0)
    uuids = [gpu.uuid for gpu in agent.report((7,), [390, 390], 0).gpus]
    assert (agent.is_due((7,), 2), agent.is_due((8,), 1), agent.is_due((7,), 3)) == (False, True, True)
    agent.arrived = Lease(report_sent_s=0, lease_s=9, limits_w=dict.fromkeys(uuids, 650), safe_cap_w=400)
    assert agent.limits_w == [400, 400]
    agent.reconcile(1)
    assert (agent.limits_w, agent.is_due((7,), 1)) == ([650, 650], True)
    agent.reconcile(9)
    assert agent.limits_w == [400, 400]
