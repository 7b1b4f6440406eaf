"""Checks of Slurm's settings, and of our files that Slurm runs."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from slurm_power.setup import hooks, slurm_files
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, warning
from slurm_power.slurm.plugin import plugin_release, release_name

_RUN_INSTALL = "run `slurm-power install` on this host"
_LONG_KILL_WAIT_S = 60


def _missing_line_faults(context: CheckContext, check: str) -> Iterator[CheckResult]:
    for missing in slurm_files.missing_lines(context.site, context.config, context.layout, context.roles):
        if missing.check == check:
            yield fault(missing.consequence, f"add to {missing.file}: {missing.line}")


def check_hooks(context: CheckContext) -> Iterator[CheckResult]:
    yield from _missing_line_faults(context, "hooks")
    if "node" not in context.roles:
        return
    run_dir = context.config.paths.run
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
        elif paths[2] != run_dir:
            yield fault(f"{launcher} looks for the agent in {paths[2]}, not in {run_dir}", _RUN_INSTALL)
        for script in slurm_files.configured_scripts(context.site, kind.title()):
            if not os.access(script, os.X_OK):
                yield fault(f"Slurm cannot run {script}, and will drain the node", f"chmod +x {script}, or remove it")


def check_prolog_flags(context: CheckContext) -> Iterator[CheckResult]:
    return _missing_line_faults(context, "prolog-flags")


def check_plugin(context: CheckContext) -> Iterator[CheckResult]:
    yield from _missing_line_faults(context, "plugin")
    # With no plugstack.conf to read, only Slurm's commands can tell.
    if context.site.is_configless and b"--gpu-power" not in context.config.slurm.client().run("sbatch", "--help"):
        yield fault("sbatch does not know --gpu-power", f"{_RUN_INSTALL}, and `slurm-power doctor` on the controller")
    if not (line := slurm_files.plugin_line(context.site)):
        return
    requirement, path, *options = line.text.split()
    run_dir = next((o.removeprefix("run_dir=") for o in options if o.startswith("run_dir=")), "/run/slurm-power")
    if requirement != "optional":
        yield warning(f"{line}: with `{requirement}`, a missing plugin would fail every job", "write `optional`")
    if Path(run_dir) != context.config.paths.run:
        yield fault(
            f"{line}: run_dir is {run_dir}, so jobs do not see their caps", f"write run_dir={context.config.paths.run}"
        )
    if not Path(path).is_file():
        yield fault(f"{path} is missing, so --gpu-power is unknown on this host", _RUN_INSTALL)
    elif (built := plugin_release(Path(path).read_bytes())) != context.site.release:
        built_for = f"Slurm {release_name(built)}" if built else "something else"
        yield fault(
            f"{path} was built for {built_for}, but this host runs {release_name(context.site.release)}", _RUN_INSTALL
        )


def check_filter(context: CheckContext) -> Iterator[CheckResult]:
    yield from _missing_line_faults(context, "filter")
    item = hooks.filter_item(context.config, context.layout.lib)
    if "controller" in context.roles and not (item.path.is_file() and item.path.read_bytes() == item.content):
        yield fault(f"{item.path} is missing, or older than the config", "run `slurm-power config filter`")


def check_priority(context: CheckContext) -> Iterator[CheckResult]:
    site = context.site
    if not context.config.ever_acts("prioritizer"):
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


def check_requeue(context: CheckContext) -> Iterator[CheckResult]:
    yield from _missing_line_faults(context, "requeue")
    if context.config.ever_acts("watchdog") and not context.site.is_on("JobRequeue"):
        yield fault(
            "with JobRequeue=0, only jobs that ask for --requeue can be moved", "set JobRequeue=1 in slurm.conf"
        )


def check_recovery(context: CheckContext) -> Iterator[CheckResult]:
    config, site = context.config, context.site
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


def scripts_that_set_limits(context: CheckContext) -> Iterator[CheckResult]:
    for key in ("Prolog", "Epilog", "TaskProlog", "HealthCheckProgram"):
        for script in slurm_files.with_called_scripts(slurm_files.configured_scripts(context.site, key)):
            if line := next(
                (line for line in slurm_files.uncommented_lines(script) if _SETS_LIMITS.search(line.text)), None
            ):
                yield fault(f"{line} ({key}) sets power limits too, and would undo ours", "take that command out")
