"""With no slurmctld to follow. tests/cluster/test_takeover.py has real ones."""

import socket

import pytest

from slurm_power.lab.cluster import wait_for
from slurm_power.service.daemon import Daemon
from slurm_power.service.hosts import own_index_in
from slurm_power.service.leader import Leadership

HERE = socket.gethostname().split(".")[0]


@pytest.fixture
def leadership(tmp_path, key):
    daemons = []

    def make(hosts, more=""):
        paths = f'key = "{tmp_path}/key"\nstate = "{tmp_path}/state"\nrun = "{tmp_path}/run"\n{more}'
        (tmp_path / "c.toml").write_text(f'[controller]\nhosts = "{hosts}"\n[paths]\n{paths}')
        daemons.append(Daemon("watchdog", tmp_path / "c.toml"))
        return Leadership(daemons[-1])

    yield make
    for daemon in daemons:
        daemon.stopping.set()


@pytest.mark.parametrize(
    ("hosts", "place"),
    [
        (["127.0.0.2", f"{HERE.upper()}.example.org"], 1),
        (["127.0.0.1", "127.0.0.2"], 0),
        (["127.0.0.2", "127.0.0.1"], 1),
        (["127.0.0.2", "127.0.0.3"], None),
    ],
)
def test_a_host_is_known_by_any_spelling_or_by_its_address(hosts, place):
    assert own_index_in(hosts) == place


def test_one_controller_acts_at_once_and_writes_nothing(leadership, tmp_path):
    assert leadership("127.0.0.1", f'shared = "{tmp_path}"').is_leader
    assert not (tmp_path / "watchdog").exists()


def test_with_no_shared_folder_only_the_first_acts(leadership):
    second, first = leadership("127.0.0.2,127.0.0.1"), leadership("127.0.0.1,127.0.0.2")
    wait_for("the first to act", lambda: second.is_leader or first.is_leader, 10)
    assert (first.is_leader, second.is_leader) == (True, False)


def test_a_missing_shared_folder_is_not_made(leadership, tmp_path, caplog):
    waiting = leadership("127.0.0.1,127.0.0.2", f'shared = "{tmp_path}/gone"')
    wait_for("the complaint", lambda: waiting.is_leader or "gone is missing" in caplog.text, 10)
    assert (waiting.is_leader, (tmp_path / "gone").exists()) == (False, False)
