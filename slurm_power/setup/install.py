"""Plans the files that a host or an image needs for its roles, writes those that differ, and starts the daemons."""

import contextlib
import hashlib
import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import msgspec

from slurm_power.config.load import load_with_text, parse_config
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import STATE_VERSION, make_folder
from slurm_power.libraries import NOT_ON_NODES, is_from_install_sh, is_packaged, requirements
from slurm_power.prioritizer.filter_notes import notes_path
from slurm_power.setup import hooks, slurm_files, systemd
from slurm_power.setup.bundle import Bundle, build_digest
from slurm_power.setup.config_source import fetch, starter_config
from slurm_power.setup.files import HOST_ROOT, PlannedFile, is_current, path_under, write_files
from slurm_power.setup.layout import InstallLayout, Manifest, Role, check_plain_path, untrusted_writer
from slurm_power.setup.site import Site, read_site
from slurm_power.slurm.plugin import plugin_release, release_name
from slurm_power.slurm.records import SlurmError
from slurm_power.text import quoted
from slurm_power.wire.key import new_key
from slurm_power.wire.tokens import CredentialError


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
    changes: list[PlannedFile]
    obsolete: list[Path]
    units: list[str]
    is_slurm_down: bool = False  # `site` is then the one saved by the last install.
    libraries: tuple[str, ...] = ()  # for pip to add

    @property
    def must_restart(self) -> bool:
        layout, changed = self.layout, {item.path for item in self.changes}
        if layout.manifest_path in changed or any(path.parent == layout.units for path in changed):
            return True
        return path_under(layout.root, layout.restart_marker).exists()

    def units_to_start(self) -> list[str]:
        """The units that the plan will start or restart. Call this before applying the plan."""
        if not systemd.manages(self.layout):
            return []
        return self.units if self.must_restart else systemd.inactive_units(self.units)

    @property
    def daemons(self) -> list[str]:
        """The subcommands that the units run."""
        names = [Path(unit).stem.removeprefix("slurm-power-") for unit in self.units if unit.endswith(".service")]
        if self.node in (None, socket.gethostname().split(".")[0]):
            return names
        return [f"agent --node {self.node}" if name == "agent" else name for name in names]

    @property
    def missing_lines(self) -> list[slurm_files.MissingLine]:
        return [] if self.is_slurm_down else slurm_files.missing_lines(self.site, self.config, self.layout, self.roles)


def existing_config_text(layout: InstallLayout) -> str | None:
    path = path_under(layout.root, layout.config)
    return load_with_text(path, layout.root)[1] if path.exists() else None


def find_site(config_text: str | None, layout: InstallLayout) -> Site:
    access = parse_config(config_text or "", str(layout.config)).slurm
    try:
        return read_site(access.client(), access.bin)
    except SlurmError as error:
        raise SlurmPowerError(
            f"{error}\ninstall reads the running Slurm's settings; an image can use --bundle"
        ) from None


def _current_or_saved_site(config_text: str | None, layout: InstallLayout) -> tuple[Site, bool]:
    """Return the site, and whether slurmctld is down, as it often is during Slurm's own upgrade.

    The last install's settings are then used, with the release that Slurm's commands report now.
    """
    try:
        return find_site(config_text, layout), False
    except SlurmPowerError:
        with contextlib.suppress(OSError, msgspec.DecodeError, SlurmError):
            site = msgspec.json.decode(layout.saved_site_path.read_bytes(), type=Site)
            slurm = parse_config(config_text or "", str(layout.config)).slurm.client()
            return msgspec.structs.replace(site, release=slurm.version()), True
        raise


def plugin_for(site: Site) -> bytes:
    """The SPANK plugin for this site's Slurm release: prebuilt in a deb or an RPM, or else compiled now."""
    if (prebuilt := hooks.prebuilt_plugin(site.release)).exists():
        return prebuilt.read_bytes()
    try:
        plugin = hooks.compile_plugin()
    except SlurmPowerError as error:
        if not is_packaged():
            raise
        raise SlurmPowerError(
            f"this package has no plugin for Slurm {release_name(site.release)}; build the package again on a host "
            f"with that release's headers, or let install compile one here\n{error}"
        ) from None
    if (built := plugin_release(plugin)) != site.release:
        raise SlurmPowerError(
            f"the compiler found the headers of Slurm {release_name(built or (0, 0))}, but this host runs "
            f"{release_name(site.release)}; set CFLAGS=-I{Path(site.bin_dir).parent}/include"
        )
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
    site, is_slurm_down = _current_or_saved_site(text, layout)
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
    if text is None and is_primary:
        text = starter_config(site)
    elif text is None:
        text = _fetch_from_controller(site, Config(), with_key=False)[0]
    config = parse_config(text, str(layout.config))

    items = [PlannedFile(layout.config, text.encode(), keep_existing=True), *manuals]
    has_daemons = "controller" in roles and site.daemons_here(config.controller.hosts)
    if (has_daemons or "node" in roles) and not config.paths.key.exists():
        key = new_key() if is_primary else _fetch_from_controller(site, config, with_key=True)[1]
        items.append(PlannedFile(config.paths.key, key, 0o600, keep_existing=True))
    # With Slurm down we cannot tell whether the site has changed its hooks since.
    scripts = [] if is_slurm_down else list(slurm_files.site_scripts(site, layout, roles))
    plan = _complete_plan(layout, roles, site, config, plugin_for(site), node, items, scripts)
    return replace(plan, is_slurm_down=is_slurm_down, libraries=_missing_libraries(roles))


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
        raise SlurmPowerError(
            f"pip could not add {', '.join(names)}, which only planning, simulation and reports need; give it a "
            "package index or set PIP_FIND_LINKS, and run `slurm-power install` again"
        )


def _fetch_from_controller(site: Site, config: Config, *, with_key: bool) -> tuple[str, bytes]:
    try:
        fetched = fetch(site.controllers[0], site.with_munge_socket(config), with_key=with_key)
    except SlurmPowerError as error:
        wanted = "key" if with_key else "config"
        first = "fix that" if isinstance(error, CredentialError) else "install on the controller first"
        raise SlurmPowerError(f"{error}\n{first}, or copy its {wanted} to this host") from None
    return fetched.config_text, fetched.key


def plan_image(
    layout: InstallLayout, roles: Collection[Role], bundle: Bundle, manuals: Collection[PlannedFile] = ()
) -> InstallPlan:
    """Plan an install into an image. It gets no key, since images are copied around."""
    layout = bundle.image_layout(layout)
    all_roles: list[Role] = [*roles, *layout.load_manifest().roles] or ["node"]
    text = existing_config_text(layout) or bundle.config_text
    site, config = bundle.info.site, parse_config(text, str(layout.config))
    items = [
        PlannedFile(layout.config, text.encode(), keep_existing=True),
        *bundle.environment(layout.root, all_roles),
        *manuals,
    ]
    scripts = list(slurm_files.site_scripts(site, layout, all_roles))
    return _complete_plan(layout, all_roles, site, config, bundle.plugin, None, items, scripts)


def _complete_plan(
    layout: InstallLayout,
    roles: list[Role],
    site: Site,
    config: Config,
    plugin: bytes,
    node: str | None,
    items: list[PlannedFile],
    scripts: list[PlannedFile],
) -> InstallPlan:
    """Add the files that hosts and images both need to `items`, and compare them all with what is on disk."""
    folders = (config.paths.run, config.paths.state, config.paths.shared_dir)
    for path in (layout.config, layout.python, layout.assets, *folders, Path(site.conf)):
        check_plain_path(path, "move it to a plainer path")
    conf = f'export SLURM_CONF="${{SLURM_CONF:-{site.conf}}}"\n' if site.needs_slurm_conf_variable else ""
    program = layout.packaged_command or f"{layout.python} -I -m slurm_power"
    command = f'#!/bin/sh\n# Made by `slurm-power install`.\n{conf}exec {program} "$@"\n'
    items = [*items, PlannedFile(layout.lib / hooks.PLUGIN, plugin, 0o755)]
    if layout.command.parent != layout.python.parent:  # Otherwise pip has put the command there.
        items.append(PlannedFile(layout.command, command.encode(), 0o755))
    if "node" in roles:
        items += hooks.launchers(config, layout)
    if "controller" in roles:
        items.append(hooks.filter_item(config, layout.lib))
    items += systemd.unit_files(config, layout, roles, site, node)

    previous = layout.load_manifest()
    script_digests = {
        str(s.path): file_digest(s.content)
        for s in scripts
        if isinstance(s.content, bytes) and not is_current(s, layout.root)
    }
    files = [str(item.path) for item in items if not item.keep_existing]
    share_folders = {folder for path in files for folder in Path(path).parents if folder.is_relative_to(layout.share)}
    new_folders = {str(folder) for folder in share_folders if not path_under(layout.root, folder).exists()}
    manifest = Manifest(
        roles=sorted(set(roles)),
        node=node,
        build=build_digest(),
        files=files,
        folders=sorted({*previous.folders, *new_folders}),
        site_script_digests=previous.site_script_digests | script_digests,
    )
    # The manifest is written first, so that uninstall knows every file of an install that was interrupted.
    manifest_file = PlannedFile(layout.manifest_path, msgspec.json.encode({"version": STATE_VERSION, "data": manifest}))
    changes = [item for item in (manifest_file, *items, *scripts) if not is_current(item, layout.root)]
    obsolete = [Path(path) for path in sorted(set(previous.files) - set(files))]
    return InstallPlan(layout, manifest.roles, node, site, config, changes, obsolete, systemd.long_running_units(files))


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _make_shared_folder(folder: Path | None, config_path: Path) -> None:
    """Make only the folder itself. If its parent is missing, the shared file system is not mounted."""
    try:
        if folder:
            folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise SlurmPowerError(
            f"cannot make the shared folder {folder}: {error.strerror}; mount it so that root can write there, "
            f"or change `[paths] shared` in {config_path}, and run this again"
        ) from None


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
    if any(item.path == layout.lib / hooks.FILTER for item in plan.changes):
        hooks.make_slurmctld_reload(path_under(layout.root, plan.site.job_submit))
    if layout.root != HOST_ROOT:
        return
    saved_site = PlannedFile(layout.saved_site_path, msgspec.json.encode(plan.site))
    if not is_current(saved_site):
        write_files([saved_site])
    try:
        _start_services(plan)
        if plan.libraries:  # Last, since no daemon needs them.
            _add_libraries(plan.libraries)
    except SlurmPowerError as error:
        raise UnfinishedError(str(error)) from None


def _start_services(plan: InstallPlan) -> None:
    layout, paths = plan.layout, plan.config.paths
    if "controller" in plan.roles:
        prepare_notes(notes_path(paths), plan.site)
    if "slurm-power-watchdog.service" in plan.units:
        _make_shared_folder(paths.shared, layout.config)
    if not systemd.manages(layout):
        return
    if plan.must_restart:
        systemd.systemctl("daemon-reload")
    try:
        systemd.start_units(plan.units, restart=plan.must_restart)
    except SlurmPowerError as error:
        raise SlurmPowerError(
            f"{error}\nthe files are in place, and systemd keeps trying; for a slow host, raise TimeoutStartSec with "
            "`systemctl edit UNIT`. Then run `slurm-power install` again"
        ) from None
    layout.restart_marker.unlink(missing_ok=True)


_SHARED_NOTES_NAME = "slurm-power-filter-notes"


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
            _link_notes(notes, site.shared_folder.with_name(_SHARED_NOTES_NAME), site.slurm_uid)
    elif notes.is_symlink() and not notes.exists():
        notes.unlink()
    for path in (notes.parent, notes):
        with contextlib.suppress(FileNotFoundError):
            os.chown(path, site.slurm_uid, -1, follow_symlinks=False)


def _link_notes(notes: Path, shared: Path, slurm_uid: int) -> None:
    """Replace `notes` with a link to `shared`. The first controller to do so copies its notes there."""
    local_notes = notes.read_bytes() if notes.is_file() and not notes.is_symlink() else b""
    with contextlib.suppress(FileExistsError), open(shared, "xb") as file:
        os.fchown(file.fileno(), slurm_uid, -1)
        file.write(local_notes)
    draft = notes.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(shared)
    draft.replace(notes)


def remove_shared_notes(notes: Path) -> None:
    if notes.is_symlink() and (shared := notes.readlink()).name == _SHARED_NOTES_NAME:
        with contextlib.suppress(OSError):
            shared.unlink()
