"""Plans the files that a host or an image needs for its roles, writes those that differ, and starts the daemons."""

import contextlib
import hashlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import msgspec

from slurm_power.config.load import load_with_text, parse_config
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import STATE_VERSION, make_folder
from slurm_power.libraries import NOT_ON_NODES, is_from_install_sh, is_packaged, requirements
from slurm_power.prioritizer.decide import notes_path
from slurm_power.setup import hooks, slurm_files, systemd
from slurm_power.setup.bundle import IMAGE_VENV, Bundle, build_digest, make_bundle
from slurm_power.setup.config_source import Fetched, fetch, starter_config
from slurm_power.setup.files import (
    HOST_ROOT,
    PlannedFile,
    is_current,
    link_atomically,
    path_under,
    remove_empty_folders,
    write_files,
)
from slurm_power.setup.layout import InstallLayout, Manifest, Role, check_plain_path, untrusted_writer
from slurm_power.setup.site import Site, read_site
from slurm_power.slurm.plugin import plugin_release, release_name
from slurm_power.slurm.records import SlurmError
from slurm_power.text import quoted
from slurm_power.wire.key import new_key
from slurm_power.wire.tokens import CredentialError

SHARED_NOTES_NAME = "slurm-power-filter-notes"


class UnfinishedError(SlurmPowerError):
    """The files were written, but a later step failed."""


@dataclass(frozen=True)
class InstallPlan:
    """What an install would change. `changes` are the files to write, and `obsolete` those to remove."""

    layout: InstallLayout
    roles: list[Role]
    node: str | None
    site: Site
    config: Config
    is_slurm_down: bool = False  # `site` is then the one saved by the last install.
    libraries: tuple[str, ...] = ()  # for pip to add
    changes: Sequence[PlannedFile] = ()
    obsolete: Sequence[Path] = ()
    units: Sequence[str] = ()

    @property
    def must_restart(self) -> bool:
        layout, changed = self.layout, {item.path for item in self.changes}
        if layout.manifest_path in changed or any(path.parent == layout.units for path in changed):
            return True
        return path_under(layout.root, layout.restart_marker).exists()

    @property
    def daemons_to_start_by_hand(self) -> list[str]:
        """On a host without systemd, the subcommands that the units would run."""
        if self.layout.root != HOST_ROOT or systemd.manages(self.layout):
            return []
        names = [Path(unit).stem.removeprefix("slurm-power-") for unit in self.units if unit.endswith(".service")]
        if self.node in (None, socket.gethostname().split(".")[0]):
            return names
        return [f"agent --node {self.node}" if name == "agent" else name for name in names]


def existing_config_text(layout: InstallLayout) -> str | None:
    path = path_under(layout.root, layout.config)
    return load_with_text(path, layout.root)[1] if path.exists() else None


def _find_site(config_text: str | None, layout: InstallLayout) -> tuple[Site, bool]:
    """Return the site, and whether slurmctld is down, as it often is during Slurm's own upgrade.

    The last install's settings are then used, with the release that Slurm's commands report now.
    """
    access = parse_config(config_text or "", str(layout.config)).slurm
    try:
        return read_site(access.client(), access.bin), False
    except SlurmPowerError as error:
        with contextlib.suppress(OSError, msgspec.DecodeError, SlurmError):
            site = msgspec.json.decode(layout.saved_site_path.read_bytes(), type=Site)
            return msgspec.structs.replace(site, release=access.client().version()), True
        raise SlurmPowerError(f"{error}\ninstall needs a running Slurm; an image can use --bundle") from None


def bundle_this_host(host: InstallLayout, folder: Path) -> None:
    text = existing_config_text(host)
    site, is_slurm_down = _find_site(text, host)
    if is_slurm_down:
        raise SlurmPowerError("slurmctld does not answer, and a bundle holds its settings; try again once it runs")
    make_bundle(folder, site, text or starter_config(site), _plugin_for(site))


def _plugin_for(site: Site) -> bytes:
    """The SPANK plugin for this site's Slurm release: prebuilt in a deb or an RPM, or else compiled now."""
    if (prebuilt := hooks.prebuilt_plugin(site.release)).exists():
        return prebuilt.read_bytes()
    release = release_name(site.release)
    try:
        plugin = hooks.compile_plugin()
    except SlurmPowerError as error:
        if not is_packaged():
            raise
        fix = "build the package again with that release's headers, or let install compile one here"
        raise SlurmPowerError(f"this package has no plugin for Slurm {release}; {fix}\n{error}") from None
    if plugin_release(plugin) != site.release:
        include = Path(site.bin_dir).parent / "include"
        raise SlurmPowerError(f"the compiler found other headers than those of Slurm {release}; set CFLAGS=-I{include}")
    return plugin


def plan_host(
    layout: InstallLayout, roles: Collection[Role] = (), node: str | None = None, manuals: Collection[PlannedFile] = ()
) -> InstallPlan:
    """Plan an install on this host.

    `roles` add to those of the last install. With neither, the host gets the roles that Slurm's config gives it.
    Naming a `node` adds the node role.
    """
    for path in (layout.python, layout.assets):
        if problem := untrusted_writer(path, {os.geteuid()}):
            raise SlurmPowerError(f"root would run {path}, and {problem}; install with ./install.sh, as root")
    text = existing_config_text(layout)
    site, is_slurm_down = _find_site(text, layout)
    previous = layout.load_manifest()
    roles = [*roles, *previous.roles] or [role for role in site.local_roles if role != "login" or not node]
    if node:
        roles.append("node")
    node = node or previous.node or next(iter(site.local_nodes), None)
    if node and node not in site.nodes:
        raise SlurmPowerError(f"Slurm has no node {quoted(node)}; give --node the name that `sinfo -N` shows")
    if "node" in roles and not node:
        raise SlurmPowerError(f"no node of Slurm's has this host's name, {socket.gethostname()}; add --node NAME")
    is_primary = "controller" in roles and not site.is_backup_here
    if text is None:
        text = starter_config(site) if is_primary else _fetch_from(site, Config(), with_key=False).config_text
    config = parse_config(text, str(layout.config))

    items = [*manuals]
    has_daemons = "controller" in roles and site.daemons_here(config.controller.hosts)
    if (has_daemons or "node" in roles) and not config.paths.key.exists():
        key = new_key() if is_primary else _fetch_from(site, config, with_key=True).key
        items.append(PlannedFile(config.paths.key, key, 0o600, keep_existing=True))
    items.append(PlannedFile(layout.lib / hooks.PLUGIN, _plugin_for(site), 0o755))
    plan = InstallPlan(layout, sorted(set(roles)), node, site, config, is_slurm_down, _missing_libraries(roles))
    return _with_files(plan, text, items)


def _missing_libraries(roles: Collection[Role]) -> tuple[str, ...]:
    """install.sh installs only what a compute node needs. The other roles get the rest here."""
    if set(roles) == {"node"} or not is_from_install_sh():
        return ()
    return tuple(name for name in NOT_ON_NODES if not importlib.util.find_spec(name))


def _add_libraries(names: Collection[str]) -> None:
    # Hooks and jobs may be running from this environment, so pip must replace nothing in it.
    pins = "".join(f"{installed.name}=={installed.version}\n" for installed in metadata.distributions())
    argv = [sys.executable, "-I", "-m", "pip", "install", "--quiet", "--constraint=/dev/stdin"]
    argv += [requirements()[name] for name in names]
    if subprocess.run(argv, input=pins.encode(), stdout=sys.stderr, umask=0o022).returncode:
        fix = "give it a package index or set PIP_FIND_LINKS, and run `slurm-power install` again"
        raise SlurmPowerError(f"pip could not add {', '.join(names)}, which no daemon needs; {fix}")


def _fetch_from(site: Site, config: Config, *, with_key: bool) -> Fetched:
    slurm = config.slurm.model_copy(update={"munge_socket": site.munge_socket})  # There may be no config to name it.
    try:
        return fetch(site.controllers[0], config.model_copy(update={"slurm": slurm}), with_key=with_key)
    except SlurmPowerError as error:
        first = "fix that" if isinstance(error, CredentialError) else "install on the controller first"
        raise SlurmPowerError(f"{error}\n{first}, or copy its {'key' if with_key else 'config'} to this host") from None


def plan_image(layout: InstallLayout, roles: list[Role], bundle: Bundle, manuals: list[PlannedFile]) -> InstallPlan:
    """Plan an install into an image. It gets no key, since images are copied around."""
    layout = replace(layout, python=IMAGE_VENV / "bin/python", assets=bundle.packages / "slurm_power/share")
    roles = sorted({*roles, *layout.load_manifest().roles}) or ["node"]
    text = existing_config_text(layout) or bundle.config_text
    plan = InstallPlan(layout, roles, None, bundle.info.site, parse_config(text, str(layout.config)))
    plugin = PlannedFile(layout.lib / hooks.PLUGIN, bundle.plugin, 0o755)
    return _with_files(plan, text, [*bundle.environment(layout.root, roles), *manuals, plugin])


def _with_files(plan: InstallPlan, config_text: str, items: list[PlannedFile]) -> InstallPlan:
    """Add the files that hosts and images both need to `items`, and compare them all with what is on disk."""
    layout, roles, site, config = plan.layout, plan.roles, plan.site, plan.config
    folders = (config.paths.run, config.paths.state, config.paths.shared_dir)
    for path in (layout.config, layout.python, layout.assets, *folders, Path(site.conf)):
        check_plain_path(path, "move it to a plainer path")
    conf = f'export SLURM_CONF="${{SLURM_CONF:-{site.conf}}}"\n' if site.needs_slurm_conf_variable else ""
    program = layout.packaged_command or f"{layout.python} -I -m slurm_power"
    command = f'#!/bin/sh\n# Made by `slurm-power install`.\n{conf}exec {program} "$@"\n'
    items = [PlannedFile(layout.config, config_text.encode(), keep_existing=True), *items]
    if layout.command.parent != layout.python.parent:  # Otherwise pip has put the command there.
        items.append(PlannedFile(layout.command, command.encode(), 0o755))
    if "node" in roles:
        items += hooks.launchers(config, layout)
    if "controller" in roles:
        items.append(hooks.filter_item(config, layout.lib))
    items += systemd.unit_files(config, layout, roles, site, plan.node)
    # With Slurm down we cannot tell whether the site has changed its hooks since.
    scripts = [] if plan.is_slurm_down else list(slurm_files.site_scripts(site, layout, roles))
    scripts = [script for script in scripts if not is_current(script, layout.root)]

    previous = layout.load_manifest()
    script_digests = {str(s.path): file_digest(s.content) for s in scripts if isinstance(s.content, bytes)}
    files = [str(item.path) for item in items if not item.keep_existing]
    share_folders = {folder for path in files for folder in Path(path).parents if folder.is_relative_to(layout.share)}
    new_folders = {str(folder) for folder in share_folders if not path_under(layout.root, folder).exists()}
    manifest = Manifest(
        roles=roles,
        node=plan.node,
        build=build_digest(),
        files=files,
        folders=sorted({*previous.folders, *new_folders}),
        site_script_digests=previous.site_script_digests | script_digests,
    )
    # The manifest is written first, so that uninstall knows every file of an install that was interrupted.
    manifest_file = PlannedFile(layout.manifest_path, msgspec.json.encode({"version": STATE_VERSION, "data": manifest}))
    changes = [item for item in (manifest_file, *items, *scripts) if not is_current(item, layout.root)]
    obsolete = [Path(path) for path in sorted(set(previous.files) - set(files))]
    return replace(plan, changes=changes, obsolete=obsolete, units=systemd.long_running_units(files))


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def apply_plan(plan: InstallPlan) -> None:
    layout = plan.layout
    if systemd.manages(layout):
        if plan.must_restart:
            write_files([PlannedFile(layout.restart_marker, b"")])
        if removed_units := systemd.long_running_units(plan.obsolete):
            systemd.systemctl("stop", *removed_units)
    write_files(plan.changes, layout.root)
    for path in plan.obsolete:
        path_under(layout.root, path).unlink(missing_ok=True)
    # Python would import a removed library's empty folder as a package.
    folders = {folder for path in plan.obsolete for folder in path.parents if folder.is_relative_to(IMAGE_VENV)}
    remove_empty_folders(folders, layout.root)
    if any(item.path == layout.lib / hooks.FILTER for item in plan.changes):
        hooks.make_slurmctld_reload(path_under(layout.root, plan.site.job_submit))
    if layout.root != HOST_ROOT:
        return
    if not is_current(saved_site := PlannedFile(layout.saved_site_path, msgspec.json.encode(plan.site))):
        write_files([saved_site])
    try:
        _start_services(plan)
        if plan.libraries:  # Last, since no daemon needs them.
            _add_libraries(plan.libraries)
    except SlurmPowerError as error:
        raise UnfinishedError(str(error)) from None


def _start_services(plan: InstallPlan) -> None:
    if "controller" in plan.roles:
        prepare_notes(notes_path(plan.config.paths), plan.site)
    if (shared := plan.config.paths.shared) and "slurm-power-watchdog.service" in plan.units:
        try:
            shared.mkdir(0o700, exist_ok=True)  # If its parent is missing, the shared file system is not mounted.
        except OSError as error:
            fix = "mount it so that root can write there, or change `[paths] shared`, and run this again"
            raise SlurmPowerError(f"cannot make the shared folder {shared}: {error.strerror}; {fix}") from None
    if not systemd.manages(plan.layout):
        return
    if plan.must_restart:
        systemd.systemctl("daemon-reload")
    try:
        systemd.start_units(plan.units, restart=plan.must_restart)
    except SlurmPowerError as error:
        fix = "for a slow host, raise TimeoutStartSec with `systemctl edit UNIT`. Then run `slurm-power install` again"
        raise SlurmPowerError(f"{error}\nthe files are in place, and systemd keeps trying; {fix}") from None
    plan.layout.restart_marker.unlink(missing_ok=True)


def prepare_notes(notes: Path, site: Site) -> None:
    """Let the job-submit filter, which runs as the Slurm user, write its notes.

    With a backup controller, `notes` becomes a link to one file in StateSaveLocation. `[paths] shared` is not used
    for it, since that mount may hang by itself, while the filter writes under a lock under which slurmctld already
    writes to StateSaveLocation.
    """
    make_folder(notes.parent)
    if site.shared_folder:
        # The notes stay local if that folder is not mounted, or if root is squashed and might not read them there.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            shared = site.shared_folder.with_name(SHARED_NOTES_NAME)
            local_notes = notes.read_bytes() if notes.is_file() and not notes.is_symlink() else b""
            with contextlib.suppress(FileExistsError), open(shared, "xb") as file:  # Only the first controller's go in.
                os.fchown(file.fileno(), site.slurm_uid, -1)
                file.write(local_notes)
            link_atomically(notes, shared)
    elif notes.is_symlink() and not notes.exists():
        notes.unlink()
    for path in (notes.parent, notes):
        with contextlib.suppress(FileNotFoundError):
            os.chown(path, site.slurm_uid, -1, follow_symlinks=False)
