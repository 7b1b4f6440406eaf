"""Lines written after the format strings of Linux and of NVIDIA's drivers. The actions are model-labelled."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.config.load import ConfigError, parse_config
from slurm_power.faults.log_parser import MAX_MATCHES, LogParser, faults_in, worst_action
from slurm_power.faults.rules import LOG_RULES

XID = "NVRM: Xid (PCI:0000:18:00): "
SXID = "nvidia-nvswitch2: SXid (PCI:0000:86:00.0): "
MLX = "mlx5_core 0000:3b:00.1: "
PORT = "pcieport 0000:16:01.0: "
GONE = XID + "79, GPU has fallen off the bus."


def faults(text, actions=None):
    return faults_in(LogParser().scan(text.split("\n")), actions or {})


def verdicts(text, actions=None):
    return " ".join(f"{fault.code} {fault.action}" for fault in faults(text, actions))


def test_every_sample_line_gets_its_action(samples):
    rows = [json.loads(line) for line in (samples / "kernel/lines.jsonl").read_text().splitlines()]
    assert {row["kind"] for row in rows} == {"xid", "sxid", "other"}
    for row in rows:
        for text in (row["line"], row["line"].replace("\n", r"\x0a")):
            found = faults(text)
            assert worst_action(found) == row["action"], text
            if row["kind"] == "other":
                assert [f.pci for f in found if "xid" not in f.code] == [row["pci"]] * len(found), text
            else:
                pci = row["pci"].partition(".")[0] if row["kind"] == "xid" else row["pci"]
                assert [(f.code, f.pci) for f in found] == [(f"{row['kind']}{row['code']}", pci)], text


MESSAGES = {
    "NVRM: Xid (PCI:0000:18:00 GPU-I:01 GPU-CI:02): 94, pid=5, name=a, Contained: SM": "xid94 requeue",
    "NVRM: Xid (0000:18:00): 48, DBE": "xid48 requeue",
    XID + "45, pid=1, name=a, Ch 00000001 caused by previous Xid 79": "xid45 ignore",
    XID + "145, pid=1, name=a, Fatal XC0, RLW_REMAP Nonfatal XC0": "xid145 ignore",
    XID + "145, pid=1, name=Nonfatal, RLW_REMAP  Fatal   XC1 i0": "xid145 requeue",
    XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 01 (0x022505c6 0x00000000)": "xid149 requeue",
    XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 01 (0x026505c6 0x00000000)": "xid149 ignore",
    XID + "149, NETIR_LINK_EVT Fatal XC0 i0 Link 01 (0x02800011 0x00000000)": "xid149 ignore",
    XID + "74, NVLink: fatal error detected on link 2(0x0, 0x0, 0x10000, 0x0)": "xid74 requeue",
    XID + "74, NVLink: fatal error detected on link 2(0x800001, 0x0, 0x0, 0x0)": "xid74 ignore",
    XID + "74, NVLink: fatal error detected on link 2(0x800001, 0x0, 0x4, 0x0)": "xid74 requeue",
    XID + "74, pid=1, name=fatal, NVLink: non-fatal error on link 2": "xid74 drain",
    XID + "154, GPU recovery action changed from 0x1 (Reset) to 0x4 (Drain and Reset)": "xid154 drain",
    XID + "154, pid=1, name=a to 0x2, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)": "xid154 ignore",
    XID + "154, GPU recovery action changed from 0x0 (None) to 0x9 (New)": "xid154 ignore",
    "NVRM: GPU at 0000:18:00.0 has fallen off the bus.": "xid79 requeue",
    r"NVRM: The NVIDIA GPU 0000:18:00.0\x0aNVRM: installed in this system has\x0aNVRM: fallen off the bus": (
        "xid79 requeue"
    ),
    "NVRM: The NVIDIA GPU 0000:18:00.0 (PCI ID: 10de:1234) installed in this system is not supported": "",
    "NVRM: GPU at PCI:0000:18:00: GPU-00000000-0000-0000-0000-000000000079": "",
    "NVRM: GPU 0000:18:00.0: RmInitAdapter failed! (0x22:0x56:762)": "gpu-init ignore",
    XID + "167, pid=1, name=a, timeout": "xid167 drain",
    XID + "175, pid=1, name=a, Timeout after 45s of waiting for RPC response from GPU3 GSP!": "xid175 drain",
    **{
        f"{head} failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from f() @ mem.c:9": (
            "gpu-reset-required drain"
        )
        for head in (
            "NVRM: nvCheckOkFailedNoLog: Check",
            "NVRM nvAssertOkFailedNoLog: Assertion",
            "NVRM: GPU3 nvAssertOkFailedNoLog: Assertion",
            "NVRM: GPU3 src/utils/nvassert.c 213 nvAssertOkFailedNoLog 1772528400.000001: Assertion",
            "NVRM: GPU 0000:18:00.0: a call",
            "nvidia-uvm: uvm_gpu.c:90 add_gpu[pid:7] a_call()",
        )
    },
    "NVRM: nvAssertFailedNoLog: Assertion failed: (s == NV_OK) || (s == NV_ERR_RESET_REQUIRED) @ mem.c:9": "",
    "NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from f()": "",
    SXID + "12020, Fatal, Link 1 egress sequence ID error": "sxid12020 requeue",
    SXID + "12028, Non-fatal, Link 1 egress non-posted PRIV error": "sxid12028 ignore",
    MLX + "poll_health:1:(pid 0): Fatal error 3 detected": "mlx5-health drain",
    MLX + "device's health compromised - reached miss count": "mlx5-health drain",
    MLX + "print_health_info:1:(pid 0): synd 0x8: unrecoverable hardware error": "mlx5-health drain",
    MLX + "print_health_info:1:(pid 0): Health issue observed, EQ error, severity(2) CRITICAL:": "mlx5-health drain",
    MLX + "print_health_info:1:(pid 0): Health issue observed, EQ error, severity(3) ERROR:": "mlx5-firmware ignore",
    MLX + "print_health_info:1:(pid 0): PCI slot is unavailable": "mlx5-health drain",
    MLX + "synd 0x7: irisc not responding": "mlx5-firmware ignore",
    MLX + "print_health_info:1:(pid 0): ext_synd 0x0000": "",
    MLX + "firmware version: 28.39.1002": "",
    MLX + "wait_func:1:(pid 9): 2RST_QP(0x50a) timeout. Will cause a leak of a command resource": "mlx5-timeout drain",
    MLX + "mlx5_cmd_check:1:(pid 9): CREATE_MKEY(0x200) op_mod(0x0) failed, status limits exceeded": "",
    MLX + "Port module event[error]: module 0, Cable error, High Temperature": "mlx5-cable ignore",
    MLX + "mlx5_pcie_event:1:(pid 9): Detected insufficient power on the PCIe slot (27W).": "mlx5-power ignore",
    "mlx5_core 0000:3b:00.1 eth2: TX timeout detected": "mlx5-queue ignore",
    "EDAC MC3: 2 UE on DIMM_B2 (channel:1 slot:0)": "memory-uncorrected drain",
    "EDAC MC3: 12 CE memory scrubbing error on DIMM_B2 (channel:1 slot:0)": "memory-corrected ignore",
    "EDAC MC0: Giving out device to module skx_edac": "",
    "Memory failure: 0x1a2b3: recovery action for dirty LRU page: Recovered": "memory-uncorrected drain",
    "mce: Uncorrected hardware memory error in user-access at 1a2b3000": "memory-uncorrected drain",
    "mce: [Hardware Error]: CPU 3: Machine Check Exception: 5 Bank 4: b200000000070f0f": "mce-uncorrected drain",
    "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 6: ee0000000040110a": "mce-logged ignore",
    "[Hardware Error]: Uncorrected, software restartable error.": "mce-uncorrected drain",
    "[Hardware Error]: event severity: fatal": "mce-logged ignore",
    "{123}[Hardware Error]: event severity: fatal": "mce-uncorrected drain",
    "nvidia 0000:18:00.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible": "pcie-fatal drain",
    "nvme 0000:02:00.0: AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=x": "pcie-nonfatal ignore",
    MLX + "PCIe Bus Error: severity=Correctable, type=Physical Layer": "pcie-corrected ignore",
    PORT + "AER: Multiple Uncorrectable (Fatal) error message received from 0000:18:00.0": "pcie-fatal drain",
    PORT + "DPC: ERR_FATAL detected": "pcie-fatal drain",
    PORT + "DPC: containment event, status:0x000d, ERR_FATAL received from 0000:18:00.0": "pcie-fatal drain",
    "dpc 0000:16:01.0:pcie010: DPC ERR_FATAL detected, remove downstream devices": "pcie-fatal drain",
    PORT + "DPC: containment event, status:0x0003, ERR_NONFATAL received from 0000:18:00.0": "pcie-nonfatal ignore",
    PORT + "DPC: unmasked uncorrectable error detected": "pcie-nonfatal ignore",
    PORT + "DPC: enabled with IRQ 30": "",
    PORT + "DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+ SwTrigger+ RP PIO Log 4": "",
    PORT + "AER: device recovery failed": "",
    "nvme nvme2: Disabling device after reset failure: -19": "nvme-down drain",
    "nvme nvme2: I/O tag 7 (1007) opcode 0x2 (I/O Cmd) QID 4 timeout, aborting": "nvme-io ignore",
    "critical medium error, dev nvme1n1, sector 8 op 0x0:(READ)": "nvme-media drain",
    "md/raid1:md127: Disk failure on sdb1, disabling device.": "raid-degraded drain",
    "md/raid:md1: Cannot continue operation (2/4 failed).": "raid-failed drain",
    "EXT4-fs (nvme0n1p2): Remounting filesystem read-only": "filesystem-down drain",
    "EXT4-fs (loop3): Remounting filesystem read-only": "",
    "Kernel panic - not syncing: Fatal exception": "kernel-panic drain",
    "watchdog: BUG: soft lockup - CPU#4 stuck for 26s! [python:77]": "cpu-lockup ignore",
    "Out of memory: Killed process 77 (python)": "host-oom ignore",
    "** 12 printk messages dropped **": "log-gap ignore",
}
PREFIXES = [
    "",
    "    ",
    "[    5.000001] ",
    "[    5.000001][ T42] ",
    "[    5.000001] [    C3] ",
    "[    5.000001 <    0.000002>] ",
    "[Tue Mar  3 10:00:00 2026] ",
    "[Di Mär  3 10:00:00 2026] ",
    "[Mar 3 10:00] ",
    "[  +0.000004] ",
    "<4>[    5.000001] ",
    "<12>[    5.000001] ",
    "kern  :err   : [    5.000001] ",
    "2026-03-03T10:00:00,000001+01:00 ",
    "3,99,5000001,-;",
    "12,99,5000001,-,caller=T42;",
    "kernel: ",
    "Mar  3 10:00:00 n1 kernel: [    5.000001] ",
    "Mär 03 10:00:00.000001 n1.example kernel: ",
    *(
        f"{month} 03 10:00:00 n1 kernel: "
        for month in ("12月", " 3월", "Thg 3", "मार्च", "มี.ค.", "d\u2019abr.", "marraskuu")
    ),
    "n1:  3月 03 10:00:00.000001 kernel: ",
    "Mar 03 10:00:00 kernel: ",
    "Mar  3 10:00:00 n1 kern.warn kernel: ",
    "2026-03-03T10:00:00+0100 n1 kernel: ",
    "2026-03-03 10:00:00 n1 kernel: ",
    "Tue 2026-03-03 10:00:00 CET n1 kernel: ",
    "1772528400.000001 n1 kernel: ",
    "[    5.000001] n1 kernel: ",
    "[    5.000001] kernel: ",
    "<4>1 2026-03-03T10:00:00Z n1 kernel - - - ",
    "n1: [Tue Mar  3 10:00:00 2026] ",
    "/var/log/kern.log:12:Mar  3 10:00:00 n1 kernel: ",
    "n1: kern  :err   : [    5.000001] ",
]


@pytest.mark.parametrize(("message", "expected"), MESSAGES.items())
def test_each_format_is_read_after_every_prefix(message, expected):
    assert {prefix: verdicts(prefix + message) for prefix in PREFIXES} == dict.fromkeys(PREFIXES, expected)


def test_every_named_code_has_a_format():
    named = {key for key in LOG_RULES if "xid" not in key}
    assert named <= {rule.partition(" ")[0] for rule in MESSAGES.values()}


@pytest.mark.parametrize(
    "text",
    [
        "1,1,1,[42]: segfault at 0 ip 1 error 6 in ;" + GONE,
        "[[42]: segfault at 0 ip 1 error 6 in ]" + GONE,
        "6,9,100,-;kernel: " + GONE,
        r"6,9,100,-;a[42]: segfault at 0 in \x0a" + GONE,
        "6,9,100,-;EDAC MC0: 1 UE [42]: segfault at 0 in x on y",
        "[    5.000001] a[42]: segfault at 0 in x\n               " + GONE,
        "[    5.000001] a[42]: segfault at 0 in x\n               NVRM: fallen off the bus and is not responding",
        "[    5.000001] a[42]: in x\n               NVRM: The NVIDIA GPU 0000:18:00.0 has fallen off the bus",
        "audit: type=1400 name=1 " + GONE,
        "Mar  3 10:00:00 n1 mallory: " + GONE,
        "Mar  3 10:00:00 n1 mallory: kernel: " + GONE,
        "Mar  3 10:00:00 n1 mallory: [    5.000001] " + GONE,
        "Mar  3 10:00:00 n1 kernel[42]: " + GONE,
        "Mar  3 10:00:00 n1 " + GONE,
        "<13>Mar  3 10:00:00 n1 kernel: " + GONE,
        "mallory: " + GONE,
        " 3月 03 10:00:00 n1 mallory: 3月 03 10:00:00 n1 kernel: " + GONE,
        "<13>3月 03 10:00:00 n1 kernel: " + GONE,
        "6,9,100,-;NVRM: a[42]: segfault at 0 in Reset required [NV_ERR_RESET_REQUIRED]",
        "4,9,100,-;NVRM: API mismatch: the client has the version [NV_ERR_RESET_REQUIRED], but",
        "6,9,100,-;NVRM: [42]: segfault at 0 in [NV_ERR_RESET_REQUIRED]",
    ],
)
def test_text_that_is_not_the_kernels_own_does_not_count(text):
    assert faults(text) == []


@given(st.lists(st.sampled_from([*PREFIXES, *MESSAGES, "\n"]) | st.text(max_size=8), max_size=6))
def test_nothing_after_another_senders_name_counts_and_no_line_crashes(parts):
    text = "".join(parts)
    assert worst_action(faults(text)) in ("ignore", "drain", "requeue")
    assert faults("Mar  3 10:00:00 n1 app[7]: " + text.replace("\n", "#012")) == []


@pytest.mark.parametrize(
    ("outcomes", "action"), [(["failed"], "drain"), (["successful"], "ignore"), (["successful", "failed"], "ignore")]
)
def test_a_contained_link_drains_if_it_does_not_recover(outcomes, action):
    lines = [PORT + "DPC: containment event, status:0x1f01: unmasked uncorrectable error detected"]
    lines += ["pcieport 0000:99:01.0: AER: device recovery failed"]
    lines += [f"{PORT}AER: device recovery {outcome}" for outcome in outcomes]
    assert worst_action(faults("\n".join(lines))) == action


def test_lines_that_syslog_folded_are_counted():
    (fault,) = faults(
        f"Mar  3 10:00:00 n1 kernel: {GONE}\nMar  3 10:00:01 n1 kernel: message repeated 9 times: [ {GONE}]"
    )
    assert (fault.count, fault.hosts) == (10, ["n1"])


def test_past_the_limit_of_findings_the_worst_still_counts():
    lines = [f"NVRM: Xid (PCI:{number:04x}:18:00): 13, x" for number in range(2 * MAX_MATCHES)]
    found = faults("\n".join([*lines, GONE]))
    assert (len(found), found[0].code, sum(f.count for f in found)) == (MAX_MATCHES + 2, "xid79", len(lines) + 1)


def site(text):
    return parse_config("[kernel_log.actions]\n" + text).kernel_log.actions


@pytest.mark.parametrize(
    ("table", "message", "expected"),
    [
        ('"Xid 109" = "Ignore"', XID + "109, CTX SWITCH TIMEOUT", "xid109 ignore"),
        ('sxid12028 = "drain"', SXID + "12028, Non-fatal, Link 1", "sxid12028 drain"),
        ('sxid12028 = "drain"', SXID + "12028, Data {0x0}", "sxid12028 ignore"),
        ('sxid-fatal = "drain"', SXID + "20034, Fatal, Link 1", "sxid20034 drain"),
        ('xid145 = "ignore"\nxid145-fatal = "drain"', XID + "145, RLW Fatal XC0", "xid145 drain"),
        ('xid145-fatal = "drain"', XID + "145, RLW Nonfatal XC0", "xid145 ignore"),
        ('xid = "drain"', XID + "999, new", "xid999 drain"),
        ('xid = "drain"', XID + "13, x", "xid13 ignore"),
        ('xid154 = "drain"', XID + "154, changed from 0x1 (Reset) to 0x0 (None)", "xid154 ignore"),
        ('nvme-down = "requeue"', "nvme nvme0: controller is down; will reset", "nvme-down requeue"),
    ],
)
def test_the_sites_table_wins(table, message, expected):
    assert verdicts(message, site(table)) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('109 = "drain"', r"config:2: kernel_log.actions.109\b.*did you mean xid109\?"),
        ('nvme_down = "drain"', r'"nvme_down" is not a code.*did you mean nvme-down\?'),
        ('xid109 = "reboot"', r"config:2: kernel_log.actions.xid109: \"reboot\".*'ignore', 'drain' or 'requeue'"),
        ('xid109 = "drain"\nXID109 = "ignore"', "are the same code; remove one"),
        ('xid154-none = "drain"', "has recovered"),
    ],
)
def test_a_mistake_in_the_table_gets_its_place_and_a_next_step(table, message):
    with pytest.raises(ConfigError, match=message):
        site(table)
