"""Raises an alert when an upgrade of Slurm has outdated this host's SPANK plugin, and ends it after a rebuild."""

from collections.abc import Callable
from pathlib import Path

from slurm_power.config.schema import Config
from slurm_power.history.records import Event
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.plugin import find_plugin, plugin_release, release_name
from slurm_power.slurm.records import SlurmError

_PLUGIN_EVERY_S = 30.0


def check_plugin(config: Config, host: str, state_dir: Path, record: Callable[[Event], None]) -> bool:
    """Return whether the plugin is outdated. This runs a Slurm command for its version, but never calls slurmctld."""
    slurm = config.slurm.client()
    alert_file = state_dir / "plugin-outdated"  # on disk, since the fix may come with a restart
    try:
        built, release = plugin_release(find_plugin(slurm.conf).read_bytes()), slurm.version()
    except (OSError, SlurmError):
        return alert_file.exists()  # Slurm is in the middle of its upgrade, or the plugin is not installed.
    if built == release and alert_file.exists():
        summary = f"{host}'s SPANK plugin is built for its Slurm, {release_name(release)}, again"
        record(Event(kind="plugin_outdated_ended", node=host, summary=summary))
        alert_file.unlink()
    elif built and built != release and not alert_file.exists():
        summary = (
            f"{host} has Slurm {release_name(release)}, which ignores a SPANK plugin built for {release_name(built)}, "
            "so --gpu-power does not work; on it and on each upgraded login host, run: slurm-power install"
        )
        details = {"slurm": release_name(release), "built_for": release_name(built)}
        record(Event(kind="plugin_outdated", node=host, summary=summary, details=details))
        alert_file.touch()
    return alert_file.exists()


def watch_plugin(daemon: Daemon) -> None:
    """Raise an alert when an upgrade of Slurm has outdated this host's SPANK plugin, and end it after a rebuild."""

    def cycle() -> float:
        config = daemon.config
        is_on = config.mode != "off"
        daemon.has_outdated_plugin = is_on and check_plugin(config, daemon.host, daemon.state_dir, daemon.record)
        return _PLUGIN_EVERY_S

    daemon.repeat_on_thread("plugin", cycle, _PLUGIN_EVERY_S)
