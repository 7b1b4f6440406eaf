"""What a real agent tells the watchdog about itself."""

import signal

import pytest

from slurm_power.wire.messages import Finding, Heartbeat

XID = "NVRM: Xid (PCI:0000:18:00): "


def test_a_node_is_checked_only_against_a_baseline(watched):
    watched.is_replying = False
    watched.start().heartbeat(lambda heartbeat: heartbeat.shape and heartbeat.shape.get("gpus") == 4)
    assert not watched.heartbeat().is_checked
    watched.is_replying = True
    heartbeat = watched.well()
    assert (heartbeat.node, heartbeat.boot_id, heartbeat.baseline) == ("n1", "first", str(watched.revision))
    assert (heartbeat.gpu_uuids, heartbeat.reset_at) == (tuple(map(watched.uuid, range(4))), {})

    watched.baseline, watched.revision = {}, watched.revision + 1
    watched.well()
    watched.until("the baseline to be learned again", lambda: watched.baseline.get("gpus") == 4)
    assert watched.got(Finding) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_agent_says_goodbye_last(watched, number):
    watched.start().well()
    watched.agent.send_signal(number)
    assert watched.agent.wait(30) == 0  # with nobody reading, and so no receipt
    watched.until("the goodbye", lambda: watched.got(Heartbeat, is_goodbye=True))
    assert watched.messages[-1].is_goodbye


def test_with_the_mode_off_it_says_goodbye_and_finds_nothing(watched):
    watched.start().well()
    watched.configure(mode="off")
    watched.heartbeat(is_goodbye=True)
    watched.log(XID + "48, DBE")
    watched.set(1, is_lost=1)
    for _ in range(3):
        assert watched.heartbeat().is_goodbye
    assert watched.got(Finding) == []
    watched.configure()
    watched.heartbeat(faults=("gpu-lost 0000:26:00",))
    assert watched.finding().code == "gpu-lost"


def test_a_standing_fault_is_in_each_heartbeat_until_its_gpu_is_reset(watched):
    """https://github.com/NVIDIA/DCGM/issues/263"""
    watched.start().well()
    watched.set(1, recovery_action=1)
    finding = watched.finding(code="gpu-recovery")
    assert (finding.check, finding.action, finding.remedy) == ("gpu-recovery", "requeue", "reset")
    assert (finding.is_persistent, finding.boot_id, "slurm-power reset" in finding.advice) == (True, "first", True)
    assert watched.heartbeat().faults == (finding.key,)
    watched.set(1, recovery_action=0)
    reset_at = watched.well().reset_at
    assert list(reset_at) == [finding.gpu_uuid]
    assert reset_at[finding.gpu_uuid] > finding.time


def test_a_repair_shows_after_a_logged_fault_and_outlives_the_agent_but_not_the_boot(watched):
    watched.start().well()
    watched.log(XID + "63, Row Remapper")
    finding = watched.finding(code="xid63")
    assert (finding.check, finding.is_persistent, finding.boot_id) == ("kernel-log", False, "first")
    watched.repair()
    reset_at = watched.heartbeat(lambda heartbeat: heartbeat.reset_at).reset_at
    assert reset_at[finding.gpu_uuid] > finding.time
    watched.kill()
    assert watched.start().well().reset_at == reset_at
    watched.kill()
    (watched.folder / "n1/boot_id").write_text("second")
    assert watched.start().well().reset_at == {}


def test_an_observed_check_is_told_but_holds_nothing_and_one_that_is_off_is_silent(watched):
    watched.configure('[checks]\nobserve = "gpu-recovery"\noff = ["remap", "kernel-log"]')
    watched.start().well()
    watched.log(XID + "48, DBE")
    watched.set(0, recovery_action=1, is_remap_pending=1)
    watched.finding(code="gpu-recovery")
    watched.hook("epilog")
    watched.well()
    assert watched.serious_codes() == {"gpu-recovery"}


def test_heartbeats_go_on_while_nvml_hangs_and_the_hang_is_a_finding(watched):
    """https://github.com/NVIDIA/NVSentinel/issues/1576"""
    watched.start().well()
    watched.set(None, is_hung=1)
    assert watched.finding(code="inconclusive").action == "ignore"
    assert watched.finding(code="nvml-hang").action == "drain"
    assert not watched.heartbeat(faults=("nvml-hang",)).is_checked
    watched.repair()
    watched.well()


def test_an_unreadable_kernel_log_only_alerts_and_leaves_the_node_unchecked(watched):
    (watched.folder / "n1/kernel.log").unlink()
    assert watched.start().finding(code="inconclusive", check="kernel-log").action == "ignore"
    assert not watched.heartbeat(shape=None).is_checked
    watched.log("here now")
    watched.well()
