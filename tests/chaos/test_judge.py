"""Each promise about power, nodes and favours can break, and none breaks for what is allowed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import eyes, plan, trials, upsets
from tests.chaos.deeds import Fault, Order
from tests.chaos.eyes import NODE_DRAW_W, Gpu, Job, Node, Sight
from tests.chaos.growth import Growth
from tests.chaos.judge import FOUND_DEAD_S, FOUND_S, RETURNED_S, TIDIED_S, Judge
from tests.chaos.without.rules import RULES

IDLE = {"n1": Node("idle", ""), "n2": Node("idle", "")}
DRAINED = IDLE | {"n1": Node("drained", "pwr:xid79")}
ON_BOTH = {"n1": [0], "n2": [0]}
RUNNING = Job("a", "RUNNING", 0, ON_BOTH, raw_id=7)
ROOT = Path(__file__).parents[2]


def boards(first_w, second_w, least_w=200):
    return {"n1": [Gpu(first_w, first_w, least_w)], "n2": [Gpu(second_w, second_w, least_w)]}


@pytest.fixture
def judge():
    judge = Judge({"rpp": ["n1", "n2"]}, {"rpp": 2 * NODE_DRAW_W + 1000}, (22, 5))
    judge.deeds.orders["a"] = Order()
    judge.see_boards(boards(500, 500), 0)
    return judge


def look(judge, times_s, jobs=(), nodes=IDLE, reservations=()):
    for now_s in times_s:
        judge.see_slurm(Sight(list(jobs), nodes, reservations), now_s, now_s)
    return judge.breaches.promises


@pytest.mark.parametrize(("seconds", "least_w", "broken"), [(10, 200, []), (11, 200, ["budget"]), (60, 501, [])])
def test_a_panel_may_be_over_budget_for_ten_seconds_or_while_its_floors_are(judge, seconds, least_w, broken):
    for now_s in range(seconds + 1):
        judge.see_boards(boards(501, 501, least_w), now_s)
    assert judge.breaches.promises == broken


def test_short_dips_do_not_end_an_overload(judge):
    for now_s in range(13):
        judge.see_boards(boards(501, 501 - 100 * (now_s % 3 == 1)), now_s)
    assert judge.breaches.promises == ["budget"]


@pytest.mark.parametrize(
    ("limits_w", "cap_w", "upset_s", "broken"),
    [
        ((400, 400), 400, 0, []),
        ((400, 401), None, 0, ["one cap"]),
        ((400, 400), 399, 0, ["one cap"]),
        ((400, 401), None, 10, []),
    ],
)
def test_a_settled_job_has_one_cap_within_its_own(judge, limits_w, cap_w, upset_s, broken):
    judge.deeds.orders["a"].cap_w = cap_w
    judge.deeds.touch("agent:n2", upset_s)
    judge.see_boards(boards(*limits_w), 0)
    assert look(judge, range(10, 26) if upset_s else range(20), [RUNNING]) == broken


def test_a_node_that_was_never_broken_may_not_be_drained(judge):
    assert look(judge, [1], nodes=DRAINED) == ["drain"]


@pytest.mark.parametrize("away_until_s", [0, 100])
def test_a_repaired_node_returns_as_soon_as_the_watchdog_has_had_its_time(judge, away_until_s):
    judge.deeds.faults.append(Fault("n1", "xid79", 0, 10))
    judge.deeds.touch("watchdog", away_until_s)
    due_s = max(11, away_until_s) + RETURNED_S + 2
    assert look(judge, range(due_s), nodes=DRAINED) == []
    assert look(judge, [due_s], nodes=DRAINED) == ["drain"]


@pytest.mark.parametrize(("kind", "found_s"), [("xid79", FOUND_S), ("freeze", FOUND_DEAD_S)])
def test_a_node_that_is_certainly_broken_is_drained_and_takes_no_job(judge, kind, found_s):
    judge.deeds.faults.append(Fault("n1", kind, 0))
    assert look(judge, range(found_s + 1)) == []
    assert look(judge, [found_s + 1]) == ["undrained"]
    assert look(judge, [found_s + 2], [RUNNING]) == ["broken node", "undrained"]


@pytest.mark.parametrize(
    ("kind", "is_paused", "job_s"), [("xid79", True, 60), ("ib-down", False, 60), ("xid79", False, 1)]
)
def test_a_job_may_start_there_in_a_pause_or_before_the_fault_is_certain(judge, kind, is_paused, job_s):
    judge.deeds.faults.append(Fault("n1", kind, 0))
    if is_paused:
        judge.deeds.disturb("pause")
    look(judge, range(job_s))
    assert look(judge, [job_s], [RUNNING]) == []


@pytest.mark.parametrize(
    ("state", "broken"),
    [("RUNNING", ["boost left", "reservation left"]), ("PENDING", []), ("CANCELLED", ["reservation left"])],
)
def test_boost_and_reservation_end_once_the_job_no_longer_waits(judge, state, broken):
    judge.deeds.orders["a"].cancelled_s = 1000
    boosted, reserved = [RUNNING._replace(state=state, nice=-1_000_000_000)], ("slurm-power-job-7",)
    assert look(judge, range(TIDIED_S + 1), boosted, reservations=reserved) == []
    assert look(judge, [TIDIED_S + 1], boosted, reservations=reserved) == broken


def test_nothing_may_be_left_behind(judge):
    look(judge, [0], nodes=IDLE | {"n2": Node("idle", "pwr:dead")}, reservations=("slurm-power-hold",))
    judge.see_boards(boards(700, 300), 0)
    left = [("lost", "a"), ("drain", "n2"), ("reservation left", "slurm-power-hold"), ("cap left", "n2")]
    assert [amiss[:2] for amiss in judge.left_behind(700)] == left


def test_a_run_with_no_drain_or_no_settled_job_proves_nothing(judge):
    judge.deeds.faults.append(Fault("n1", "xid79", 0))
    look(judge, [1])
    assert [amiss[1] for amiss in judge.unproven()] == ["drains", "caps"]
    look(judge, [2], [RUNNING], DRAINED)
    assert list(judge.unproven()) == []


@pytest.mark.parametrize(("more_mb", "more_files", "leaks"), [(0, 0, 0), (0.1, 0, 1), (0, 0.1, 1)])
def test_steady_growth_is_a_leak(more_mb, more_files, leaks):
    growth = Growth()
    for number in range(120):
        growth.add("dimmerd", 7, (10 * number, 80 + more_mb * number, 20 + more_files * number))
    assert len(list(growth.leaks())) == leaks


def test_the_eyes_tell_apart_the_tasks_of_an_array_and_the_gpus_of_each_node():
    head = "JobId=9 ArrayTaskId=1-2 JobName=a Nice=-5 JobState=RUNNING Reason=None Restarts=1"
    found = eyes.parse_jobs(f"{head} Nodes=n[1,3] GRES=gpu:2(IDX:0,2) Nodes=n4 GRES=")
    gpus = {"n1": [0, 2], "n3": [0, 2], "n4": []}
    assert found == [Job(name, "RUNNING", 1, gpus, 9, -5, "None") for name in ("a_1", "a_2")]


def test_the_checker_loads_none_of_the_suite():
    script = "import sys, tests.chaos.judge; sys.exit(any(name.startswith('slurm_power') for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


def test_each_rule_has_a_trial_and_can_still_be_taken_out():
    assert set(RULES) == set(trials.TRIALS)
    script = "from tests.chaos.without.rules import RULES\nfor rule in RULES.values(): rule()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_seed_gives_one_plan_with_every_kind_of_upset():
    bookings = plan.plan(3, 500)
    assert bookings == plan.plan(3, 500) != plan.plan(4, 500)
    assert sum(booking.upset.counts for booking in bookings) == 500
    kinds = {name for name, act in vars(upsets).items() if getattr(act, "__module__", "") == upsets.__name__}
    assert {booking.upset.act.__name__ for booking in bookings} == {name for name in kinds if name[0] != "_"}
