"""From the kernel log to findings."""

import os
from collections import deque

import pytest

from slurm_power.agent.caps.node import NodeSnapshot
from slurm_power.agent.caps.state import Claim
from slurm_power.agent.health.findings import LoggedFaults
from slurm_power.agent.health.kernel_log import KernelLog, LogLine
from slurm_power.gpu.records import Gpu
from slurm_power.history.records import Usage

XID = "NVRM: Xid (PCI:0000:18:00): "
NOW = 1_000_000.0
UPTIME_S = 10_000


def view(*job_ids, started_at=0, **readings):
    gpu = Gpu(index=0, uuid="a", pci="0000:18:00", **readings)
    usages = [Usage(job_id=j, attempt=0, node="n1", uid=1, started_at=started_at, gpus=["a"]) for j in job_ids]
    return NodeSnapshot(gpus=(gpu,), known_gpus=(gpu,), claims=tuple(Claim(usage=usage) for usage in usages))


def found(*texts, seen=None, faults=None, now=NOW, actions=None):
    due = (faults or LoggedFaults("n1")).findings(map(LogLine, texts), seen or view(7), now, actions or {})
    return [finding for finding, _ in due]


class Ring:
    """Stands in for /dev/kmsg: each read gives one record, and a reader that was overtaken gets EPIPE once."""

    def __init__(self, folder, mocker):
        self._folder = folder
        self._records = deque()
        self._written = self._next = 0
        os.mkfifo(folder / "kmsg")
        real_read, inode = os.read, (folder / "kmsg").stat().st_ino
        mocker.patch("slurm_power.agent.health.kernel_log.time").monotonic.return_value = UPTIME_S
        mocker.patch("os.read", lambda fd, size: self._read() if os.fstat(fd).st_ino == inode else real_read(fd, size))

    def log(self, text, age_s=0):
        header = f"4,{self._written},{(UPTIME_S - age_s) * 10**6},-;"
        self._records.append(f"{header}{text}\n SUBSYSTEM=pci\n".encode())
        self._written += 1

    def overwrite(self, count):
        for _ in range(count):
            self._records.popleft()

    def reboot(self):
        self._records.clear()
        self._written = 0

    def _read(self):
        oldest = self._written - len(self._records)
        if self._next < oldest:
            self._next = oldest
            raise BrokenPipeError
        if self._next == self._written:
            raise BlockingIOError
        self._next += 1
        return self._records[self._next - 1 - oldest]

    def start_agent(self, boot_id="boot"):
        self._next = self._written - len(self._records)
        self._log = KernelLog(self._folder / "kmsg", self._folder / "cursor", boot_id)
        self._faults = LoggedFaults("n1")
        return self

    @property
    def log_handle(self):
        return self._log.handle

    def cycle(self, seen=None, *, commit=True):
        findings = [finding for finding, _ in self._faults.findings(self._log.read(), seen or view(7), NOW, {})]
        if commit:
            self._log.commit()
        return findings


@pytest.fixture
def ring(tmp_path, mocker):
    return Ring(tmp_path, mocker)


def codes(findings):
    return [finding.code for finding in findings]


def test_an_xid_that_stays_in_the_log_is_reported_once(ring):
    """https://github.com/Azure/azurehpc/pull/648"""
    ring.log(XID + "48, DBE")
    assert codes(ring.start_agent().cycle()) == ["xid48"]
    assert ring.cycle() == []
    assert ring.start_agent().cycle() == []


def test_a_restart_replays_nothing_and_misses_nothing(ring):
    """https://github.com/NVIDIA/NVSentinel/issues/1280"""
    ring.log(XID + "79, GPU has fallen off the bus.")
    ring.start_agent().cycle()
    ring.log(XID + "63, Row Remapper")
    assert codes(ring.start_agent().cycle()) == ["xid63"]


def test_lines_that_a_killed_agent_had_not_passed_on_are_read_again(ring):
    ring.log(XID + "48, DBE")
    ring.start_agent().cycle(commit=False)
    assert codes(ring.start_agent().cycle()) == ["xid48"]


def test_an_old_fault_keeps_its_time_and_blames_no_later_job(ring):
    """https://github.com/NVIDIA/NVSentinel/issues/1280"""
    ring.log(XID + "79, GPU has fallen off the bus.", age_s=3600)
    (finding,) = ring.start_agent().cycle(view(7, started_at=NOW - 60))
    assert (finding.time, finding.attempts) == (NOW - 3600, {})


def test_an_old_fault_does_not_hide_the_same_fault_now(ring):
    ring.log(XID + "48, DBE", age_s=3600)
    ring.log(XID + "48, DBE", age_s=2)
    assert sorted(finding.time for finding in ring.start_agent().cycle()) == [NOW - 3600, NOW - 2]


def test_a_record_that_we_saw_arrive_is_new_whatever_its_clock_says(ring):
    ring.start_agent().cycle()
    ring.log(XID + "48, DBE", age_s=3600)
    assert [finding.time for finding in ring.cycle()] == [NOW]


def test_the_log_is_judged_while_nvml_gives_no_answer():
    """https://github.com/Azure/azurehpc/pull/714"""
    known = view(7)
    hung = NodeSnapshot(known_gpus=known.known_gpus, claims=known.claims)
    (finding,) = found(XID + "119, Timeout waiting for RPC from GSP!", seen=hung)
    assert (finding.action, finding.gpu_index, finding.attempts) == ("requeue", 0, {7: 0})


def test_a_new_boot_is_read_from_its_start(ring):
    """https://github.com/NVIDIA/NVSentinel/issues/1532"""
    for _ in range(5):
        ring.log("from the boot before")
    ring.start_agent("first").cycle()
    ring.reboot()
    ring.log(XID + "79, GPU has fallen off the bus.", age_s=90)
    assert [(f.code, f.action) for f in ring.start_agent("second").cycle()] == [("xid79", "requeue")]


def test_a_gpu_that_fell_off_long_ago_and_is_still_gone_drains_the_node(ring):
    """https://github.com/NVIDIA/NVSentinel/issues/1532"""
    ring.log("NVRM: GPU 0000:2a:00.0: GPU has fallen off the bus.", age_s=3600)
    assert [(f.action, f.time) for f in ring.start_agent().cycle()] == [("drain", NOW)]


@pytest.mark.parametrize("restart", [False, True])
def test_records_overwritten_before_they_were_read_are_reported(ring, restart):
    """https://github.com/NVIDIA/NVSentinel/issues/1417"""
    ring.log("read in time")
    ring.start_agent().cycle()
    for text in ("lost", "lost", "lost", XID + "48, DBE"):
        ring.log(text)
    ring.overwrite(4)
    fault, gap = (ring.start_agent() if restart else ring).cycle()
    assert (fault.code, gap.code, gap.action) == ("xid48", "log-gap", "ignore")
    assert "3 printk messages" in gap.evidence


def test_off_the_bus_with_no_xid_is_found_across_reads():
    """https://github.com/NVIDIA/NVSentinel/issues/155"""
    faults = LoggedFaults("n1")
    assert found("NVRM: The NVIDIA GPU 0000:18:00.0", faults=faults) == []
    rest = (
        "NVRM: (PCI ID: 10de:2330) installed in this system has",
        "NVRM: fallen off the bus and is not responding to commands.",
    )
    assert [(f.code, f.gpu_index, f.action) for f in found(*rest, faults=faults)] == [("xid79", 0, "requeue")]


@pytest.mark.parametrize("xid", [79, 48])
def test_a_fault_on_a_gpu_that_cannot_be_looked_up_concerns_the_whole_node(xid):
    """https://github.com/DataDog/datadog-agent/pull/56293"""
    (finding,) = found(f"{XID}{xid}, text", seen=NodeSnapshot())
    assert (finding.action, finding.pci, finding.is_node_wide) == ("requeue", "0000:18:00", True)


def test_a_call_for_a_reset_is_laid_on_the_gpu_that_is_known_to_be_broken():
    line = "NVRM: GPU0 f: Check failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from g() @ a.c:1"

    def blamed(*texts, recovery_action=0, **more):
        gpus = (Gpu(index=0, uuid="b", pci="0000:01:00", recovery_action=recovery_action), *view().gpus)
        findings = found(*texts, seen=NodeSnapshot(gpus=gpus, known_gpus=gpus), **more)
        return [(f.gpu_uuid, f.action, f.remedy) for f in findings if f.code == "gpu-reset-required"]

    assert blamed(XID + "13, a job's own", line) == [(None, "drain", "reset")]
    assert blamed(line, recovery_action=1) == [("b", "drain", "reset")]
    faults = LoggedFaults("n1")
    assert blamed(line, XID + "119, timeout", faults=faults) == [("a", "drain", "reset")]
    assert blamed(line, faults=faults, now=NOW + 500) == [("a", "drain", "reset")]
    assert blamed(line, faults=faults, now=NOW + 5000) == [(None, "drain", "reset")]


def test_the_worst_xid_is_not_hidden_by_those_around_it():
    """https://github.com/NVIDIA/DCGM/issues/235"""
    assert codes(found(XID + "45, Ch 1", XID + "62, 0 0", XID + "45, Ch 2")) == ["xid62", "xid45"]


def test_an_unlisted_xid_is_only_an_event_unless_the_site_says_so():
    """https://github.com/NVIDIA/k8s-device-plugin/issues/234"""
    assert [f.action for f in found(XID + "999, new")] == ["ignore"]
    assert [(f.action, f.remedy) for f in found(XID + "999, new", actions={"xid999": "drain"})] == [
        ("drain", "inspect")
    ]


@pytest.mark.parametrize("xid", range(144, 151))
def test_the_severity_word_decides_an_nvlink_xid(xid):
    """https://github.com/leptonai/gpud/pull/1174"""
    actions = [found(f"{XID}{xid}, UNIT {word} XC0 i0 Link 01")[0].action for word in ("Nonfatal", "Fatal")]
    assert actions == ["ignore", "requeue"]


def test_an_xid_is_an_event_and_no_lasting_state():
    """https://github.com/NVIDIA/dcgm-exporter/issues/500"""
    faults = LoggedFaults("n1")
    (first,) = found(XID + "48, DBE", faults=faults)
    assert found(faults=faults, now=NOW + 3600) == []
    (second,) = found(XID + "48, DBE", faults=faults, now=NOW + 7200)
    assert (second.count, second.id != first.id) == (1, True)


def test_a_storm_is_one_finding_with_a_count():
    """https://github.com/NVIDIA/NVSentinel/issues/1120"""
    faults, findings = LoggedFaults("n1"), []
    lines = [f"{XID}95, pid={number % 29}, Uncontained" for number in range(10_000)]
    for cycle in range(80):
        # Its job is requeued early on, and the storm goes on without it.
        findings += found(*lines, seen=view(7) if cycle < 9 else view(), faults=faults, now=NOW + cycle / 5)
    assert [(f.count, f.attempts, f.is_node_wide) for f in findings] == [(10_000, {7: 0}, False)]
    (last,) = found(faults=faults, now=NOW + 20)
    assert (last.id, last.count) == (findings[0].id, 800_000)


def test_a_storms_new_count_is_no_first_finding_and_so_collects_no_diagnostics():
    faults, line = LoggedFaults("n1"), LogLine(XID + "95, Uncontained")
    due = [faults.findings(lines, view(7), NOW + at_s, {}) for lines, at_s in (([line], 0), ([line], 0.5), ([], 5))]
    assert [[(f.count, is_first) for f, is_first in each] for each in due] == [[(1, True)], [], [(2, False)]]


def test_a_job_that_lands_on_a_storm_is_reported_at_once():
    faults = LoggedFaults("n1")
    found(XID + "95, Uncontained", faults=faults)
    assert [f.attempts for f in found(XID + "95, Uncontained", seen=view(8), faults=faults)] == [{8: 0}]


def test_the_detail_lines_of_an_sxid_are_no_new_events():
    head = "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, "
    (finding,) = found(
        head + "Fatal, Link 3 LTSSM Fault Up", head + "Severity 1 Engine instance 03", head + "Data {0x0}"
    )
    assert (finding.action, finding.count, finding.is_node_wide) == ("requeue", 1, True)


class LogFile:
    def __init__(self, folder):
        self.path = folder / "log"
        self.restart()

    def restart(self):
        self._log = KernelLog(self.path, self.path.with_name("cursor"), "boot")

    def append(self, text):
        with self.path.open("a") as file:
            file.write(text)

    def read(self, times=1):
        texts = [line.text for _ in range(times) for line in self._log.read()]
        self._log.commit()
        return texts


def test_a_log_file_is_followed_across_restarts_half_lines_and_rotation(tmp_path):
    log = LogFile(tmp_path)
    log.append("from an earlier boot\n")
    assert log.read() == []
    log.append("one\rline\ntw")
    assert log.read() == ["one\rline"]
    log.append("o\n")
    log.restart()
    assert log.read() == ["two"]
    log.path.rename(tmp_path / "old")
    log.append("three\n")
    assert log.read(2) == ["three"]


def test_a_quiet_device_can_be_waited_on_and_a_busy_one_is_read_in_batches(ring):
    ring.start_agent().cycle()
    assert ring.log_handle is not None
    ring.log("new")
    ring.cycle()
    assert ring.log_handle is None


def test_a_file_is_polled_and_its_successor_is_read_from_the_start(tmp_path):
    path = tmp_path / "log"
    path.write_text("")
    log = KernelLog(path, tmp_path / "cursor", "boot")
    for _ in range(2):
        assert (log.read(), log.handle) == ([], None)
        with path.open("a") as file:
            file.write("new\n")
        assert log.read() == [LogLine("new")]
        path.rename(tmp_path / "old")
        path.write_text("first\n")
        assert log.read() + log.read() == [LogLine("first")]


def test_a_file_rotated_while_the_agent_was_down_is_a_gap_and_is_read_whole(tmp_path):
    log = LogFile(tmp_path)
    log.append("old\n")
    log.read()
    log.path.rename(tmp_path / "old")
    log.append(XID + "48, DBE\n")
    log.restart()
    assert codes(found(*log.read())) == ["xid48", "log-gap"]


def test_a_file_that_appears_later_is_read_whole(tmp_path):
    log = LogFile(tmp_path)
    with pytest.raises(FileNotFoundError):
        log.read()
    log.append("first\n")
    assert log.read() == ["first"]


def test_the_tail_of_a_huge_line_is_not_taken_for_a_line(tmp_path):
    log = LogFile(tmp_path)
    log.append("")
    log.read()
    log.append("x" * 2**22 + XID + "79, quoted\nnext\n")
    assert log.read(4) == ["x" * 8192, "next"]
