"""Checks of this host's files and GPUs."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from slurm_power.config.include import ConfigFile
from slurm_power.config.schema import for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import Gpu
from slurm_power.service.shared import run_with_timeout
from slurm_power.setup import hooks
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, skipped, split_fix, warning
from slurm_power.setup.layout import untrusted_writer
from slurm_power.slurm.gres import read_gres_conf
from slurm_power.wire.key import load_key


def check_key(context: CheckContext) -> Iterator[CheckResult]:
    path = context.config.paths.key
    if context.roles == ["controller"] and not context.daemons:
        yield skipped("this backup controller runs no daemon of ours")
    elif context.roles == ["login"]:
        if os.path.lexists(path):
            yield warning(
                f"a login host has the cluster key, {path}, which it does not need",
                "delete it, unless that folder is shared with other hosts",
            )
    elif not context.is_privileged:
        yield skipped("only root can read the key")
    else:
        try:
            load_key(path)
        except SlurmPowerError as error:
            yield fault(*split_fix(str(error)))


def check_permissions(context: CheckContext) -> Iterator[CheckResult]:
    layout, paths = context.layout, context.config.paths
    ours = [layout.lib / name for name in (*hooks.HOOKS, hooks.LATE_PROLOG, hooks.PLUGIN, hooks.FILTER)]
    # The Slurm user chooses what Slurm runs as root anyway.
    trusted_uids = {context.site.slurm_uid}
    configs = [layout.config, *ConfigFile.read(layout.config).included()]
    existing = [path for path in (*configs, paths.key, paths.state, paths.run, *ours) if os.path.exists(path)]
    for problem in dict.fromkeys(filter(None, (untrusted_writer(path, trusted_uids) for path in existing))):
        yield fault(f"{problem}, and root trusts what is there", "chown it to root, and chmod go-w it")
    for path in (*configs, layout.lib / hooks.PLUGIN):
        if path.exists() and not path.stat().st_mode & 0o004:
            yield fault(f"users cannot read {path}, which their commands need", f"chmod a+r {path}")


def check_shared(context: CheckContext) -> Iterator[CheckResult]:
    folder = context.config.paths.shared
    if not folder:
        yield skipped("the config names no shared folder")
    elif not context.daemons:
        yield skipped("no daemon of ours runs here")
    elif not context.is_privileged:
        yield skipped("only root can see into the shared folder")
    else:
        yield from run_with_timeout(folder, lambda: list(_shared_faults(context, folder)))


def _shared_faults(context: CheckContext, folder: Path) -> Iterator[CheckResult]:
    unit = context.layout.units / "slurm-power-watchdog.service"
    if unit.exists() and f"ReadWritePaths=-{folder}\n" not in unit.read_text(errors="replace"):
        yield fault(f"the daemons' units do not let them write to {folder}", "run `slurm-power install`")
    if not folder.is_dir():
        yield fault(f"the shared folder {folder} is missing", "mount it, and run `slurm-power install`")
    # The units take away root's right to write in other users' folders.
    elif not os.access(folder, os.W_OK) or (unit.exists() and folder.stat().st_uid != 0):
        yield fault(f"the daemons cannot write to {folder}", "chown it to root, and mount it without root_squash")
    elif problem := untrusted_writer(folder, {context.site.slurm_uid}):
        yield fault(f"{problem}, and root trusts what is there", "chown it to root, and chmod go-w it")


def gpu_faults(node: str, gpus: list[Gpu]) -> Iterator[CheckResult]:
    for gpu in gpus:
        if gpu.error:
            yield fault(f"{node}: gpu{gpu.index} cannot be read: {gpu.error}", "see nvidia-smi and dmesg")
        elif gpu.limit_w is None or gpu.min_w == gpu.max_w:
            yield warning(f"{node}: gpu{gpu.index} has no power limit to set", "its jobs run uncapped")
        elif gpu.enforced_w != gpu.limit_w:
            yield warning(
                f"{node}: gpu{gpu.index} enforces {gpu.enforced_w} W, below its own limit of {gpu.limit_w} W",
                "no job gets more than that; unless it is meant, lift the power limit in the node's BMC",
            )
    if waiting := [str(gpu.index) for gpu in gpus if gpu.fabric in ("pending", "failed")]:
        yield fault(
            f"{node}: GPU {','.join(waiting)} is not in the NVLink fabric, so CUDA cannot start",
            "see `systemctl status nvidia-fabricmanager`; its version must be the driver's",
        )
    if off := [str(gpu.index) for gpu in gpus if gpu.is_persistent is False]:
        yield fault(
            f"{node}: persistence mode is off on GPU {','.join(off)}, so the driver can forget its limit",
            "enable nvidia-persistenced, or run nvidia-smi -pm 1",
        )


def check_gpus(context: CheckContext) -> Iterator[CheckResult]:
    if not (nodes := context.gpus):
        yield skipped("this host is no GPU node")
    for node, gpus in nodes.items():
        if isinstance(gpus, str):
            yield fault(f"{node}: {gpus}", "check that nvidia-smi works, or set nvml_library under [agent]")
            continue
        yield from gpu_faults(node, gpus)
        log = for_node(context.config.agent.kernel_log, node)
        if context.is_privileged and context.config.ever_acts("watchdog") and not os.access(log, os.R_OK):
            yield fault(f"{node}: the kernel log {log} cannot be read", "correct kernel_log under [agent]")


def check_numbering(context: CheckContext) -> Iterator[CheckResult]:
    if not (nodes := context.gpus):
        yield skipped("this host is no GPU node")
    for node, gpus in nodes.items():
        if isinstance(gpus, str) or any(gpu.error for gpu in gpus):
            continue  # check_gpus reports that.
        yield from _numbering(context, node, gpus)
        declared = context.config.tree.hardware.get(node)
        max_w = max((gpu.max_w or 0 for gpu in gpus), default=0)
        if declared and (declared.gpus < len(gpus) or declared.gpu_max < max_w):
            yield fault(
                f"{node} has {len(gpus)} GPUs of up to {max_w} W, but its [[hardware]] says {declared.gpus} of "
                f"{declared.gpu_max:g} W, so its safe cap is not safe",
                "correct that [[hardware]]",
            )


def _numbering(context: CheckContext, node: str, gpus: list[Gpu]) -> Iterator[CheckResult]:
    """Check that each GPU number that Slurm can give a job on this node leads to one of its GPUs."""
    conf = Path(context.site.conf)
    gres = partial(read_gres_conf, conf.with_name("gres.conf"), node, conf)
    count, has_mig = context.site.nodes[node].gpus, [bool(gpu.mig_uuids) for gpu in gpus]
    try:
        if gres().autodetect and any(has_mig) and (all(has_mig) or context.site.release >= (25, 11)):
            return  # Slurm names MIG slices to the prolog by UUID, and from 25.11 whole GPUs too.
        uuids = job_uuids(",".join(map(str, range(count))), "", gpus, gres, context.config.slurm.client().full_version)
    except SlurmPowerError as error:
        yield fault(*split_fix(f"{node}: {error}"))
        return
    if len(uuids) < len(gpus):
        yield warning(f"{node}: Slurm hands out {len(uuids)} of its {len(gpus)} GPUs", "check Gres= and gres.conf")
