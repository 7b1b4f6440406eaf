"""journal-v1.json was written by the last release's decision code, in the middle of its work."""

import json
import shutil
from pathlib import Path

import pytest

from slurm_power.slurm.records import boosted
from slurm_power.watchdog.events import incident_details
from slurm_power.watchdog.journal import journal_file
from tests.watchdog.world import World

OLD = Path(__file__).with_name("journal-v1.json")


@pytest.fixture
def file(tmp_path):
    file = journal_file(tmp_path)
    file.path.parent.mkdir()
    shutil.copy(OLD, file.path)
    return file


def test_it_opens_whole_and_is_saved_as_version_2(file):
    old, journal = json.loads(OLD.read_text())["data"], file.load()
    assert [incident.phase for incident in journal.incidents.values()] == [
        "probation",
        "drained",
        "drained",
        "withheld",
        "withheld",
    ]
    for number, incident in old["incidents"].items():
        assert incident_details(journal.incidents[int(number)])["jobs"] == incident["fates"]
    assert (journal.strikes, journal.silent_agents, journal.tripped_limits) == (old["strikes"], ["n8"], ["drains"])
    assert {str(job): list(runs.values()) for job, runs in journal.requeued_at.items()} == old["requeued_at"]
    assert file.save(journal)
    assert (json.loads(file.path.read_text())["version"], journal_file(file.path.parents[1]).load()) == (2, journal)


def test_its_unfinished_recoveries_are_finished(file):
    world = World("max_drains = 3", nodes=8)
    world.journal, world.now, world.reservations = file.load(), 1040.0, {"slurm-power-job-7"}
    for incident in world.journal.incidents.values():
        if incident.reasons:
            down = ["DOWN"] if incident.node == "n3" else []
            world.set_node(incident.node, "DRAIN", *down, reason=incident.reasons[-1])
    world.run_job(7, "n2", "n7", attempt=1, nice=boosted(5), reservation="slurm-power-job-7")
    world.run_job(8, "n1", can_requeue=False)
    world.run_job(9, "n8", attempt=1, nice=boosted(0))
    world.settle()
    assert (world.details[7].nice, world.details[9].nice, world.reservations) == (5, 0, set())
    assert (world.kinds.count("restart"), world.did("requeue"), "not_requeued" in world.kinds) == (
        2,
        [],
        False,
    )


def test_a_file_that_only_claims_to_be_of_version_1_is_set_aside(file):
    file.path.write_text('{"version": 1, "data": {"incidents": 3}}')
    assert (file.load().incidents, file.path.with_suffix(".damaged").exists()) == ({}, True)
