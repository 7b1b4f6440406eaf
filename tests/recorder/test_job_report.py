from slurm_power.history.records import LimitSpan, Usage
from slurm_power.recorder.job_report import job_report, latest_job


def usage(node, attempt=0, at=0, uid=1, **more):
    return Usage(job_id=1, attempt=attempt, node=node, uid=uid, started_at=at, **more)


def test_energy_adds_up_over_nodes_but_seconds_do_not():
    limits = [LimitSpan(700, "site", 6), LimitSpan(500, "dimmer", 4)]
    records = [usage(node, attempt, at=attempt, energy_j=100, limits=limits) for attempt in (0, 1) for node in "ab"]
    report = job_report("1", records, [], {})
    assert (report["energy_j"], report["dimmed_s"]) == (400, 8)
    assert [limit["seconds"] for limit in report["limits"]] == [12, 8]


def test_unknown_energy_is_not_zero():
    assert job_report("1", [usage("a")], [], {})["energy_j"] is None


def test_an_earlier_job_with_the_same_id_is_left_out():
    ours = [usage("a", 0, at=10), usage("b", 1, at=20)]
    for earlier in (usage("a", at=1), usage("c", at=1, uid=2), usage("c", attempt=3, at=1)):
        assert latest_job([earlier, *ours]) == ours
