"""The events are the watchdog's own, made by its decisions."""

import pytest
from msgspec.structs import replace

from slurm_power.history import period
from slurm_power.history.records import Event, LimitSpan, RunSummary
from slurm_power.watchdog.events import no_action_events
from tests.reports.records import DAY_S, HOUR_S, usage
from tests.watchdog.world import World

START = 1_700_000_000


def world_at(seconds, nodes=4):
    world = World(nodes=nodes)
    world.now = START + seconds
    return world


@pytest.fixture
def report(cli, recorder):
    def run(world, *options):
        recorder.store.add(world.events.values())
        recorder.store.add_jobs(world.jobs.values(), START)
        return cli("reliability", "-E", "2023-11-24T23:13:20", *options, "--json")  # ten days after START

    return run


@pytest.fixture
def two_jobs_hit(recorder):
    world = world_at(DAY_S)
    world.run_job(1, "n1", "n2")
    world.run_job(2, "n1")
    for _ in range(3):
        world.settle(world.finding(code="xid79", meaning="off the bus", is_node_wide=True))
    world.run_job(1, "n2", "n3", attempt=1)
    world.settle()
    recorder.store.add(usage(1, "n1 n2", START, DAY_S) + usage(2, "n1", START, DAY_S, account="ops"))
    recorder.store.add(usage(1, "n2 n3", START + DAY_S + 20, DAY_S, attempt=1) + usage(3, "n4", START, DAY_S, uid=2))
    return world


def test_a_storm_that_kills_two_jobs_is_one_failure(report, two_jobs_hit):
    found = report(two_jobs_hit)
    assert (found["failures"], found["fleet"], found["node_mtbf_days"]) == (1, 4, 40)
    assert [found["mttf"][key] for key in ("failures", "node_days", "runs", "censored_runs")] == [1, 5, 4, 2]
    assert [(row["cause"], row["runs_interrupted"]) for row in found["causes"]] == [("xid79 off the bus", 2)]
    stages = {row["stage"]: row for row in found["recovery"]}
    assert stages["restart"]["median_s"] == two_jobs_hit.event("restart").details["seconds"]
    assert (stages["repair"]["count"], stages["repair"]["unfinished"], found["down_share"]) == (0, 1, 9 / 40)
    jobs = [(job["job_id"], job["interruptions"], job["queued_s"]) for job in found["jobs"]]
    assert jobs == [("1", 1, 20), ("2", 1, 0), ("3", 0, 0)]


def test_a_repair_ends_the_outage(report, two_jobs_hit):
    two_jobs_hit.now += 2 * HOUR_S
    two_jobs_hit.set_node("n1", "IDLE")
    two_jobs_hit.settle()
    assert report(two_jobs_hit)["recovery"][-1]["median_s"] == pytest.approx(2 * HOUR_S, abs=60)


def test_a_later_period_has_the_downtime_but_not_the_failure(report, two_jobs_hit):
    found = report(two_jobs_hit, "--days", 5, "--fleet", 4)
    assert (found["failures"], found["jobs"], found["days"], found["down_share"]) == (0, [], 5, 0.25)


def test_an_account_has_only_the_faults_and_the_time_of_its_own_jobs(report, two_jobs_hit):
    found = report(two_jobs_hit, "-A", "OPS")
    assert (found["failures"], found["fleet"], found["node_mtbf_days"], len(found["jobs"])) == (1, None, 1, 1)
    assert report(two_jobs_hit, "-u", "2")["failures"] == 0


@pytest.mark.parametrize("private", [{"jobs"}, {"usage"}, {"jobs", "events"}, {"jobs", "nodes"}])
def test_private_data(cli, report, recorder, two_jobs_hit, private):
    recorder.private = private
    for recorder.uid, jobs, failures in ((1, ["1", "2"], 1), (2, ["3"], 0)):
        found = report(two_jobs_hit)
        assert ([job["job_id"] for job in found["jobs"]], found["failures"]) == (jobs, failures)
    assert cli("energy", "-u", "1", "--json")["jobs"] == []
    events, _ = recorder.store.period(0, 2e9).fault_events(None, 2, jobs_only=len(private) > 1)
    assert [event.kind for event in events] == ([] if len(private) > 1 else ["drain"])


def test_an_applications_own_xid_and_its_own_word_are_not_hardware(report, recorder):
    world = world_at(HOUR_S)
    world.run_job(1, "n1")
    recorder.store.add(no_action_events(world.finding(action="ignore", code="xid13", attempts={1: 0})))
    recorder.store.add(usage(1, "n1", START, HOUR_S))
    recorder.store.add_run(RunSummary(job_id=1, attempt=0, started_at=START, seconds=60, ending="node_fault"), 1)
    found = report(world)
    assert (found["failures"], found["endings"][0]["ending"]) == (0, "unconfirmed_fault")


def test_a_job_that_breaks_one_node_after_another_is_not_hardware(report, recorder):
    world = world_at(0, nodes=100)
    for attempt in range(world.config.watchdog.max_nodes_per_job):
        world.run_job(1, node := f"n{attempt + 1}", attempt=attempt)
        recorder.store.add(usage(1, node, world.now, 100, attempt=attempt))
        world.wait(90)
        world.settle(world.finding(node, attempts={1: attempt}))
    world.settle(world.finding("n9"))
    held = world.event("job_held")
    world.events[held.id] = replace(held, summary="")
    assert [node["node"] for node in report(world)["nodes"]] == ["n9"]


def test_a_drain_that_ends_no_job_is_a_failure_but_no_interruption(report, recorder):
    world = world_at(HOUR_S)
    world.run_job(1, "n1")
    world.settle(world.finding(action="drain", code="xid63", attempts={1: 0}))
    recorder.store.add(usage(1, "n1", START, HOUR_S + 30))
    found = report(world)
    assert (found["failures"], found["mttf"]["failures"], found["ettr"] > 0.99) == (1, 0, True)


def test_observe_mode_counts_faults_and_the_jobs_that_end_with_them(report, recorder):
    world = world_at(HOUR_S)
    world.config = world.config.model_copy(update={"mode": "observe"})
    for _ in range(3):
        world.settle(world.finding())
    recorder.store.add(usage(1, "n1", START, HOUR_S + 5) + usage(2, "n1", START, DAY_S))
    found = report(world)
    assert (set(world.kinds), found["failures"], found["recovery"]) == ({"would_drain"}, 1, [])
    assert {job["job_id"]: job["interruptions"] for job in found["jobs"]} == {"1": 1, "2": 0}


def test_the_wrappers_measurements_replace_the_assumptions(report, recorder):
    recorder.store.add(usage(1, "n1 n2", START, 1000))
    reported = {"steps": 101, "flops_per_step": 3.2e16, "startup_s": 150, "blocked_s": 50, "lost_s": 100}
    recorder.store.add_run(
        RunSummary(job_id=1, attempt=0, started_at=START, seconds=1000, ending="hang", **reported), 1
    )
    found = report(World())
    assert (found["ettr"], found["jobs"][0]["basis"], found["mfu"]) == (pytest.approx(0.7), "measured", None)
    assert "--peak-flops" in found["notes"][-1]
    assert report(World(), "--peak-flops", "1 PFLOPS")["mfu"] == pytest.approx(0.5)


@pytest.mark.parametrize("seconds", [5e-324, 1e-270])
def test_one_users_absurd_summary_does_not_spoil_the_report(cli, report, recorder, seconds):
    recorder.store.add(usage(1, "n1", START, 1000))
    reported = {"seconds": seconds, "steps": 2**53, "flops_per_step": 1e30}
    recorder.store.add_run(RunSummary(job_id=1, attempt=0, started_at=START, ending="hang", **reported), 1)
    assert report(World(), "--peak-flops", "1P")["jobs"][0]["mfu"] is None
    assert "<h1>" in cli("reliability", "--peak-flops", "1P", "--html", "-")


def test_one_users_many_summaries_do_not_push_out_anothers(report, recorder, monkeypatch):
    monkeypatch.setattr(period, "_MAX_SUMMARIES", 4)
    recorder.store.add(usage(1, "n1", START, 1000) + usage(2, "n2", START + 100, 1000, uid=2))
    for job, later_s in [*((1, n) for n in range(9)), (2, 100)]:
        reported = {"started_at": START + later_s, "seconds": 9, "ending": "finished", "startup_s": 1}
        recorder.store.add_run(RunSummary(job_id=job, attempt=0, **reported), job)
    assert [job["basis"] for job in report(World())["jobs"]] == ["measured"] * 2


def test_pages_of_any_size_give_the_same_report(cli, report, recorder, two_jobs_hit, monkeypatch):
    recorder.store.add(Event(kind="dim", summary="", node="n1", time=START + 5) for _ in range(5))
    recorder.store.add_run(RunSummary(job_id=1, attempt=0, started_at=START, seconds=9, ending="hang", startup_s=4), 1)
    whole = report(two_jobs_hit), cli("energy", "-E", "2023-11-20", "--json")
    monkeypatch.setattr(period, "PAGE_ROWS", 1)
    assert (report(two_jobs_hit), cli("energy", "-E", "2023-11-20", "--json")) == whole
    assert len(recorder.questions) > 25


def test_an_id_that_has_wrapped_round_is_another_job(cli, recorder):
    recorder.store.add(usage(1, "n1", START, 60) + usage(1, "n1", START + DAY_S, 60))
    assert [job["attempts"] for job in cli("energy", "--json")["jobs"]] == [1, 1]


@pytest.mark.parametrize("name", ["energy", "reliability"])
def test_an_empty_history(cli, recorder, name):
    assert cli(name, "--json")["jobs"] == []
    assert "From the history" in cli(name)
    assert "<h1>" in cli(name, "--html", "-")
    assert cli(name, "--csv", "--by", "job").startswith("job_id,")


def test_energy_by_job_user_and_account(cli, recorder):
    dimmed = [LimitSpan(400, "dimmer", 600), LimitSpan(350, "safe_cap", 300), LimitSpan(700, "site", 2700)]
    recorder.store.add(usage(1, "n1 n2", START, HOUR_S, uid=0, account="ml", limits=dimmed))
    recorder.store.add(usage(2, "n3", START, HOUR_S, uid=4_000_000, account="ml"))
    report = cli("energy", "--json")
    jobs = [(job["energy_j"] / 3.6e6, job["dimmed_s"], job["mean_gpu_w"]) for job in report["jobs"]]
    assert jobs == [(4, 900, 500), (2, 0, 500)]
    assert [row["user"] for row in report["users"]] == ["root", "4000000"]
    assert cli("energy", "--by", "account", "-h").split() == ["ml", "2", "12.0", "6", "500", "15m", "16.7%"]
    assert sum(row["energy_j"] for row in report["timeline"]) == pytest.approx(report["energy_j"])
    assert cli("energy", "-u", "root", "--json")["job_count"] == 1
    assert 'no user "no-such"' in cli("energy", "-u", "no-such", status=1)


def test_unknown_energy_is_never_zero(cli, recorder):
    recorder.store.add(usage(1, "n1", START, HOUR_S, energy_j=None) + usage(2, "n1", START + DAY_S, HOUR_S))
    recorder.store.add(usage(2, "n2", START + DAY_S, HOUR_S, energy_j=None) + usage(3, "n3", START + DAY_S, 0.01))
    assert [line.split("|")[5] for line in cli("energy", "-P", "-h").splitlines()] == [">2", "5.56e-06", "-"]
    report = cli("energy", "-E", "2023-11-15T12:00", "--json")
    assert (report["energy_j"], report["users"][0]["energy_j"], report["timeline"][0]["energy_j"]) == (None,) * 3
    assert "unknown" in cli("energy", "-E", "2023-11-15T12:00").splitlines()[2]
    assert cli("energy", "--json")["mean_gpu_w"] == pytest.approx(500)


def test_periods_add_up_across_a_long_job(cli, recorder):
    recorder.store.add(usage(1, "n1", START, 30 * DAY_S))
    edges = ("2023-01-01", "2023-11-20", "2023-12-01", "2024-01-01")
    parts = [cli("energy", "-S", edges[n], "-E", edges[n + 1], "--json") for n in range(3)]
    assert sum(part["energy_j"] for part in parts) == pytest.approx(2000 * 30 * DAY_S)
    assert (parts[1]["gpu_s"], parts[1]["energy_is_estimate"]) == (pytest.approx(4 * 11 * DAY_S), True)
