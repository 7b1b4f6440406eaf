import psutil

from slurm_power.agent.health import isolation
from slurm_power.config.load import parse_config
from slurm_power.lab.cluster import wait_for
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.uninstall import Uninstaller
from tests.agent.stepd import stepds


def test_jobs_that_a_killed_agent_had_suspended_are_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_STARTING_S", 0)
    folder = tmp_path / "run/node/unit"
    folder.mkdir(parents=True)
    with stepds() as start:
        stepd = psutil.Process(start("unit_7.0").pid)
        isolation.Suspension(folder, start.on_node, lambda _: None).suspend()
        wait_for("the suspension", lambda: stepd.status() == psutil.STATUS_STOPPED, 30)
        config = parse_config(f'[paths]\nrun = "{tmp_path}/run"')
        Uninstaller(InstallLayout(root=tmp_path, config=tmp_path / "none.toml"), print)._stop_daemons(config, [])
        wait_for("the job to go on", lambda: stepd.status() != psutil.STATUS_STOPPED, 30)
