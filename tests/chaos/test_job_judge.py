"""Each promise to a job can break, and none breaks for what is allowed."""

import math

import pytest

from tests.chaos.deeds import Breaches, Deeds, Fault, Order
from tests.chaos.eyes import Job, Line
from tests.chaos.job_judge import RESCUED_S, JobJudge

ON_BOTH = {"n1": [0], "n2": [0]}


class Story:
    """What befalls job `a`, a second at a time."""

    def __init__(self, *, is_old_slurm=False, **order):
        self.deeds, self.breaches, self.now_s = Deeds({}), Breaches(), 100
        self.order = self.deeds.orders["a"] = Order(**order)
        self.judge = JobJudge(self.deeds, self.breaches, (22, 5) if is_old_slurm else (24, 11))
        self.show("PENDING")

    def show(self, state, restarts=0, gpus=None, name="a", for_s=1, reason=""):
        for _ in range(for_s):
            self.now_s += 1
            self.judge.see_jobs([Job(name, state, restarts, gpus or {}, reason=reason)], self.now_s, self.now_s)

    def write(self, what, detail="-", restarts=0, name="a"):
        self.now_s += 1
        self.judge.see_lines([Line(self.now_s, name, restarts, "n1", what, str(detail))])

    def run(self, restarts=0, gpus=ON_BOTH):
        self.write("begin", "n[1-2]", restarts)
        self.show("RUNNING", restarts, gpus)

    def fault(self, kind="xid79", node="n1", **fields):
        self.now_s += 2
        self.deeds.faults.append(fault := Fault(node, kind, self.now_s, **fields))
        return fault

    @property
    def broken(self):
        return self.breaches.promises


@pytest.mark.parametrize(
    ("nodes", "restarts", "broken"),
    [(["n1"], 1, []), (["n1", "n2"], 2, []), (["n1"], 2, ["requeue"]), (["n3"], 1, ["requeue"]), ([], 1, ["requeue"])],
)
@pytest.mark.parametrize("kind", ["xid79", "freeze"])
def test_each_further_run_needs_a_fault_of_its_own_under_the_job(kind, nodes, restarts, broken):
    story = Story(is_old_slurm=True)
    for node in nodes:
        story.fault(kind, node)
    for count in range(restarts + 1):
        story.run(count)
    assert story.broken == broken


@pytest.mark.parametrize(
    ("kind", "gpu", "has_gpus", "broken"),
    [
        ("xid48", 0, True, []),
        ("xid48", 1, True, ["requeue"]),
        ("ib-down", None, True, ["requeue"]),
        ("xid79", None, False, ["requeue"]),
        ("power-loss", None, False, []),
    ],
)
def test_only_a_fault_that_harms_the_job_explains_its_restart(kind, gpu, has_gpus, broken):
    story = Story(has_gpus=has_gpus)
    story.run(gpus=ON_BOTH if has_gpus else {"n1": [], "n2": []})
    story.fault(kind, gpu=gpu)
    story.show("PENDING", 1)
    assert story.broken == broken


def test_a_fault_that_was_repaired_before_the_run_explains_nothing():
    story = Story()
    story.fault("freeze", until_s=story.now_s + 3)
    story.show("PENDING", for_s=3)
    story.run()
    story.show("PENDING", 1)
    assert story.broken == ["requeue"]


def test_a_requeue_that_slurm_forgot_counts_once_with_its_repeat():
    story = Story()
    story.run()
    story.fault()
    for state, restarts in (("PENDING", 1), ("RUNNING", 0), ("PENDING", 1)):
        story.show(state, restarts)
    assert story.broken == []


@pytest.mark.parametrize(
    ("is_old_slurm", "has_gpus", "kind", "restarts", "broken"),
    [
        (True, True, "freeze", 2, []),
        (True, True, "freeze", 3, ["requeue"]),
        (False, True, "freeze", 2, ["requeue"]),
        (True, False, "freeze", 2, []),
        (True, True, "xid79", 2, ["requeue"]),
    ],
)
def test_only_a_second_requeue_counts_once_more_with_no_run(is_old_slurm, has_gpus, kind, restarts, broken):
    story = Story(is_old_slurm=is_old_slurm, has_gpus=has_gpus)
    story.run()
    story.fault(kind)
    story.show("PENDING", restarts)
    assert story.broken == broken


@pytest.mark.parametrize(("node", "broken"), [("n1", []), ("n3", ["requeue"])])
def test_a_launch_may_fail_on_a_node_that_is_out(node, broken):
    story = Story()
    story.fault("freeze", node)
    for restarts in range(2):
        story.show("RUNNING", restarts, ON_BOTH)
        story.show("PENDING", restarts + 1)
    assert story.broken == broken


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (0, "COMPLETING"), (3, "FAILED")])
def test_a_job_that_ended_before_the_fault_never_runs_again(status, state):
    story = Story()
    story.run()
    story.write("end", status)
    story.show(state)
    story.fault()
    story.show("PENDING", 1)
    assert story.broken == ["rerun"]


@pytest.mark.parametrize(
    ("status", "state", "broken"),
    [(0, "COMPLETED", ["rerun"]), (0, "RUNNING", []), (3, "FAILED", []), (1, "FAILED", [])],
)
def test_an_end_during_a_fault_is_final_only_if_it_was_a_success_and_slurm_heard_of_it(status, state, broken):
    story = Story()
    story.run()
    story.fault("cable-cut")
    story.write("end", status)
    story.show(state)
    story.show("PENDING", 1)
    assert story.broken == broken


@pytest.mark.parametrize(("is_by_its_user", "broken"), [(True, ["rerun"]), (False, [])])
def test_a_job_that_its_user_stopped_never_runs_again(is_by_its_user, broken):
    story = Story()
    story.run()
    story.fault()
    story.order.signalled_s = story.now_s if is_by_its_user else math.inf
    story.write("term")
    story.show("FAILED")
    story.show("PENDING", 1)
    assert story.broken == broken


def test_a_cancelled_job_never_comes_back():
    story = Story()
    story.order.cancelled_s = story.now_s
    story.show("CANCELLED", for_s=60)
    assert (story.broken, list(story.judge.unfinished())) == ([], [])
    story.show("PENDING")
    assert story.broken == ["rerun"]


@pytest.mark.parametrize(("order", "broken"), [((0, 0, 1, 1), []), ((0, 1, 0), ["one writer"])])
def test_an_old_run_writes_nothing_after_a_newer_one(order, broken):
    story = Story()
    for restarts in order:
        story.write("step", 1, restarts)
    assert story.broken == broken


@pytest.mark.parametrize("is_old_slurm", [True, False])
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_skipped_prolog_is_a_breach(is_old_slurm, restarts):
    story = Story(is_old_slurm=is_old_slurm)
    story.write("no-prolog", restarts=restarts)
    assert story.broken == ["prolog"]


@pytest.mark.parametrize("state", ["FAILED", "NODE_FAIL", "CANCELLED"])
@pytest.mark.parametrize("away", ["watchdog", "pause", "agent:n2"])
def test_a_victim_may_look_dead_only_while_the_watchdog_cannot_act_and_for_its_detection_time(state, away):
    story = Story()
    story.run()
    story.deeds.disturb(away)
    story.show(state, for_s=100)
    story.deeds.leave_alone(away, story.now_s)
    story.show(state, for_s=RESCUED_S)
    assert story.broken == []
    story.show(state)
    assert story.broken == ["lost"]


@pytest.mark.parametrize(
    ("kind", "away", "broken"), [("xid79", None, ["lost"]), ("xid79", "watchdog", []), ("freeze", None, [])]
)
def test_a_gpus_victim_may_not_look_dead_at_all_while_the_watchdog_can_act(kind, away, broken):
    story = Story()
    story.run()
    story.fault(kind)
    if away:
        story.deeds.touch(away, story.now_s)
    story.write("end", 1)
    story.show("FAILED")
    assert story.broken == broken


@pytest.mark.parametrize(("is_repaired_in_the_pause", "broken"), [(True, []), (False, ["lost"])])
def test_a_crash_is_final_as_under_stock_slurm_if_the_node_is_repaired_in_a_pause(is_repaired_in_the_pause, broken):
    story = Story()
    story.run()
    story.deeds.disturb("pause")
    story.fault(until_s=story.now_s + (5 if is_repaired_in_the_pause else 20))
    story.write("end", 1)
    story.show("FAILED", for_s=10)
    story.deeds.leave_alone("pause", story.now_s)
    story.show("FAILED", for_s=60)
    assert story.broken == broken


@pytest.mark.parametrize(
    ("status", "state", "is_lost"),
    [(0, "COMPLETED", False), (3, "FAILED", False), (1, "FAILED", True), (0, "PENDING", True), (1, "COMPLETED", True)],
)
def test_in_the_end_each_job_is_in_the_state_that_its_script_meant(status, state, is_lost):
    story = Story()
    story.deeds.orders["vanished"] = Order()
    story.write("end", status)
    story.show(state)
    assert [name for _, name, _ in story.judge.unfinished()] == (["a", "vanished"] if is_lost else ["vanished"])


@pytest.mark.parametrize(
    ("dependency", "status", "kind", "is_watchdog_away", "broken"),
    [
        ("afterok", 0, "xid79", False, []),
        ("afterok", 1, "xid79", True, ["dependent"]),
        ("afterany", 3, "xid79", False, []),
        ("afterany", 1, "xid79", False, ["dependent"]),
        ("afterany", 1, "xid79", True, []),
        ("afterany", 1, "freeze", False, []),
        ("afterany", None, "freeze", True, ["dependent"]),
    ],
)
def test_a_dependent_waits_for_its_parents_true_end(dependency, status, kind, is_watchdog_away, broken):
    story = Story()
    story.deeds.orders["b"] = Order(parent="a", dependency=dependency)
    story.run()
    story.fault(kind)
    if is_watchdog_away:
        story.deeds.disturb("watchdog")
    if status is not None:
        story.write("end", status)
    story.write("begin", "n3", name="b")
    story.show("RUNNING", name="b")
    assert story.broken == broken


@pytest.mark.parametrize(("has_run_elsewhere", "broken"), [(False, []), (True, ["requeue", "rerun"])])
def test_only_a_job_that_was_cancelled_in_its_lost_launch_may_come_back_held(has_run_elsewhere, broken):
    story = Story()
    story.fault("freeze")
    story.show("RUNNING", gpus=ON_BOTH)
    if has_run_elsewhere:
        story.write("begin", "n3", 1)
        story.show("RUNNING", 1, {"n3": [0]})
    story.order.cancelled_s = story.now_s
    story.show("PENDING", 1 + has_run_elsewhere, reason="launch_failed_requeued_held")
    assert (story.broken, bool(story.judge.held_by_slurm)) == (broken, not broken)


@pytest.mark.parametrize(
    ("kind", "running_s", "broken"), [("xid79", 0, []), ("xid79", 4, ["rerun"]), ("cable-cut", 4, [])]
)
def test_a_completion_may_be_missed_only_in_the_instant_of_the_requeue_or_in_an_outage(kind, running_s, broken):
    story = Story()
    story.run()
    story.fault(kind)
    story.write("end", 0)
    story.show("RUNNING", gpus=ON_BOTH, for_s=running_s)
    story.show("PENDING", 1)
    assert story.broken == broken


@pytest.mark.parametrize(("kind", "broken"), [("power-loss", []), ("xid79", ["rerun"])])
def test_an_end_that_waits_for_slurmctld_can_be_lost_with_its_node(kind, broken):
    story = Story()
    story.run()
    story.write("end", 0)
    story.fault(kind)
    story.show("RUNNING", gpus=ON_BOTH)
    story.show("PENDING", 1)
    assert story.broken == broken


@pytest.mark.parametrize(
    ("was_away", "was_drained", "broken"), [(True, False, []), (False, False, ["lost"]), (True, True, ["lost"])]
)
def test_a_failed_launch_may_stay_failed_only_if_the_watchdog_could_not_see_the_outage(was_away, was_drained, broken):
    story = Story()
    story.fault("cable-cut", "n2", was_drained=was_drained)
    story.run()
    if was_away:
        story.deeds.touch("watchdog", story.now_s)
    story.write("end", 1)
    story.show("FAILED", for_s=RESCUED_S + 3)
    assert story.broken == broken


@pytest.mark.parametrize(
    ("kind", "dependency", "reason", "is_left"),
    [
        ("freeze", "afterany", "Resources", True),
        ("freeze", "afterany", "Dependency", False),
        ("freeze", "afterok", "DependencyNeverSatisfied", False),
        ("xid79", "afterany", "Resources", False),
    ],
)
def test_a_crashed_job_may_stay_failed_only_for_a_successor_that_an_outage_freed(kind, dependency, reason, is_left):
    story = Story()
    story.deeds.orders["b"] = Order(parent="a", dependency=dependency)
    story.run()
    story.fault(kind)
    story.write("end", 1)
    story.show("PENDING", name="b", reason=reason)
    story.show("FAILED")
    assert story.judge.is_finished("a") == is_left
