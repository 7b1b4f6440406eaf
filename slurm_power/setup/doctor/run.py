"""Lists doctor's checks and runs them. To add a check, add it to CHECKS."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from slurm_power.config.load import config_digest, load_with_text
from slurm_power.errors import SlurmPowerError
from slurm_power.setup import slurm_files
from slurm_power.setup.doctor import cluster, endpoints, host
from slurm_power.setup.doctor.results import CheckContext, CheckResult, SkippedError, fault
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import read_site
from slurm_power.slurm.plugin import release_name

# By the name that doctor prints: the check, and the message for when it finds nothing. A line that Slurm's
# files lack is reported under the check that it names.
CHECKS: dict[str, tuple[Callable[[CheckContext], Iterable[CheckResult]], str]] = {
    "hooks": (host.check_hooks, "Slurm runs our prolog and epilog"),
    "prolog-flags": (lambda _: (), "the prolog runs on all of a job's nodes before it starts"),
    "plugin": (host.check_plugin, "the SPANK plugin is listed, and built for this Slurm"),
    "filter": (host.check_filter, "the job-submit filter is wired in"),
    "priority": (host.check_priority, "nothing keeps site factors from working"),
    "requeue": (host.check_requeue, "nothing keeps a job from being requeued with its output"),
    "recovery": (host.check_recovery, "nothing slows a restart, or keeps a remedy from working"),
    "key": (host.check_key, "the key is where it belongs, and private"),
    "credentials": (host.check_credentials, "users on this host can prove to the daemons who they are"),
    "permissions": (host.check_permissions, "no other user can change our files"),
    "gpus": (host.check_gpus, "NVML answers, and persistence mode is on"),
    "numbering": (host.check_numbering, "each of Slurm's GPU numbers leads to a GPU"),
    "other-tools": (cluster.check_other_tools, "no sign of another tool that sets limits"),
    "backend": (cluster.check_backend, "the daemons' Slurm back end reads the queue"),
    "daemons": (cluster.check_daemons, "every daemon that has work is running"),
    "pause": (cluster.check_pause, "nothing is paused"),
    "takeover": (cluster.check_takeover, "every controller runs a watchdog and a prioritizer"),
    "shared": (host.check_shared, "the shared folder is here, and the daemons may write there"),
    "agents": (cluster.check_agents, "every GPU node's agent is running"),
    "same-config": (cluster.check_same_everywhere, "all hosts that were heard from have the same config"),
    "tree": (cluster.check_tree, "every GPU node is in the power tree"),
    "power": (cluster.check_power, "no node is held for lack of power, and every listed dimmerd runs"),
    "meters": (endpoints.check_meters, "every meter gives a reading"),
    "fence": (endpoints.check_fences, "every fence gives its node's power state"),
    "notify": (endpoints.check_targets, "every target's secrets are private and well formed"),
}


def run_checks(layout: InstallLayout) -> Iterator[tuple[str, CheckResult]]:
    """Yield each result with the name of its check. The checks need a valid config and a running Slurm."""
    check = "config"
    try:
        config, text = load_with_text(layout.config)
        yield check, CheckResult("ok", f"{layout.config} is valid; mode is {config.mode}")
        check = "slurm"
        site = read_site(config.slurm.client(), config.slurm.bin)
        if (line := slurm_files.plugin_line(site)) and (plugin_path := Path(line.text.split()[1])).is_absolute():
            layout = replace(layout, lib=plugin_path.parent)
        manifest = layout.load_manifest()
        roles = manifest.roles or site.local_roles
        missing = slurm_files.missing_lines(site, config, layout, roles)
    except SlurmPowerError as error:
        yield from ((check, fault(line)) for line in str(error).splitlines())
        return
    yield check, CheckResult("ok", f"Slurm {release_name(site.release)} answers; this host is: {', '.join(roles)}")

    context = CheckContext(config, config_digest(text), site, layout, roles, manifest.node)
    for check, (check_function, ok_message) in CHECKS.items():
        results = [fault(m.consequence, f"add to {m.file}: {m.line}") for m in missing if m.check == check]
        try:
            results += check_function(context)
        except SkippedError as why:
            results.append(CheckResult("skipped", str(why)))
        except SlurmPowerError as error:
            results += map(fault, str(error).splitlines())
        except OSError as error:
            results.append(fault(f"cannot read {error.filename}: {error.strerror}", "run this as root"))
        yield from ((check, result) for result in results or [CheckResult("ok", ok_message)])
