"""The one table of fault codes: what each means, and the default action. The watchdog's questions about a code follow.

docs/reference/fault-codes.md is generated from these rules.
The meanings of Xids follow NVIDIA's catalog. Mapping its remedies to our three actions is our own judgement.
A key is a code, or a code and a variant: `xid149` covers `xid149-fatal`. `xid` and `sxid` stand for any number.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Action = Literal["ignore", "drain", "requeue"]
ACTIONS: tuple[Action, ...] = ("ignore", "drain", "requeue")  # mildest first
LOG_CHECK = "kernel-log"
ANY_CHECK = "*"


class Rule(NamedTuple):
    action: Action
    meaning: str
    remedy: str  # short enough for a drain reason
    advice: str
    is_node_wide: bool = False
    check: str = LOG_CHECK  # the check that finds it, by its name under [checks]
    code: str = ""  # It is filled in when the rule is looked up, since one rule can serve many codes.


_DEBUG = "The job's own fault: its user debugs it, with compute-sanitizer for one."
_RERUN = "Run the job again. If different jobs meet it on one GPU, run `dcgmi diag -r 3`."
_WATCH = "Nothing, unless it keeps coming; then tell the vendor."
_RESET = "Once the node is empty, run `slurm-power reset GPU` on it; reboot if that fails."
_RESET_ANY = "Once the node is empty, run `slurm-power reset GPU` on it, or `slurm-power reset all` if no GPU is named."
_REPLACE = "Reset the GPU with `slurm-power reset GPU`, and send `nvidia-bug-report.sh`'s output to the vendor."
_REBOOT = "Reboot the node. If it comes back, send `nvidia-bug-report.sh`'s output to the vendor."
_LINK = "Reset the GPUs and check `nvidia-smi nvlink -s`. If it comes back, have the link reseated."
_FOLLOW = "Nothing. If the GPU needs a reset, Xid 154 or NVML says so."
_PEERS = "Nothing: it clears once the node's jobs end. If it stays, check the NVLink switches and Fabric Manager."
_IMEX = "Once its jobs have ended, restart nvidia-imex on the node, and check `nvidia-imex-ctl -N`."
_ADAPTER = "Reboot the node. If it comes back, update the adapter's firmware or replace the adapter."
_FIRMWARE = "Check the port with `ibstat`. If it keeps coming, update the adapter's firmware."
_DIMM = "Find the module with `ras-mc-ctl --errors` or in the BMC's log, and replace it."
_BMC = "Read the BMC's log (`ipmitool sel elist`) for the part, and have it replaced."
_DRIVE = "Check the drive with `nvme smart-log`, and replace it if it shows errors or is gone."
_ARRAY = "See /proc/mdstat, replace the drive and rebuild the array."
_RETURN = "Send `nvidia-bug-report.sh`'s output to the vendor, and have the GPU replaced."
_RESEAT = "Reboot the node. If it stays, have the card reseated."
_FABRIC = "Read `journalctl -u nvidia-fabricmanager`; its version must be the driver's. In a rack, check the switches."
_CABLE = "Check the port with `ibstat` and `mlxlink`, then the cable and the switch's port."
_LOST_DIMM = "Find the module with `dmidecode -t memory` or in the BMC's log, and replace it."
_LOAD = "Load it, or rebuild it for this kernel."
_UPGRADE = "Once running jobs end, reboot to finish the upgrade."
_DIAGNOSE = "Reset it, then run `dcgmi diag -r 3`."
_COOLING = "Check the fans, the inlet and the supply."
_SUPPLY = "Check the power supplies and the BMC's log."
_MOUNT = "Mount it; `journalctl -b` may say why it is not."
_REMOUNT = "Check its server or drive, then mount it again."
_SERVER = "Check its server, and the network to it."
_UNSURE = "Read the evidence, and fix the check or turn it off."
_OUTPUT = "Read the command's output in the evidence, and follow the site's procedure."

WAIT, RESTART_IMEX = "wait", "restart IMEX"
NVLINK5_XIDS = range(144, 151)
_ENGINE_XIDS = (
    *(8, 11, 25, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 139),
    *range(96, 106),
    *range(126, 136),
)


def _xids(numbers: tuple[int, ...] | range, rule: Rule, variant: str = "") -> dict[str, Rule]:
    return {f"xid{number}{variant}": rule for number in numbers}


# Only these can be given another action under [kernel_log.actions].
LOG_RULES: dict[str, Rule] = {
    "xid13": Rule("ignore", "application fault", "", _DEBUG),
    "xid31": Rule("ignore", "application used a bad address", "", _DEBUG),
    "xid43": Rule("ignore", "application's channel stopped", "", _DEBUG),
    "xid137": Rule("ignore", "application broke NVLink's rules", "", _DEBUG),
    "xid45": Rule("ignore", "channels cleaned up", "", "Nothing: it follows a killed job, or another Xid."),
    **_xids(_ENGINE_XIDS, Rule("ignore", "engine error", "", _RERUN)),
    "xid32": Rule("ignore", "corrupt command stream", "", _RERUN),
    **_xids((37, 38, 44), Rule("ignore", "firmware or context switch error", "", _RERUN)),
    "xid92": Rule("ignore", "many corrected memory errors", "", _WATCH),
    "xid121": Rule("ignore", "corrected chip-to-chip link error", "", _WATCH),
    **_xids((157, 161), Rule("ignore", "no spare to retire a part to", "", "Tell the vendor.")),
    "xid163": Rule("ignore", "power smoothing switched off", "", "Check the cooling, unless Xid 162 follows."),
    "xid54": Rule("drain", "power cable missing", "inspect", "Have the GPU's power cables checked."),
    "xid61": Rule("drain", "micro-controller warning", "reset", _RESET),
    "xid63": Rule("drain", "memory row retired", "reset", _RESET),
    "xid109": Rule("drain", "context switch timeout", "reset", _RESET),
    **_xids(range(122, 126), Rule("drain", "flash access failed", "reset", _REPLACE)),
    "xid156": Rule("drain", "resource retired", "reset", _RESET),
    "xid167": Rule("drain", "fatal PCIe timeout", "reset", _RESET),
    "xid169": Rule("drain", "security processor halted", "reset", _RESET),
    "xid173": Rule("drain", "chip-to-chip link failed", "reset", _RESET),
    "xid175": Rule("drain", "memory subsystem error", "reset", _RESET),
    "xid46": Rule("requeue", "GPU stopped", "reset", _RESET),
    **_xids((48, 171, 172), Rule("requeue", "uncorrectable ECC error", "reset", _RESET)),
    "xid62": Rule("requeue", "micro-controller halted", "reset", _RESET),
    "xid64": Rule("requeue", "row remap failed", "reset, then replace", _REPLACE),
    # It takes NVLink and the driver's state with it, so no job on the node can be trusted to finish.
    "xid79": Rule("requeue", "off the bus", "reboot", _REBOOT, is_node_wide=True),
    "xid94": Rule("requeue", "contained memory error", "reset", _RESET),
    "xid95": Rule("requeue", "uncontained memory error", "reset", _RESET),
    "xid110": Rule("requeue", "security fault", "reset", _RESET),
    "xid119": Rule("requeue", "GSP timeout", "reset", _RESET),
    "xid120": Rule("requeue", "GSP error", "reset", _RESET),
    "xid136": Rule("requeue", "link training failed", "reset", _LINK),
    "xid140": Rule("requeue", "unrecovered ECC error", "reset", _REPLACE),
    "xid143": Rule("requeue", "failed to start", "reset", _REPLACE),
    "xid151": Rule("requeue", "key rotation failed", "reboot", _REBOOT),
    "xid155": Rule("requeue", "NVLink software error", "reset", _RESET),
    "xid158": Rule("requeue", "fatal timeout", "reset", _RESET),
    **_xids((74, *NVLINK5_XIDS), Rule("requeue", "fatal NVLink error", "reset", _LINK), "-fatal"),
    "xid74-nonfatal": Rule("drain", "NVLink error", "reset", _LINK),
    **_xids(NVLINK5_XIDS, Rule("ignore", "NVLink notice", "", _FOLLOW), "-nonfatal"),
    **_xids((74, 149), Rule("ignore", "NVLink error that NVIDIA rates harmless", "", _FOLLOW), "-harmless"),
    "xid154-reset": Rule("requeue", "needs a reset", "reset", _RESET),
    "xid154-reboot": Rule("requeue", "needs a reboot", "reboot", _REBOOT, is_node_wide=True),
    "xid154-bus": Rule("requeue", "needs a bus reset", "reboot", _REBOOT, is_node_wide=True),
    "xid154-peers": Rule("drain", "must stop peer traffic", WAIT, _PEERS),
    "xid154-imex": Rule("drain", "IMEX domain needs recovery", RESTART_IMEX, _IMEX),
    "xid154-idle": Rule("drain", "needs a reset when idle", "reset", _RESET),
    "xid154-other": Rule("ignore", "recovery action changed", "", "Look up the new value in NVIDIA's Xid catalog."),
    "xid154-none": Rule("ignore", "needs no recovery any more", "", "Nothing."),
    "xid": Rule("ignore", "notice", "", "Look it up in NVIDIA's Xid catalog."),
    "sxid-fatal": Rule("requeue", "fatal NVSwitch error", "reboot", _REBOOT, is_node_wide=True),
    "sxid-nonfatal": Rule("ignore", "NVSwitch notice", "", _WATCH),
    "gpu-init": Rule("ignore", "driver could not start the GPU", "", "Check that `nvidia-smi` lists every GPU."),
    "gpu-reset-required": Rule("drain", "driver asks for a reset", "reset", _RESET_ANY),
    "mlx5-health": Rule("drain", "network adapter failed", "reboot", _ADAPTER),
    "mlx5-timeout": Rule("drain", "network adapter's firmware hangs", "reboot", _ADAPTER),
    "mlx5-firmware": Rule("ignore", "network adapter's firmware met an error", "", _FIRMWARE),
    "mlx5-queue": Rule("ignore", "network queue stalled", "", _WATCH),
    "mlx5-cable": Rule("ignore", "network cable out, faulty or hot", "", "If the port is in use, check `mlxlink`."),
    "mlx5-power": Rule("ignore", "slot offers the adapter too little power", "", "Nothing, unless the link is slow."),
    "memory-uncorrected": Rule("drain", "uncorrected host memory error", "replace the DIMM", _DIMM),
    "memory-corrected": Rule("ignore", "corrected host memory error", "", _WATCH),
    "mce-uncorrected": Rule("drain", "uncorrected machine check", "inspect", _BMC),
    "mce-logged": Rule("ignore", "hardware error that the node survived or had before boot", "", _WATCH),
    "pcie-fatal": Rule("drain", "fatal PCIe error", "reboot", "Reboot. If it comes back, have the card reseated."),
    "pcie-nonfatal": Rule("ignore", "PCIe transfer failed", "", _WATCH),
    "pcie-corrected": Rule("ignore", "corrected PCIe error", "", _WATCH),
    "nvme-down": Rule("drain", "NVMe drive stopped", "inspect", _DRIVE),
    "nvme-media": Rule("drain", "NVMe drive lost data", "replace the drive", _DRIVE),
    "nvme-io": Rule("ignore", "NVMe request timed out or failed", "", _WATCH),
    "raid-failed": Rule("drain", "RAID array failed", "replace the drive", _ARRAY),
    "raid-degraded": Rule("drain", "RAID array lost a drive", "replace the drive", _ARRAY),
    "filesystem-down": Rule("drain", "local file system stopped", "repair", "Check the drive, then run `fsck`."),
    "kernel-panic": Rule("drain", "kernel panic", "inspect", "Read the lines before it, and the BMC's log."),
    "cpu-lockup": Rule("ignore", "a CPU was stuck", "", "Read the stack trace that follows for the driver at fault."),
    "host-oom": Rule("ignore", "node ran out of memory", "", "Check `ConstrainRAMSpace` and `MemSpecLimit`."),
    "log-gap": Rule("ignore", "kernel log lines were lost", "", "If it keeps coming, boot with `log_buf_len=16M`."),
}
RULES: dict[str, Rule] = {
    **LOG_RULES,
    "nvml-hang": Rule("drain", "driver does not answer", "reboot", _REBOOT, check="nvml"),
    "nvml-no-driver": Rule("drain", "driver is not loaded", "reboot", _LOAD, check="nvml"),
    "nvml-mismatch": Rule("drain", "driver and library differ", "reboot", _UPGRADE, check="nvml"),
    "gpu-lost": LOG_RULES["xid79"]._replace(check="gpu-count"),
    "gpu-missing": Rule("drain", "too few GPUs", "reboot", _RESEAT, check="gpu-count"),
    "gpu-unreadable": Rule("drain", "cannot be read", "reboot", _REBOOT, check="gpu-count"),
    # gpu-recovery takes the rules of Xid 154: see `recovery_rule` in nvidia.py.
    "fabric-pending": Rule(
        "drain", "GPUs have not joined the NVLink fabric", "start Fabric Manager", _FABRIC, check="fabric"
    ),
    "fabric-failed": Rule(
        "drain", "GPUs were refused by the NVLink fabric", "check Fabric Manager", _FABRIC, check="fabric"
    ),
    "ecc-uncorrected": Rule("drain", "new uncorrected ECC errors", "reset", _RESET, check="ecc"),
    "ecc-rate": Rule("drain", "storm of corrected ECC errors", "reset", _DIAGNOSE, check="ecc"),
    "ecc-sram": Rule("drain", "too many SRAM errors", "replace the GPU", _RETURN, check="ecc"),
    "remap-pending": Rule("drain", "bad memory awaits a reset", "reset", _RESET, check="remap"),
    "remap-failed": Rule("drain", "row remap failed", "replace the GPU", _RETURN, check="remap"),
    "pages-exhausted": Rule("drain", "too many retired pages", "replace the GPU", _RETURN, check="remap"),
    "nvlink-down": Rule("drain", "lost an NVLink", "reset", _LINK, check="nvlink"),
    "pcie-narrow": Rule("drain", "PCIe link is narrow", "reboot", _RESEAT, check="pcie"),
    "hw-slowdown": Rule("drain", "slowed by its hardware", "inspect", _COOLING, check="slowdown"),
    "power-brake": Rule("drain", "power brake is on", "inspect", _SUPPLY, check="slowdown"),
    "ib-down": Rule("drain", "port is down", "inspect", _CABLE, check="infiniband"),
    "ib-slow": Rule("drain", "port is slow", "inspect", _CABLE, check="infiniband"),
    "ib-flapping": Rule("drain", "link keeps dropping", "inspect", _CABLE, check="infiniband"),
    "mount-missing": Rule("drain", "not mounted", "mount it", _MOUNT, check="mounts"),
    "mount-broken": Rule("drain", "gives errors", "remount", _REMOUNT, check="mounts"),
    "mount-hung": Rule("drain", "does not answer", "inspect", _SERVER, check="mounts"),
    "disk-full": Rule("drain", "nearly full", "clean up", "Delete what finished jobs have left there.", check="disk"),
    "memory-missing": Rule("drain", "host memory has shrunk", "replace the DIMM", _LOST_DIMM, check="memory"),
    "check-failed": Rule("drain", "site's check failed", "inspect", _OUTPUT, check=ANY_CHECK),
    "check-warned": Rule("ignore", "site's check warns", "", _OUTPUT, check=ANY_CHECK),
    "inconclusive": Rule("ignore", "check could not tell", "", _UNSURE, check=ANY_CHECK),
}

# The timeouts, halts and errors of a GPU's engines and firmware, which a job's own code can bring about.
_JOBS_XIDS = (13, 31, 32, 37, 38, 43, 44, 45, 46, 61, 62, 109, 119, 120, 137, *_ENGINE_XIDS)
_FATAL = {key.partition("-")[0] for key, rule in LOG_RULES.items() if rule.action == "requeue"} | {"gpu-recovery"}


def is_gpu_fault(code: str) -> bool:
    return code.startswith(("xid", "sxid", "gpu-", "nvml-"))


def is_certain(code: str, action: Action) -> bool:
    """Whether the driver itself says that a GPU can run no job. A site's own rule or check may be mistaken."""
    if code in ("xid79", "gpu-lost", "fabric-pending", "fabric-failed"):
        return action != "ignore"
    return action == "requeue" and (code in _FATAL or code.startswith("sxid"))


def can_pass_by_itself(code: str, remedy: str) -> bool:
    """Whether it can end with nothing done to the hardware, which then was never at fault."""
    return code in ("nvml-hang", "fabric-pending") or remedy in (WAIT, RESTART_IMEX)


def can_follow_from_another(code: str, remedy: str) -> bool:
    """Whether a broken GPU can bring it about on its peers, so that repairing that GPU may end it."""
    return code in ("fabric-pending", "fabric-failed") or remedy in (WAIT, RESTART_IMEX)


def can_be_a_jobs_doing(code: str) -> bool:
    return code.startswith("xid") and code[3:].isdigit() and int(code[3:]) in _JOBS_XIDS


Actions = Mapping[str, Action]  # the site's, from [kernel_log.actions]

_SITE_ADVICE = "The site's config takes the node out for this; follow the site's procedure."


class LogMatch(NamedTuple):
    """The fault that one kernel log line reports."""

    code: str
    pci: str | None = None  # a GPU's has no function digit, as in Xid lines
    variant: str = ""
    is_detail: bool = False  # it adds to an earlier line, and is no new event


def rule_for(match: LogMatch, actions: Actions) -> Rule:
    """The most specific of the site's keys wins: code and variant, then code, then the general key such as `xid`."""
    suffix = f"-{match.variant}" if match.variant else ""
    exact_key, general_key = match.code + suffix, match.code.rstrip("0123456789") + suffix
    rule_key = exact_key if exact_key in LOG_RULES else general_key
    rule = LOG_RULES[rule_key]._replace(code=match.code)
    if match.is_detail or rule_key == "xid154-none":
        return rule
    action = next((actions[key] for key in (exact_key, match.code, rule_key) if key in actions), rule.action)
    if rule.action == "ignore" and action != "ignore":
        rule = rule._replace(remedy="inspect", advice=_SITE_ADVICE)
    return rule._replace(action=action)
