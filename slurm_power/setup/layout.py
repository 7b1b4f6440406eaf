"""Where `install` puts our files, its record of what it put there, and checks that a path is safe to use."""

import contextlib
import grp
import pwd
import re
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from slurm_power.config.location import DEFAULT_PATH
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.libraries import is_packaged
from slurm_power.setup.files import HOST_ROOT, asset, path_under
from slurm_power.slurm.plugin import LIB
from slurm_power.text import quoted

Role = Literal["controller", "node", "login"]
ROLES: tuple[Role, ...] = ("controller", "node", "login")


class Manifest(msgspec.Struct, kw_only=True):
    """What the last install put on this host. Upgrades and `uninstall` go by it."""

    roles: list[Role] = []
    node: str | None = None
    build: str = ""  # a digest of the code, so that an upgrade shows as a change
    files: list[str] = []
    folders: list[str] = []  # those that we had to make under `share`
    # By path, the digest of each script that we made for Slurm to run. `uninstall` keeps one that was edited since.
    site_script_digests: dict[str, str] = msgspec.field(name="made_for_site", default_factory=dict)


@dataclass(frozen=True)
class InstallLayout:
    """The paths of an installation, as its host sees them. For an image, that host's files are under `root`."""

    config: Path = DEFAULT_PATH
    lib: Path = LIB
    units: Path = Path("/etc/systemd/system")
    command: Path = Path("/usr/local/bin/slurm-power")
    share: Path = Path("/usr/local/share")
    python: Path = Path(sys.executable)
    assets: Path = field(default_factory=lambda: asset(""))
    root: Path = HOST_ROOT

    @property
    def packaged_command(self) -> Path | None:
        """The command of our deb or RPM, if we run from one. It always runs the newest build."""
        return self.python.parents[4] / "bin/slurm-power" if is_packaged() and self.root == HOST_ROOT else None

    @property
    def manifest_path(self) -> Path:
        return self.lib / "manifest.json"

    @property
    def saved_site_path(self) -> Path:
        """Slurm's settings at the last install, for an upgrade while slurmctld is down."""
        return self.lib / "site.json"

    @property
    def restart_marker(self) -> Path:
        """This file exists from when an install changes the daemons' files until they have been restarted."""
        return self.lib / "restart-due"

    def load_manifest(self) -> Manifest:
        return StateFile(path_under(self.root, self.manifest_path), Manifest, Manifest).load()


def check_plain_path(path: Path, next_step: str) -> None:
    """plugstack.conf cannot quote a path, and slurm.conf and systemd interpret `%`, `#` and `*`."""
    if special := re.search(r"[^\w/.+@~-]", str(path)):
        raise SlurmPowerError(f"Slurm's config files cannot name {path}, which has {quoted(special[0])}; {next_step}")


def _trusted_gids(uids: set[int]) -> set[int]:
    gids = {0}
    for uid in uids:
        with contextlib.suppress(KeyError):
            gids.add(pwd.getpwuid(uid).pw_gid)
    with contextlib.suppress(KeyError):
        gids.add(grp.getgrnam("staff").gr_gid)  # Debian gives it /usr/local, and counts it as root.
    return gids


def untrusted_writer(path: Path, trusted_uids: set[int]) -> str | None:
    """Describe how an untrusted user could replace this file or a folder above it, and so become root."""
    for part in dict.fromkeys((path.resolve(), *path.resolve().parents, *path.parents)):
        status = part.stat()
        is_sticky = status.st_mode & stat.S_ISVTX
        if status.st_uid not in {0, *trusted_uids}:
            return f"{part} belongs to uid {status.st_uid}"
        if status.st_mode & stat.S_IWOTH and not (part.is_dir() and is_sticky):
            return f"anybody can write to {part}"
        if status.st_mode & stat.S_IWGRP and not is_sticky and status.st_gid not in _trusted_gids(trusted_uids):
            return f"group {status.st_gid} can write to {part}"
    return None
