"""A real agent's probes, on emulated hardware."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from slurm_power.agent.probes.program import Program
from slurm_power.files import write_atomically
from slurm_power.lab import gpu_board
from slurm_power.lab.services import is_alive
from slurm_power.wire.messages import Diagnostics, Finding
from tests.agent.watched import QUICK

IMPATIENT = QUICK + "\ntimeout_s = 1"


def mount(watched):
    return f'[checks.storage]\nmounts = "{watched.folder}/%n/scratch"\n'


def command(name, script, *more):
    argv = json.dumps(["sh", "-c", script])
    return "\n".join(["[[checks.command]]", f'name = "{name}"', f"argv = {argv}", "interval_s = 0.2", *more, ""])


def test_each_fault_of_the_lab_drains_until_it_is_repaired(watched):
    watched.configure(mount(watched))
    watched.start().well()
    for kind, check, key, remedy in [
        ("ecc", "ecc", "ecc-uncorrected 0000:26:00", "reset"),
        ("ecc-storm", "ecc", "ecc-rate 0000:26:00", "reset"),
        ("ecc-sram", "ecc", "ecc-sram 0000:26:00", "replace the GPU"),
        ("remap-pending", "remap", "remap-pending 0000:26:00", "reset"),
        ("remap-failed", "remap", "remap-failed 0000:26:00", "replace the GPU"),
        ("nvlink-down", "nvlink", "nvlink-down 0000:26:00", "reset"),
        ("pcie-narrow", "pcie", "pcie-narrow 0000:26:00", "reboot"),
        ("hw-slowdown", "slowdown", "hw-slowdown 0000:26:00", "inspect"),
        ("power-brake", "slowdown", "power-brake 0000:26:00", "inspect"),
        ("ib-down", "infiniband", "ib-down 0000:0c:00.0/1", "inspect"),
        ("ib-slow", "infiniband", "ib-slow 0000:0c:00.0/1", "inspect"),
        ("ib-flap", "infiniband", "ib-flapping 0000:0c:00.0/1", "inspect"),
        ("mount-lost", "mounts", f"mount-missing {watched.folder}/n1/scratch", "mount it"),
    ]:
        watched.fault(kind, 1)
        finding = watched.finding(key=key)
        assert (finding.check, finding.action, finding.remedy, finding.is_persistent) == (check, "drain", remedy, True)
        assert finding.gpu_uuid == (watched.uuid(1) if key.endswith("26:00") else None)
        assert watched.heartbeat().faults == (key,)
        watched.repair()
        watched.well()
    assert len(watched.got(Finding)) == 13


def test_odd_but_healthy_gpus_are_no_fault(watched):
    """Some NVLinks or none, our own power cap, lifetime counts, and a GPU that retires pages.

    https://github.com/Azure/azurehpc-health-checks/issues/162
    https://github.com/NVIDIA/NVSentinel/pull/1481
    https://github.com/NVIDIA/NVSentinel/pull/1708
    """
    watched.set(0, nvlinks=12, pcie_width=8)
    watched.set(1, nvlinks=0, slowdown=0x20)
    watched.set(2, lifetime_errors=400, uncorrected=3, corrected=9e7, corrected_per_s=10)
    watched.set(3, retires_pages=1, retired_pages=59)
    watched.board.load([0], 600)
    watched.start().well()
    watched.hook("prolog")
    assert watched.board.read()[0].draw_mw == 300_000
    for _ in range(4):
        assert watched.heartbeat().faults == ()
    assert watched.got(Finding) == []
    assert [watched.baseline.get(f"nvlinks 0000:{bus}:00") for bus in (18, 26, 34)] == [12, None, 18]

    watched.set(3, retired_pages=60, is_remap_pending=1)
    watched.heartbeat(faults=("pages-exhausted 0000:42:00", "remap-pending 0000:42:00"))


def test_splitting_a_gpu_is_no_fault_and_its_faults_reach_all_its_jobs(watched):
    """https://github.com/aws/aws-parallelcluster-cookbook/pull/3183
    https://github.com/NVIDIA/k8s-device-plugin/issues/1929
    """
    watched.start().well()
    watched.set(0, slices=2)
    slices = [f"MIG-{watched.uuid(0)[4:39]}{number}" for number in (1, 2)]
    for job_id, gpus in zip((7, 8, 9), (*slices, watched.uuid(1)), strict=True):
        watched.hook("prolog", job_id, gpus)
    for _ in range(3):
        watched.well()
    assert watched.got(Finding) == []
    watched.set(0, recovery_action=1)
    assert watched.finding(code="gpu-recovery").attempts == {7: 0, 8: 0}


def test_what_died_before_the_agent_started_is_missed_against_the_baseline(watched):
    """https://github.com/leptonai/gpud/issues/1085
    https://github.com/scitix/sichek/pull/115
    """
    watched.start().well()
    watched.kill()
    shutil.rmtree(watched.folder / "run")
    shutil.rmtree(watched.folder / "n1/infiniband/mlx5_1")
    watched.set(0, nvlinks=0)
    watched.set(None, count=3)
    watched.baseline["memory-mb"] += 65_536
    since = len(watched.messages)
    faults = ("gpu-missing", "ib-down 0000:0d:00.0/1", "memory-missing", "nvlink-down 0000:18:00")
    watched.start().heartbeat(faults=faults)
    assert [m for m in watched.messages[since:] if getattr(m, "is_checked", False) and not m.faults] == []

    watched.baseline, watched.revision = {}, watched.revision + 1
    watched.well()


def test_the_configured_count_of_gpus_needs_no_baseline(watched):
    watched.configure('[[hardware]]\nnodes = "n1"\ngpus = 8\ngpu_max = "700W"\noverhead = "1kW"')
    finding = watched.start().finding(code="gpu-missing")
    assert (finding.action, finding.evidence) == ("drain", "NVML lists 4 GPUs, but the node should have 8")


def test_a_gpu_that_leaves_the_list_is_lost(watched):
    watched.start().well()
    uuid = watched.uuid(3)
    watched.set(None, count=3)
    finding = watched.finding(code="gpu-lost")
    assert (finding.action, finding.gpu_uuid, finding.is_node_wide) == ("requeue", uuid, True)


def test_a_node_with_no_gpus_and_no_adapters_is_well(watched):
    (watched.folder / "n1/libnvidia-ml.so.1").unlink()
    shutil.rmtree(watched.folder / "n1/infiniband")
    assert watched.start().well().gpu_uuids == ()
    assert watched.got(Finding) == []


def test_renamed_adapters_and_virtual_functions_change_nothing(watched):
    """https://github.com/prometheus/procfs/pull/678"""
    watched.start().well()
    watched.kill()
    folder, baseline = watched.folder / "n1", watched.baseline
    for number in range(2):
        (folder / f"infiniband/mlx5_{number}").rename(folder / f"infiniband/ibp{9 - number}s0")
    gpu_board.set_port(folder, "mlx5_9", {"state": "4: ACTIVE", "link_layer": "InfiniBand"})
    (folder / "pci/0000:0c:00.2").mkdir()
    (folder / "pci/0000:0c:00.2/physfn").symlink_to("../0000:0c:00.0")
    (folder / "infiniband/mlx5_9/device").symlink_to("../../pci/0000:0c:00.2")
    watched.start().well()
    assert (watched.got(Finding), watched.baseline) == ([], baseline)


def test_an_upgraded_library_drains_and_the_caps_go_on(watched):
    """https://github.com/lyulyul/shine-cluster/issues/30"""
    watched.start().well()
    watched.fault("nvml-mismatch")
    assert watched.finding(code="nvml-mismatch").action == "drain"
    watched.hook("prolog")
    assert watched.board.read()[0].limit_mw == 300_000
    watched.kill()
    watched.start().heartbeat(faults=("nvml-mismatch",))
    assert {finding.action for finding in watched.got(Finding)} == {"drain"}
    watched.repair()
    watched.well()


def test_stalled_health_queries_hold_up_no_cap_and_pile_up_nothing(watched):
    """https://github.com/NVIDIA/gpu-monitoring-tools/issues/46"""
    watched.configure(timing=IMPATIENT)
    watched.start().well()
    children = psutil.Process(watched.agent.pid).children()
    watched.fault("nvml-stall")
    assert watched.finding(code="nvml-hang").action == "drain"
    watched.hook("prolog")
    assert watched.board.read()[0].limit_mw == 300_000
    assert psutil.Process(watched.agent.pid).children() == children
    assert not watched.heartbeat().is_checked
    watched.repair()
    watched.well()


def test_a_hung_mount_alerts_then_drains_and_piles_up_nothing(watched, monkeypatch):
    gate, stat = watched.folder / "hang", watched.folder / "stat"
    stat.write_text(f'#!/bin/sh\n[ -e {gate} ] && exec sleep 600\nexec {shutil.which("stat")} "$@"\n')
    stat.chmod(0o755)
    monkeypatch.setenv("PATH", f"{watched.folder}:{os.environ['PATH']}")
    watched.configure(mount(watched), timing=IMPATIENT)
    watched.start().well()
    gate.touch()
    assert watched.finding(code="inconclusive", check="mounts").action == "ignore"
    assert watched.finding(code="mount-hung").action == "drain"
    assert len(psutil.Process(watched.agent.pid).children()) <= 2  # One is NVML's.
    gate.unlink()
    watched.well()


def test_a_commands_exit_status_decides(watched):
    status = watched.folder / "status"

    def set_status(text):
        write_atomically(status, text.encode())  # With the file empty for a moment, the command would exit with 0.

    set_status("0")
    watched.configure(command("nhc", f"echo on %n; exit $(cat {status})", 'action = "requeue"'))
    watched.start().well()
    set_status("1")
    assert watched.finding(code="check-warned").action == "ignore"
    watched.well()
    set_status("2")
    fault = watched.finding(key="check-failed nhc")
    assert (fault.check, fault.action, fault.evidence) == ("nhc", "requeue", "sh exited with 2: on n1")
    set_status("3")
    watched.finding(code="inconclusive", check="nhc")
    assert watched.heartbeat(is_checked=False).faults == (fault.key,)
    set_status("0")
    watched.well()


def test_a_command_is_killed_with_its_children_and_that_only_alerts(watched):
    pids = watched.folder / "pids"
    watched.configure(
        command("slow", f"sleep 600 & echo $! >>{pids}; yes", "timeout_s = 0.5")
        + command("elsewhere", "exit 2", 'nodes = "n[2-9]"')
        + '[[checks.command]]\nname = "absent"\nargv = ["/no/such; program"]'
    )
    assert "sh did not end in 0.5 s" in watched.start().finding(check="slow").evidence
    assert watched.finding(check="absent").evidence == "cannot run /no/such; program: No such file or directory"
    first = int(pids.read_text().split()[0])
    watched.until("its child to die", lambda: not psutil.pid_exists(first) or not is_alive(psutil.Process(first)))
    watched.until("more runs", lambda: len(pids.read_text().split()) > 2)
    assert [finding.action for finding in watched.got(Finding)] == ["ignore"] * 2
    watched.agent.terminate()
    watched.finish(watched.agent)


def test_a_command_that_is_still_writing_at_its_deadline_has_timed_out(monkeypatch):
    wait = subprocess.Popen.wait
    # As on a busy node, where the command runs on before the agent does.
    monkeypatch.setattr(subprocess.Popen, "wait", lambda child, timeout_s: time.sleep(0.2) or wait(child, timeout_s))
    assert Program(["yes"], "n1").run(0.05).how == "yes did not end in 0.05 s"


def test_a_command_for_idle_nodes_waits_for_the_job(watched):
    broken = watched.folder / "broken"
    watched.configure(command("diag", f"test ! -e {broken}", "only_when_idle = true", "fault_exits = 1"))
    watched.start().well()
    watched.hook("prolog")
    watched.well()
    watched.well()
    broken.touch()
    for _ in range(3):
        watched.well()
    watched.hook("epilog")
    watched.finding(key="check-failed diag")


@pytest.mark.parametrize(
    ("kind", "code"), [("xid48", "gpu-recovery"), ("ecc", "ecc-uncorrected"), ("ib-down", "ib-down")]
)
def test_the_epilog_finds_what_no_timer_has_yet_and_names_its_job(watched, kind, code):
    watched.configure(timing="interval_s = 600", interval_s=600)
    watched.start().well()
    watched.hook("prolog", gpus="1")
    watched.fault(kind, 1)
    watched.hook("epilog")
    (finding,) = watched.got(Finding, code=code)
    assert finding.attempts == ({} if kind == "ib-down" else {7: 0})
    assert watched.board.read()[1].limit_mw == 700_000


def test_an_epilog_waits_for_the_receipt_but_not_for_ever_and_other_hooks_pass_it(watched):
    watched.configure(command("after", "echo fine", "at_epilog = true"))
    watched.start().well()
    watched.hook("prolog")
    watched.is_confirming = False
    watched.log("NVRM: Xid (PCI:0000:18:00): 48, DBE")
    epilog = watched.begin_hook("epilog")
    assert watched.finding(code="xid48").attempts == {7: 0}
    watched.until("the job's cap to end", lambda: watched.board.read()[0].limit_mw == 700_000)
    watched.hook("prolog", 8, "1")
    assert epilog.poll() is None
    watched.finish(epilog)
    assert watched.board.read()[1].limit_mw == 300_000


def test_a_dossier_follows_a_fault(watched):
    watched.log("from before the agent")
    watched.configure(command("nhc", "echo all is well"))
    watched.start().well()
    watched.log("NVRM: Xid (PCI:0000:26:00): 79, GPU has fallen off the bus.")
    watched.set(1, is_lost=1)
    files = watched.until("a dossier", lambda: watched.got(Diagnostics))[0].files
    assert files["kernel.log"].startswith("from before the agent\nNVRM: Xid")
    assert json.loads(files["findings.json"])[0]["code"] == "xid79"
    assert json.loads(files["gpus.json"])["readings"][1]["serial"] == watched.finding(code="xid79").gpu_serial
    health = json.loads(files["gpu-health.json"])
    assert (health["driver"], [gpu["vbios"] for gpu in health["gpus"]]) == ("emulated", ["00.00.00.00.01"] * 4)
    assert os.uname().release in files["versions.txt"]
    assert "mlx5_0 0000:0c:00.0/1: 4: ACTIVE" in files["infiniband.txt"]
    assert "all is well" in files["command-nhc.txt"]


def reset_command(watched):
    argv = [sys.executable, "-m", "slurm_power.lab.reset", f"{watched.folder}/%n", "%u"]
    return f"[checks.gpu]\nreset_command = {json.dumps(argv)}\nreset_stops = []\n"


def test_a_reset_waits_for_an_empty_node_and_is_done_once(watched):
    watched.set(1, limit_mw=600_000)  # the site's own
    watched.configure(reset_command(watched))
    watched.start().well()
    watched.hook("prolog")
    watched.set(1, recovery_action=1)
    watched.order = {"reset_uuids": (watched.uuid(1),), "reset_id": "a"}
    watched.finding(code="gpu-recovery")
    for _ in range(4):
        assert watched.heartbeat().faults
    watched.hook("epilog")
    assert list(watched.well().reset_at) == [watched.uuid(1)]
    assert watched.board.read()[1].limit_mw == 600_000
    assert watched.events("remedy_failed") + watched.events("nvml_unavailable") == []

    watched.kill()
    watched.set(1, recovery_action=1)
    watched.start().heartbeat(is_checked=True)
    for _ in range(4):
        assert watched.heartbeat(is_checked=True).faults


def test_a_reset_needs_the_sites_leave_and_its_failure_is_an_event(watched):
    watched.configure(reset_command(watched), remedies="reboot")
    watched.start().well()
    watched.order = {"reset_uuids": (watched.uuid(1), "--all"), "reset_id": "a"}
    watched.set(1, is_lost=1)
    for _ in range(4):
        watched.heartbeat()
    assert watched.events("remedy_failed") == []
    watched.configure(reset_command(watched))
    watched.until("two events", lambda: len(watched.events("remedy_failed")) == 2)
    lost, unknown = (event.summary for event in watched.events("remedy_failed"))
    assert ("cannot be reached" in lost, "no such GPU" in unknown) == (True, True)
    assert watched.heartbeat().reset_at == {}
