"""Checks of this host: Slurm's settings, our files, its users' credentials and its GPUs."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from slurm_power.config.load import ConfigFile
from slurm_power.config.schema import Config, for_node
from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import Gpu
from slurm_power.service.shared import run_with_timeout
from slurm_power.setup import hooks, slurm_files
from slurm_power.setup.doctor.results import CheckContext, CheckResult, SkippedError, fault, require, warning
from slurm_power.setup.layout import untrusted_writer
from slurm_power.setup.site import Site
from slurm_power.slurm.gres import read_gres_conf
from slurm_power.slurm.plugin import plugin_release, release_name
from slurm_power.wire import munge
from slurm_power.wire.key import load_key
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import NoResponseError, ask
from slurm_power.wire.tokens import CredentialError, Sack, Signer, signers, slurm_key_file, slurm_keys

_RUN_INSTALL = "run `slurm-power install` on this host"
CHECK_NVML = "check that nvidia-smi works, or set nvml_library under [agent]"
_LONG_KILL_WAIT_S = 60


def check_hooks(context: CheckContext) -> Iterator[CheckResult]:
    if "node" not in context.roles:
        return
    for kind in hooks.HOOKS:
        launcher = context.layout.lib / kind
        lines = (line.text for line in slurm_files.uncommented_lines(launcher))
        command = next((line for line in lines if line.startswith("timeout ")), "")
        # The launcher names Python, the hook's script, the run folder and the config, in that order.
        paths = [Path(word) for word in shlex.split(command) if word.startswith("/")]
        if not os.access(launcher, os.X_OK) or len(paths) != 4:
            yield fault(f"{launcher} is missing, changed or not executable", _RUN_INSTALL)
        elif gone := [path for path in paths[:2] if not path.exists()]:
            yield fault(f"{launcher} runs {gone[0]}, which is gone", _RUN_INSTALL)
        elif paths[2] != context.config.paths.run:
            yield fault(f"{launcher} looks for the agent in {paths[2]}, not in `[paths] run`", _RUN_INSTALL)
        for script in slurm_files.configured_scripts(context.site, kind.title()):
            if not os.access(script, os.X_OK):
                yield fault(f"Slurm cannot run {script}, and will drain the node", f"chmod +x {script}, or remove it")


def check_plugin(context: CheckContext) -> Iterator[CheckResult]:
    site, config = context.site, context.config
    # With no plugstack.conf to read, only Slurm's commands can tell.
    if site.is_configless and b"--gpu-power" not in config.slurm.client().run("sbatch", "--help"):
        yield fault("sbatch does not know --gpu-power", f"{_RUN_INSTALL}, and `slurm-power doctor` on the controller")
    if not (line := slurm_files.plugin_line(site)):
        return
    requirement, path, *options = line.text.split()
    run_dir = next((o.removeprefix("run_dir=") for o in options if o.startswith("run_dir=")), "/run/slurm-power")
    if requirement != "optional":
        yield warning(f"{line}: with `{requirement}`, a missing plugin would fail every job", "write `optional`")
    if Path(run_dir) != config.paths.run:
        yield fault(f"{line}: run_dir is {run_dir}, so jobs do not see their caps", f"write run_dir={config.paths.run}")
    if not Path(path).is_file():
        yield fault(f"{path} is missing, so --gpu-power is unknown on this host", _RUN_INSTALL)
    elif plugin_release(Path(path).read_bytes()) != site.release:
        yield fault(f"{path} was not built for Slurm {release_name(site.release)}, which this host runs", _RUN_INSTALL)


def check_filter(context: CheckContext) -> Iterator[CheckResult]:
    item = hooks.filter_item(context.config, context.layout.lib)
    if "controller" in context.roles and not (item.path.is_file() and item.path.read_bytes() == item.content):
        yield fault(f"{item.path} is missing, or older than the config", "run `slurm-power config filter`")


def check_priority(context: CheckContext) -> Iterator[CheckResult]:
    site, or_off = context.site, "or switch the prioritizer off with an [[override]]"
    if not context.config.ever_acts("prioritizer"):
        return
    if not site.has_flag("PriorityType", "multifactor"):
        fix = f"set PriorityType=priority/multifactor in slurm.conf, {or_off}"
        yield fault(f"PriorityType is {site.setting('PriorityType')}, under which site factors do nothing", fix)
    if site.release == (23, 2) and not site.has_flag("AccountingStorageType", "slurmdbd"):
        yield fault("Slurm 23.02 gives the queue as JSON only with slurmdbd", f"use slurmdbd, upgrade Slurm, {or_off}")
    if site.setting("PrioritySiteFactorPlugin") and not site.has_flag("PrioritySiteFactorPlugin", "none"):
        yield warning("PrioritySiteFactorPlugin sets site factors too, and ours give way", "use one of the two")


def check_requeue(context: CheckContext) -> Iterator[CheckResult]:
    if context.config.ever_acts("watchdog") and not context.site.is_on("JobRequeue"):
        yield fault("with JobRequeue=0, only jobs that ask for --requeue can be moved", "set it to 1 in slurm.conf")


def check_recovery(context: CheckContext) -> Iterator[CheckResult]:
    config, site = context.config, context.site
    if not config.ever_acts("watchdog"):
        return
    if "reboot" in config.watchdog.remedies and not site.setting("RebootProgram"):
        yield fault("`remedies` has reboot, but slurm.conf has no RebootProgram", "set it, or drop that remedy")
    if site.has_flag("PrivateData", "jobs") and not site.has_flag("PrivateData", "reservations"):
        yield warning("a moving job's reservation shows its id, owner and nodes", "add reservations to PrivateData")
    if (wait_s := re.match(r"\d+", site.setting("KillWait"))) and int(wait_s[0]) > _LONG_KILL_WAIT_S:
        fix = "lower it, unless jobs need that time to save their state"
        yield warning(f"KillWait is {wait_s[0]} s, and a job that ignores SIGTERM takes that long to restart", fix)


def check_key(context: CheckContext) -> Iterator[CheckResult]:
    path = context.config.paths.key
    require(context.roles != ["controller"] or context.daemons, "this backup controller runs no daemon of ours")
    if context.roles != ["login"]:
        require(context.is_privileged, "only root can read the key")
        load_key(path)
    elif os.path.lexists(path):
        yield warning(f"a login host does not need the key, {path}", "delete it, unless other hosts share that folder")


def _user_signers(site: Site, config: Config) -> list[Signer | None]:
    """The ways in which an ordinary user can sign a request here. None stands for MUNGE."""
    if site.has_auth_slurm and not config.slurm.munge_socket:
        return [signer for signer in signers(config) if isinstance(signer, Sack)]
    return [None]


def credential_problem(site: Site, config: Config) -> tuple[str, str] | None:
    """Why users cannot sign requests on this host, and the fix. Root's own success, by the key, does not show it."""
    consequence = f"AuthType is {site.setting('AuthType')}, and users on this host cannot ask the daemons"
    if not (available := _user_signers(site, config)):
        return f"{consequence}, since it has no SACK socket", "start sackd here, or take disable_sack out of AuthInfo"
    try:
        if available == [None]:  # A SACK socket works: Slurm's own commands have just used it.
            munge.seal(b"", config.slurm.munge_socket)
    except CredentialError:
        if not site.has_auth_slurm and site.munge_socket == config.slurm.munge_socket:
            return f"{consequence}, since no munged answers", "run munged on every host, with one key"
        fix = f'set munge_socket = "{site.munge_socket}" under' if site.munge_socket else "take it out of"
        return f"{consequence}, since munge_socket is not what Slurm uses", f"{fix} [slurm], and restart the daemons"
    return None


def check_credentials(context: CheckContext) -> Iterator[CheckResult]:
    config, site = context.config, context.site
    if problem := credential_problem(site, config):
        yield fault(*problem)
        return
    if site.has_auth_slurm and "controller" in context.roles and not os.geteuid() and not slurm_keys(config):
        consequence = "so users are refused while this slurmctld is down"
        path, is_jwks = slurm_key_file(config)
        if os.path.exists(path):
            content = "strict JSON with a key that has not expired" if is_jwks else "at least 16 bytes"
            yield warning(f"{path} holds no key that can be used, {consequence}", f"it needs mode 600, and {content}")
        else:
            fix = "link it there, or give the daemons SLURM_SACK_KEY or SLURM_SACK_JWKS"
            yield warning(f"no slurm.key or slurm.jwks is beside {site.conf}, {consequence}", fix)
    hosts, port = config.controller.hosts[:1], config.controller.query_port
    try:
        ask("the recorder", hosts, port, config, PauseRequest(), _user_signers(site, config))
    except NoResponseError:
        raise SkippedError("this host makes credentials, but the recorder does not answer") from None


def _untrusted_faults(context: CheckContext, *paths: Path) -> Iterator[CheckResult]:
    trusted_uids = {context.site.slurm_uid}  # The Slurm user chooses what Slurm runs as root anyway.
    problems = (untrusted_writer(path, trusted_uids) for path in paths if os.path.exists(path))
    for problem in dict.fromkeys(filter(None, problems)):
        yield fault(f"{problem}, and root trusts what is there", "chown it to root, and chmod go-w it")


def check_permissions(context: CheckContext) -> Iterator[CheckResult]:
    layout, paths = context.layout, context.config.paths
    ours = [layout.lib / name for name in (*hooks.HOOKS, hooks.LATE_PROLOG, hooks.PLUGIN, hooks.FILTER)]
    configs = [layout.config, *ConfigFile.read(layout.config).included()]
    yield from _untrusted_faults(context, *configs, paths.key, paths.state, paths.run, *ours)
    for path in (*configs, layout.lib / hooks.PLUGIN):
        if path.exists() and not path.stat().st_mode & 0o004:
            yield fault(f"users cannot read {path}, which their commands need", f"chmod a+r {path}")


def check_shared(context: CheckContext) -> list[CheckResult]:
    if not (folder := context.config.paths.shared):
        raise SkippedError("the config names no shared folder")
    require(context.daemons and context.is_privileged, "root checks the shared folder, where our daemons run")
    return run_with_timeout(folder, lambda: list(_shared_faults(context, folder)))


def _shared_faults(context: CheckContext, folder: Path) -> Iterator[CheckResult]:
    unit = context.layout.units / "slurm-power-watchdog.service"
    if unit.exists() and f"ReadWritePaths=-{folder}\n" not in unit.read_text(errors="replace"):
        yield fault(f"the daemons' units do not let them write to {folder}", _RUN_INSTALL)
    if not folder.is_dir():
        yield fault(f"the shared folder {folder} is missing", f"mount it, and {_RUN_INSTALL}")
    # The units take away root's right to write in other users' folders.
    elif not os.access(folder, os.W_OK) or (unit.exists() and folder.stat().st_uid != 0):
        yield fault(f"the daemons cannot write to {folder}", "chown it to root, and mount it without root_squash")
    else:
        yield from _untrusted_faults(context, folder)


def gpu_faults(node: str, gpus: list[Gpu]) -> Iterator[CheckResult]:
    for gpu in gpus:
        name = f"{node}: gpu{gpu.index}"
        if gpu.error:
            yield fault(f"{name} cannot be read: {gpu.error}", "see nvidia-smi and dmesg")
        elif gpu.limit_w is None or gpu.min_w == gpu.max_w:
            yield warning(f"{name} has no power limit to set", "its jobs run uncapped")
        elif gpu.enforced_w != gpu.limit_w:
            fix = "no job gets more than that; unless it is meant, lift the power limit in the node's BMC"
            yield warning(f"{name} enforces {gpu.enforced_w} W, below its own limit of {gpu.limit_w} W", fix)
    if waiting := ",".join(str(gpu.index) for gpu in gpus if gpu.fabric in ("pending", "failed")):
        fix = "see `systemctl status nvidia-fabricmanager`; its version must be the driver's"
        yield fault(f"{node}: GPU {waiting} is not in the NVLink fabric, so CUDA cannot start", fix)
    if off := ",".join(str(gpu.index) for gpu in gpus if gpu.is_persistent is False):
        fix = "enable nvidia-persistenced, or run nvidia-smi -pm 1"
        yield fault(f"{node}: persistence mode is off on GPU {off}, so the driver can forget its limit", fix)


def check_gpus(context: CheckContext) -> Iterator[CheckResult]:
    require(context.gpus, "this host is no GPU node")
    for node, gpus in context.gpus.items():
        if isinstance(gpus, str):
            yield fault(f"{node}: {gpus}", CHECK_NVML)
            continue
        yield from gpu_faults(node, gpus)
        log = for_node(context.config.agent.kernel_log, node)
        if context.is_privileged and context.config.ever_acts("watchdog") and not os.access(log, os.R_OK):
            yield fault(f"{node}: the kernel log {log} cannot be read", "correct kernel_log under [agent]")


def check_numbering(context: CheckContext) -> Iterator[CheckResult]:
    require(context.gpus, "this host is no GPU node")
    for node, gpus in context.gpus.items():
        if isinstance(gpus, str) or any(gpu.error for gpu in gpus):
            continue  # check_gpus reports that.
        yield from _numbering(context, node, gpus)
        declared = context.config.tree.hardware.get(node)
        max_w = max((gpu.max_w or 0 for gpu in gpus), default=0)
        if declared and (declared.gpus < len(gpus) or declared.gpu_max < max_w):
            mistake = f"its [[hardware]] says {declared.gpus} of {declared.gpu_max:g} W, so its safe cap is not safe"
            yield fault(f"{node} has {len(gpus)} GPUs of up to {max_w} W, but {mistake}", "correct that [[hardware]]")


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
        yield fault(f"{node}: {error}")
        return
    if len(uuids) < len(gpus):
        yield warning(f"{node}: Slurm hands out {len(uuids)} of its {len(gpus)} GPUs", "check Gres= and gres.conf")
