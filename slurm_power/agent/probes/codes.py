"""The action for each fault that a probe can show. docs/checks.md lists the same."""

from slurm_power.faults.rules import Rule

_RESET = "Once the node is empty, run `slurm-power reset GPU` on it; reboot if that fails."
_REPLACE = "Send `nvidia-bug-report.sh`'s output to the vendor, and have the GPU replaced."
_REBOOT = "Reboot the node. If it comes back, send `nvidia-bug-report.sh`'s output to the vendor."
_RESEAT = "Reboot the node. If it stays, have the card reseated."
_LINK = "Reset the GPUs and check `nvidia-smi nvlink -s`. If it stays, have the link reseated."
_FABRIC = "Read `journalctl -u nvidia-fabricmanager`; its version must be the driver's. In a rack, check the switches."
_CABLE = "Check the port with `ibstat` and `mlxlink`, then the cable and the switch's port."
_DIMM = "Find the module with `dmidecode -t memory` or in the BMC's log, and replace it."
_OUTPUT = "Read the command's output in the evidence, and follow the site's procedure."

# By check, then by code. gpu-lost and gpu-recovery take their rules from Xids 79 and 154.
RULES: dict[str, dict[str, Rule]] = {
    "nvml": {
        "nvml-hang": Rule("drain", "driver does not answer", "reboot", _REBOOT),
        "nvml-no-driver": Rule("drain", "driver is not loaded", "reboot", "Load it, or rebuild it for this kernel."),
        "nvml-mismatch": Rule(
            "drain", "driver and library differ", "reboot", "Once running jobs end, reboot to finish the upgrade."
        ),
    },
    "gpu-count": {
        "gpu-missing": Rule("drain", "too few GPUs", "reboot", _RESEAT),
        "gpu-unreadable": Rule("drain", "cannot be read", "reboot", _REBOOT),
    },
    "fabric": {
        "fabric-pending": Rule("drain", "GPUs have not joined the NVLink fabric", "start Fabric Manager", _FABRIC),
        "fabric-failed": Rule("drain", "GPUs were refused by the NVLink fabric", "check Fabric Manager", _FABRIC),
    },
    "ecc": {
        "ecc-uncorrected": Rule("drain", "new uncorrected ECC errors", "reset", _RESET),
        "ecc-rate": Rule("drain", "storm of corrected ECC errors", "reset", "Reset it, then run `dcgmi diag -r 3`."),
        "ecc-sram": Rule("drain", "too many SRAM errors", "replace the GPU", _REPLACE),
    },
    "remap": {
        "remap-pending": Rule("drain", "bad memory awaits a reset", "reset", _RESET),
        "remap-failed": Rule("drain", "row remap failed", "replace the GPU", _REPLACE),
        "pages-exhausted": Rule("drain", "too many retired pages", "replace the GPU", _REPLACE),
    },
    "nvlink": {"nvlink-down": Rule("drain", "lost an NVLink", "reset", _LINK)},
    "pcie": {"pcie-narrow": Rule("drain", "PCIe link is narrow", "reboot", _RESEAT)},
    "slowdown": {
        "hw-slowdown": Rule("drain", "slowed by its hardware", "inspect", "Check the fans, the inlet and the supply."),
        "power-brake": Rule("drain", "power brake is on", "inspect", "Check the power supplies and the BMC's log."),
    },
    "infiniband": {
        "ib-down": Rule("drain", "port is down", "inspect", _CABLE),
        "ib-slow": Rule("drain", "port is slow", "inspect", _CABLE),
        "ib-flapping": Rule("drain", "link keeps dropping", "inspect", _CABLE),
    },
    "mounts": {
        "mount-missing": Rule("drain", "not mounted", "mount it", "Mount it; `journalctl -b` may say why it is not."),
        "mount-broken": Rule("drain", "gives errors", "remount", "Check its server or drive, then mount it again."),
        "mount-hung": Rule("drain", "does not answer", "inspect", "Check its server, and the network to it."),
    },
    "disk": {"disk-full": Rule("drain", "nearly full", "clean up", "Delete what finished jobs have left there.")},
    "memory": {"memory-missing": Rule("drain", "host memory has shrunk", "replace the DIMM", _DIMM)},
}
# These belong to whichever check meets them.
INCONCLUSIVE = Rule("ignore", "check could not tell", "", "Read the evidence, and mend the check or turn it off.")
COMMAND_FAILED = Rule("drain", "site's check failed", "inspect", _OUTPUT)
COMMAND_WARNED = Rule("ignore", "site's check warns", "", _OUTPUT)
