import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, locked, make_folder
from slurm_power.service.daemon import Daemon


@pytest.fixture
def daemon(tmp_path, key, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("slurm_power.wire.spooled_sender.SpooledSender.start", lambda _: None)
    config = tmp_path / "c.toml"
    config.write_text(f'[paths]\nrun = "{tmp_path}/run"\nstate = "{tmp_path}/state"\nkey = "{tmp_path}/key"\n')
    return Daemon("agent", config, "n1")


def test_a_second_daemon_is_refused(daemon):
    with (
        locked(make_folder(daemon.run_dir) / "agent.lock", 0),
        pytest.raises(SlurmPowerError, match="another agent holds"),
        daemon.running(),
    ):
        pass


def test_another_busy_lock_is_not_blamed_on_a_second_daemon(daemon, tmp_path):
    other = tmp_path / "other.lock"
    with locked(other, 0), pytest.raises(LockBusyError, match=r"other\.lock"), daemon.running(), locked(other, 0):
        pass
