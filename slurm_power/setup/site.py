"""Reads the settings and nodes of the Slurm cluster that we are installed on, and finds this host's roles in it."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from slurm_power.service.hosts import names_this_host
from slurm_power.setup.layout import Role
from slurm_power.slurm.client import USUAL_CONFS, Slurm

_SETTINGS_USED = (
    *("Prolog", "Epilog", "PrologFlags", "TaskProlog", "HealthCheckProgram", "PlugStackConfig", "JobSubmitPlugins"),
    *("JobFileAppend", "JobRequeue", "PriorityType", "PrioritySiteFactorPlugin", "SlurmctldHost", "AuthInfo"),
    *("SlurmUser", "StateSaveLocation", "KillWait", "RebootProgram", "PrivateData", "AccountingStorageType"),
    *("AuthType", "SLURM_CONF"),
)


class SiteNode(Struct, frozen=True):
    host: str
    gpus: int


class Site(Struct, frozen=True, kw_only=True):
    """A cluster as its running slurmctld describes it. It is stored in site.json and in bundles."""

    release: tuple[int, int]
    conf: str
    bin_dir: str
    settings: dict[str, list[str]]  # A key such as Prolog may be given several times.
    nodes: dict[str, SiteNode]
    is_configless: bool = False  # Each command here fetches Slurm's files, and `conf` does not exist.

    def setting(self, key: str) -> str:
        return ",".join(self.settings.get(key, ()))

    def has_flag(self, key: str, flag: str) -> bool:
        """Whether a list such as PrologFlags has `flag`, given in lower case. `auth/slurm` counts as `slurm`."""
        return flag in (word.strip().lower().rpartition("/")[2] for word in self.setting(key).split(","))

    def is_on(self, key: str) -> bool:
        return self.setting(key).lower() in ("1", "yes")

    @property
    def controllers(self) -> list[str]:
        """The names by which other hosts reach the controllers: for `name(address)`, the address."""
        return [entry.rstrip(")").rpartition("(")[2] for entry in self.settings["SlurmctldHost"]]

    @property
    def has_auth_slurm(self) -> bool:
        return self.has_flag("AuthType", "slurm")

    @property
    def munge_socket(self) -> Path | None:
        match = re.search(r"(?:^|socket=)(/[^,]+)", self.setting("AuthInfo"))
        return Path(match[1]) if match and not self.has_auth_slurm else None

    @property
    def job_submit(self) -> Path:
        return Path(self.conf).with_name("job_submit.lua")

    @property
    def plugstack(self) -> Path:
        return Path(self.conf).parent / (self.setting("PlugStackConfig") or "plugstack.conf")

    @property
    def needs_slurm_conf_variable(self) -> bool:
        return Path(self.conf) not in USUAL_CONFS

    @property
    def slurm_uid(self) -> int:
        match = re.search(r"\((\d+)\)", self.setting("SlurmUser"))
        return int(match[1]) if match else 0

    @property
    def local_nodes(self) -> list[str]:
        return [name for name, node in self.nodes.items() if names_this_host(node.host) or names_this_host(name)]

    @property
    def _controllers_here(self) -> list[bool]:
        """For each SlurmctldHost, whether it is this host."""
        return [names_this_host(entry.partition("(")[0]) for entry in self.settings["SlurmctldHost"]]

    @property
    def is_backup_here(self) -> bool:
        return any(self._controllers_here) and not self._controllers_here[0]

    def daemons_here(self, hosts: Sequence[str]) -> tuple[str, ...]:
        """The daemons that this controller runs, given `[controller] hosts`.

        A backup runs none unless it is listed there. It then runs standbys, and a pager in place of the recorder.
        """
        standbys = ("dimmerd", "watchdog", "prioritizer")
        if not self.is_backup_here:
            return (*standbys, "recorder")
        own_names = [name for name, is_here in zip(self.controllers, self._controllers_here, strict=True) if is_here]
        if any(host in own_names or names_this_host(host) for host in hosts[1:]):
            return (*standbys, "pager")
        return ()

    @property
    def shared_folder(self) -> Path | None:
        """With a backup controller, a `[paths] shared` inside StateSaveLocation, whose parent may be a local disk."""
        location = Path(self.setting("StateSaveLocation"))
        return location / "slurm-power" if len(self.controllers) > 1 and location.is_absolute() else None

    @property
    def local_roles(self) -> list[Role]:
        roles: list[Role] = ["controller"] if any(self._controllers_here) else []
        if self.local_nodes:
            roles.append("node")
        return roles or ["login"]


def read_site(slurm: Slurm, bin_dir: Path | None = None) -> Site:
    settings: dict[str, list[str]] = {}
    config_text = slurm.run("scontrol", "show", "config").decode(errors="replace")
    for key, value in re.findall(r"(?m)^(\w+)(?:\[\d+\])? *= (.*?) *$", config_text):
        if key in _SETTINGS_USED and value != "(null)":
            settings.setdefault(key, []).append(value)
    node_text = slurm.run("sinfo", "--all", "--noheader", "--Node", "--format=%N %n").decode(errors="replace")
    hosts = {line.split()[0]: line.split()[-1] for line in node_text.splitlines()}
    # A Slurm that was built for another prefix finds a slurm.conf where we do not look.
    confs = (slurm.conf, *map(Path, settings.pop("SLURM_CONF", ())))
    conf = next(filter(os.path.exists, confs), None)
    return Site(
        release=slurm.version(),
        conf=str(conf or slurm.conf),
        is_configless=not conf,
        bin_dir=str(bin_dir or Path(shutil.which("scontrol") or "/usr/bin/scontrol").parent),
        settings=settings,
        nodes={name: SiteNode(hosts.get(name, name), node.gpus) for name, node in slurm.nodes().items()},
    )
