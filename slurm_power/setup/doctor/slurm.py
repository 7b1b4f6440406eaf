"""Checks of Slurm's settings, and of our files that Slurm runs."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from slurm_power.setup import hooks, wiring
from slurm_power.setup.doctor.findings import CheckContext, Finding, fault, warning
from slurm_power.slurm.plugin import plugin_release, release_name

_INSTALL = "run `slurm-power install` on this host"
_LONG_KILL_WAIT_S = 60


def _gaps(patient: CheckContext, check: str) -> Iterator[Finding]:
    for gap in wiring.gaps(patient.site, patient.config, patient.places, patient.roles):
        if gap.check == check:
            yield fault(gap.harm, f"add to {gap.file}: {gap.line}")


def check_hooks(patient: CheckContext) -> Iterator[Finding]:
    yield from _gaps(patient, "hooks")
    for kind in hooks.HOOKS if "node" in patient.roles else ():
        launcher = patient.places.lib / kind
        command = next((line.text for line in wiring.live_lines(launcher) if line.text.startswith("timeout ")), "")
        named = [Path(word) for word in shlex.split(command) if word.startswith("/")]
        if not os.access(launcher, os.X_OK) or len(named) != 4:
            yield fault(f"{launcher} is missing, changed or not executable", _INSTALL)
        elif gone := [path for path in named[:2] if not path.exists()]:
            yield fault(f"{launcher} runs {gone[0]}, which is gone", _INSTALL)
        elif named[2] != patient.config.paths.run:
            yield fault(f"{launcher} looks for the agent in {named[2]}, not in {patient.config.paths.run}", _INSTALL)
        for script in wiring.scripts(patient.site, kind.title()):
            if not os.access(script, os.X_OK):
                yield fault(f"Slurm cannot run {script}, and will drain the node", f"chmod +x {script}, or remove it")


def check_prolog_flags(patient: CheckContext) -> Iterator[Finding]:
    return _gaps(patient, "prolog-flags")


def check_plugin(patient: CheckContext) -> Iterator[Finding]:
    yield from _gaps(patient, "plugin")
    # With no plugstack.conf to read, only Slurm's commands can tell.
    if patient.site.is_configless and b"--gpu-power" not in patient.config.slurm.commands().run("sbatch", "--help"):
        yield fault("sbatch does not know --gpu-power", f"{_INSTALL}, and `slurm-power doctor` on the controller")
    if not (line := wiring.plugin_line(patient.site)):
        return
    need, path, *options = line.text.split()
    run_dir = next((o.removeprefix("run_dir=") for o in options if o.startswith("run_dir=")), "/run/slurm-power")
    if need != "optional":
        yield warning(f"{line}: with `{need}`, a missing plugin would fail every job", "write `optional`")
    if Path(run_dir) != patient.config.paths.run:
        yield fault(
            f"{line}: run_dir is {run_dir}, so jobs do not see their caps", f"write run_dir={patient.config.paths.run}"
        )
    if not Path(path).is_file():
        yield fault(f"{path} is missing, so --gpu-power is unknown on this host", _INSTALL)
    elif (built := plugin_release(Path(path).read_bytes())) != patient.site.release:
        theirs = f"Slurm {release_name(built)}" if built else "something else"
        yield fault(f"{path} was built for {theirs}, but this host runs {release_name(patient.site.release)}", _INSTALL)


def check_filter(patient: CheckContext) -> Iterator[Finding]:
    yield from _gaps(patient, "filter")
    item = hooks.filter_item(patient.config, patient.places.lib)
    if "controller" in patient.roles and not (item.path.is_file() and item.path.read_bytes() == item.content):
        yield fault(f"{item.path} is missing, or older than the config", "run `slurm-power config filter`")


def check_priority(patient: CheckContext) -> Iterator[Finding]:
    site = patient.site
    if not patient.config.ever_acts("prioritizer"):
        return
    if not site.has_flag("PriorityType", "multifactor"):
        yield fault(
            f"PriorityType is {site.setting('PriorityType')}, under which site factors do nothing",
            "set PriorityType=priority/multifactor in slurm.conf, or switch the prioritizer off with an [[override]]",
        )
    if site.release == (23, 2) and not site.has_flag("AccountingStorageType", "slurmdbd"):
        yield fault(
            "without slurmdbd, Slurm 23.02 cannot give the prioritizer the queue as JSON",
            "use slurmdbd, upgrade Slurm, or switch the prioritizer off with an [[override]]",
        )
    if site.setting("PrioritySiteFactorPlugin") and not site.has_flag("PrioritySiteFactorPlugin", "none"):
        yield warning("PrioritySiteFactorPlugin sets site factors too, and ours give way", "use one of the two")


def check_requeue(patient: CheckContext) -> Iterator[Finding]:
    yield from _gaps(patient, "requeue")
    if patient.config.ever_acts("watchdog") and not patient.site.is_on("JobRequeue"):
        yield fault(
            "with JobRequeue=0, only jobs that ask for --requeue can be moved", "set JobRequeue=1 in slurm.conf"
        )


def check_recovery(patient: CheckContext) -> Iterator[Finding]:
    config, site = patient.config, patient.site
    if not config.ever_acts("watchdog"):
        return
    if "reboot" in config.watchdog.remedies and not site.setting("RebootProgram"):
        yield fault(
            "`remedies` has reboot, but Slurm has no RebootProgram", "set it in slurm.conf, or drop that remedy"
        )
    if site.has_flag("PrivateData", "jobs") and not site.has_flag("PrivateData", "reservations"):
        yield warning(
            "a moving job's reservation shows every user its id, owner and nodes", "add reservations to PrivateData"
        )
    kill_wait_s = re.match(r"\d+", site.setting("KillWait"))
    if kill_wait_s and int(kill_wait_s[0]) > _LONG_KILL_WAIT_S:
        yield warning(
            f"KillWait is {kill_wait_s[0]} s, and a job that ignores SIGTERM takes that long to restart",
            "lower it, unless jobs need that time to save their state",
        )


_SETS_LIMITS = re.compile(
    r"nvidia-smi\b.*\s(-pl|--power-limit)\b|dcgmi\s+config\b.*\s(-P|--powerlimit)\b|SetPowerManagementLimit"
)


def scripts_that_set_limits(patient: CheckContext) -> Iterator[Finding]:
    for key in ("Prolog", "Epilog", "TaskProlog", "HealthCheckProgram"):
        for script in wiring.with_helpers(wiring.scripts(patient.site, key)):
            if line := next((line for line in wiring.live_lines(script) if _SETS_LIMITS.search(line.text)), None):
                yield fault(f"{line} ({key}) sets power limits too, and would undo ours", "take that command out")
