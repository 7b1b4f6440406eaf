import json

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import cluster, faults
from slurm_power.lab.layout import Lab


def test_a_lab_from_before_the_bmcs_opens_and_asks_for_a_restart_before_a_power_fault(tmp_path):
    ports = {"slurmctld": 12176, "meters": 12177, "n1": 12189}
    stored = {"nodes": 1, "gpus": 2, "mode": "enforce", "has_tree": True, "ports": ports, "run_dir": f"{tmp_path}/run"}
    (tmp_path / "lab.json").write_text(json.dumps({"version": 1, "data": stored}))
    (tmp_path / "run").mkdir()
    lab = Lab(tmp_path)
    assert (lab.spec.node_names, lab.spec.gpus, lab.spec.ports) == (["n1"], 2, ports)
    with pytest.raises(SlurmPowerError, match="an older slurm-power started this lab"):
        faults.inject(lab, "n1", "power-loss")
    cluster.down(lab)
    assert not (tmp_path / "run").exists()
