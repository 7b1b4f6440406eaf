"""Renders the systemd units for a host's roles, and starts and stops them."""

import subprocess
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.setup.files import HOST_ROOT, PlannedFile, render_template
from slurm_power.setup.layout import InstallLayout, Role
from slurm_power.setup.site import Site
from slurm_power.text import printable

# systemd restarts a daemon whose loop stalls for this long. Some loops wait for Slurm several times in a cycle.
WATCHDOG_TIMEOUTS_S = {"dimmerd": 10, "watchdog": 300, "prioritizer": 120, "recorder": 120, "pager": 120}
_SYSTEMCTL_TIMEOUT_S = 900
_SEE_JOURNAL = "see why with `journalctl -u 'slurm-power*'`"
_WANTS = "multi-user.target.wants"
_ENABLED_UNITS = {"controller": "slurm-power.target", "node": "slurm-power-agent.service"}


def unit_files(
    config: Config, layout: InstallLayout, roles: Collection[Role], site: Site, node: str | None
) -> list[PlannedFile]:
    """The unit files and the links that enable them. With no `node`, the agent uses the host's name."""
    values = {
        "command": f"{layout.python} -I -m slurm_power --config {layout.config}",
        "folders": f"{config.paths.state} {config.paths.run}",
        "optional_folders": f"-{config.paths.state} -{config.paths.run}",
        "environment": f"\nEnvironment=SLURM_CONF={site.conf}" if site.needs_slurm_conf_variable else "",
        "config": layout.config,
        "node": f" --node {node}" if node else "",
    }
    values["sandbox"] = render_template("etc/systemd/sandbox.in", **values).decode().strip()
    texts = {}
    if "node" in roles:
        texts[_ENABLED_UNITS["node"]] = render_template("etc/systemd/agent.service.in", **values)
    if "controller" in roles:
        daemons = site.daemons_here(config.controller.hosts)
        for name in daemons:
            own = {"name": name, "watchdog_s": WATCHDOG_TIMEOUTS_S[name], "after_mounts": "", "shared": ""}
            if config.paths.shared and name not in ("dimmerd", "pager"):  # Those two must start even if it hangs.
                own |= {"after_mounts": " remote-fs.target", "shared": f"\nReadWritePaths=-{config.paths.shared}"}
            texts[f"slurm-power-{name}.service"] = render_template("etc/systemd/daemon.service.in", **own, **values)
        for kind in ("path", "service"):
            texts[f"slurm-power-filter.{kind}"] = render_template(f"etc/systemd/filter.{kind}.in", **values)
        wanted = [*(f"slurm-power-{name}.service" for name in daemons), "slurm-power-filter.path"]
        texts[_ENABLED_UNITS["controller"]] = render_template("etc/systemd/target.in", wanted=" ".join(wanted))
    files = [PlannedFile(layout.units / name, text) for name, text in texts.items()]
    # The links that `systemctl enable` would make, which also works in an image.
    enabled = [name for name in _ENABLED_UNITS.values() if name in texts]
    return files + [PlannedFile(layout.units / _WANTS / name, layout.units / name) for name in enabled]


def long_running_units(paths: Iterable[str | Path]) -> list[str]:
    """The units among these files that stay active.

    Each must be named to systemctl, which waits only for the units that it is given. A target alone never fails.
    """
    names = {Path(path).name for path in paths if Path(path).suffix in (".service", ".target", ".path")}
    return sorted(name for name in names - {"slurm-power-filter.service"} if name.startswith("slurm-power"))


def manages(layout: InstallLayout) -> bool:
    """Whether a running systemd uses this installation's units."""
    return layout.root == HOST_ROOT and layout.units == InstallLayout.units and Path("/run/systemd/system").is_dir()


def _run(*arguments: str) -> subprocess.CompletedProcess[str]:
    argv = ["systemctl", *arguments]
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=_SYSTEMCTL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise SlurmPowerError(f"`systemctl {arguments[0]}` did not end in time; {_SEE_JOURNAL}") from None


def systemctl(*arguments: str) -> None:
    done = _run(*arguments)
    if done.returncode:
        # Each failure is followed by a line of advice, which ours replaces.
        errors = [printable(line, 300) for line in done.stderr.splitlines() if line and not line.startswith("See ")]
        raise SlurmPowerError("\n".join([*errors, f"`systemctl {arguments[0]}` failed; {_SEE_JOURNAL}"]))


def inactive_units(units: Sequence[str]) -> list[str]:
    states = _run("is-active", *units).stdout.split() if units else []
    return [name for name, state in zip_longest(units, states) if name and state != "active"]


def start_units(units: Collection[str], *, restart: bool) -> None:
    # A target passes its restart on to its parts, which would then be restarted twice and killed as they start.
    parts = [name for name in units if not name.endswith(".target")]
    if restart and parts:
        systemctl("restart", *parts)
    if units:
        systemctl("start", *units)
