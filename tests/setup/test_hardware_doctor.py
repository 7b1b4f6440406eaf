"""`doctor --hardware` on one emulated node, with no Slurm and no agent."""

import json

import pytest
from click.testing import CliRunner

from slurm_power.agent.probes.gpu_history import inventory_file
from slurm_power.cli.doctor import doctor
from slurm_power.errors import SlurmPowerError
from slurm_power.lab.gpu_board import LIBRARY
from slurm_power.lab.hardware import apply_fault


@pytest.fixture
def run_doctor(board, tmp_path):
    (tmp_path / "kernel.log").write_text("")
    (tmp_path / "c.toml").write_text(
        f'[paths]\nrun = "{tmp_path}/run"\nstate = "{tmp_path}/state"\n[slurm]\nbin = "{tmp_path}"\n'
        f'[agent]\nnvml_library = "{tmp_path}/%n/{LIBRARY}"\nkernel_log = "{tmp_path}/kernel.log"\n'
        f'interval_s = 60\nnvml_timeout_s = 60\n[checks.infiniband]\nsysfs = "{tmp_path}/%n/infiniband"\n'
    )

    def run(*options):
        arguments = ["--hardware", "--json", "--node", "n1", "--config", str(tmp_path / "c.toml"), *options]
        result = CliRunner().invoke(doctor, arguments, catch_exceptions=False)
        report = json.loads(result.stdout)
        assert result.exit_code == bool(report["faults"])
        return report["checks"]

    return run


def messages(checks, *levels):
    return [check["message"] for check in checks if check["level"] in levels]


def test_it_times_every_call_and_changes_nothing(run_doctor, board, tmp_path):
    with board.edit() as state:
        state.read_us = 1000
    before = (tmp_path / "n1/board").read_bytes(), set(tmp_path.rglob("*"))
    checks = run_doctor()
    assert ((tmp_path / "n1/board").read_bytes(), set(tmp_path.rglob("*"))) == before
    assert messages(checks, "fault", "warning") == []
    calls = {check["name"].removeprefix("nvmlDeviceGet"): check for check in checks if check["check"] == "call"}
    assert {"PowerUsage", "EnforcedPowerLimit", "GpuFabricInfoV", "TotalEccErrors", "NvLinkState"} <= calls.keys()
    assert calls["PowerUsage"]["median_ms"] >= 1
    assert (calls["NvLinkState"]["level"], calls["Temperature"]["level"]) == ("ok", "note")


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        ("gpu-lost", "gpu-lost"),
        ("imex-lost", "gpu-recovery"),
        ("fabric-pending", "fabric-pending"),
        ("remap-failed", "remap-failed"),
        ("nvlink-down", "nvlink-down"),
        ("nvml-mismatch", "nvml-mismatch"),
    ],
)
def test_it_says_what_would_drain(run_doctor, board, tmp_path, kind, code):
    (folder := tmp_path / "run/node/n1").mkdir(parents=True)
    inventory_file(folder).save({"nvlinks 0000:18:00": 18})
    with board.edit() as state:
        apply_fault(state, kind, state.gpus[0])
    assert [check["code"] for check in run_doctor() if "would drain the node" in check["message"]] == [code]


def test_it_warns_of_an_outside_limit_and_of_a_logged_fault(run_doctor, board, tmp_path):
    (tmp_path / "kernel.log").write_text("NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.\n")
    with board.edit() as state:
        apply_fault(state, "external-limit", state.gpus[1])
    limit, logged = messages(run_doctor(), "warning")
    assert "gpu1 enforces 500 W, below its own limit of 700 W" in limit
    assert logged.startswith("xid79 is in the log")


def test_no_cap_is_tried_unless_slurm_says_that_the_node_is_out(run_doctor, tmp_path):
    before = (tmp_path / "n1/board").read_bytes()
    assert [check["level"] for check in run_doctor("--try-cap") if check["check"] == "try-cap"] == ["fault"]
    assert (tmp_path / "n1/board").read_bytes() == before


def test_try_cap_alone_is_a_usage_error():
    assert CliRunner().invoke(doctor, ["--try-cap"]).exit_code == 2


def test_another_nodes_name_does_not_pass_for_this_hosts(run_doctor, tmp_path):
    (folder := tmp_path / "run/node/n2").mkdir(parents=True)
    (folder / "ledger.json").write_text("{}")
    with pytest.raises(SlurmPowerError, match="this host is n2, not n1"):
        run_doctor("--try-cap")
