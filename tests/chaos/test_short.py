"""A minute of chaos on real Slurm. `make chaos` has the long run."""

import tempfile
from pathlib import Path

import pytest

from slurm_power.lab import cluster
from tests.chaos import upsets
from tests.chaos.plan import scripted
from tests.chaos.storm import Storm, report
from tests.chaos.stream import Request
from tests.chaos.supervisor import Supervisor
from tests.chaos.world import world_in

# From and until when, what, and to whom. The faults that take long to be noticed or mended are left out.
SCRIPT = (
    (4, 36, upsets.curtail, "rpp1", 85),
    (7, 22, upsets.break_node, "n3", "xid79"),
    (10, 26, upsets.jump_clock, "n1", -3600),
    (11, 24, upsets.kill, "dimmerd"),
    (13, 20, upsets.lock_history),
    (16, 16, upsets.cancel, "plain"),
    (18, 23, upsets.kill, "watchdog"),
    (22, 30, upsets.damage_history),
    (24, 40, upsets.upset_meter, "rpp1", "20%-low"),
    (27, 35, upsets.fill_disk, "controller"),
    (28, 36, upsets.cut_off, "agent:n2"),
    (30, 34, upsets.stop_slurmctld),
    (31, 37, upsets.spoil_config, "misspelt"),
    (33, 38, upsets.kill, "agent:n4"),
)
JOBS = (
    Request(30, nodes=2, gpus=4, cap_w=600),
    Request(20, gpus=2, tasks=2, options=("--exclude=n1,n2",)),
    Request(15, gpus=0, manner="fails", options=("--nodelist=n3",)),
    Request(2, gpus=0, dependency="afterany"),
)


@pytest.fixture
def world():
    with tempfile.TemporaryDirectory(prefix="slurm-power-test-") as folder, world_in(Path(folder), 900_000) as world:
        yield world


def test_no_promise_breaks(world):
    Storm(world, [JOBS]).run(scripted(*SCRIPT), peace_s=180)
    assert not world.judge.breaches, report(world)
    assert len(world.judge.jobs) == 5
    assert any(job.restarts for job in world.judge.jobs.values()), report(world)
    assert any("pwr:xid79" in text or "pwr:gpu-lost" in text for _, text in world.timeline)


def test_a_bad_config_excuses_a_daemon_that_refuses_to_start_but_not_one_that_dies(world):
    supervisor = Supervisor(world)
    for _ in upsets.spoil_config(world, "cut-short"):
        for _ in upsets.lose_node(world, "n4", "power-loss"):
            supervisor.look()
        assert "not TOML" in (world.lab.logs / "agent-n4.log").read_text()
        assert "slurmd:n4" in cluster.processes(world.lab)
        cluster.ask_service_manager(world.lab, "kill", "dimmerd")
        with (world.lab.logs / "dimmerd.log").open("a") as log:
            print("slurm-power: the config is not TOML", file=log)
        supervisor.look()
    assert list(world.judge.breaches) == [("crash", "dimmerd")]
