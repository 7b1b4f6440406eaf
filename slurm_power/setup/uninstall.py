"""Undoes what `install` and the daemons did on a host, and nothing else."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_power.agent.health.isolation import resume_abandoned
from slurm_power.agent.last_good import LAST_GOOD
from slurm_power.agent.standalone import standalone_caps
from slurm_power.config.load import load_with_text
from slurm_power.config.schema import Config, Override
from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, locked
from slurm_power.prioritizer.daemon import clear as clear_site_factors
from slurm_power.prioritizer.decide import notes_path
from slurm_power.recorder.client import ask_liveness
from slurm_power.service.pause import PAUSABLE_PARTS, pause_file
from slurm_power.setup import slurm_files, systemd
from slurm_power.setup.files import HOST_ROOT, path_under, remove_empty_folders
from slurm_power.setup.hooks import make_slurmctld_reload
from slurm_power.setup.install import SHARED_NOTES_NAME, file_digest
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import Site, read_site
from slurm_power.slurm import reservations
from slurm_power.slurm.records import SlurmError
from slurm_power.slurm.reservations import RESERVATION_PREFIX
from slurm_power.text import printable
from slurm_power.watchdog.apply import Applier
from slurm_power.watchdog.journal import REASON_PREFIX, journal_file

_OWN_FOLDERS = ("node", "filter", *systemd.WATCHDOG_TIMEOUTS_S)


@dataclass(frozen=True)
class Uninstaller:
    layout: InstallLayout
    report: Callable[[str], None]
    dry_run: bool = False
    release_caps: bool = False
    purge: bool = False
    force: bool = False

    def run(self) -> None:
        layout, manifest = self.layout, self.layout.load_manifest()
        found_config = self._load_config()
        config = found_config or Config()
        is_live_host, is_controller = layout.root == HOST_ROOT, "controller" in manifest.roles
        if not manifest.roles:
            self.report("slurm-power's hooks and units are not installed here.")
            if is_live_host:
                with self._forgiven_if_forced():
                    self._stop_daemons(config, [])
            self._remove_data(config)
            return
        files = list(map(Path, manifest.files))
        scripts = []  # those that we made for Slurm to run, unless they were edited since
        for name, digest in manifest.site_script_digests.items():
            if (path := path_under(layout.root, Path(name))).is_file() and file_digest(path.read_bytes()) == digest:
                scripts.append(Path(name))

        site = None
        if is_live_host:
            site = self._read_site(config, needs_slurm=is_controller)
            scripts = self._removable_scripts(config.slurm.client().conf, site, files, scripts)
            with self._forgiven_if_forced():
                self._stop_daemons(config, manifest.files)
            if is_controller and site:
                with self._forgiven_if_forced():
                    self._clear_slurm(config, site)
            if found_config or self.release_caps:
                with self._forgiven_if_forced():
                    self._lift_caps(config)
        records = [p for p in (layout.saved_site_path, layout.restart_marker) if path_under(layout.root, p).exists()]
        self._remove_files([*files, *scripts, *records, layout.manifest_path], set(map(Path, manifest.folders)))
        if site and self.force and is_controller and not self.dry_run:
            make_slurmctld_reload(site.job_submit)  # It would go on running the filter that it has loaded.
        self._remove_data(config)
        if systemd.manages(layout) and not self.dry_run:
            systemd.systemctl("daemon-reload")

    def _refuse(self, message: str) -> None:
        """Stop here, or with --force, report the message and go on."""
        if not self.force:
            raise SlurmPowerError(message) from None
        for line in message.splitlines():
            self.report(f"Going on despite this: {printable(line)}")

    @contextlib.contextmanager
    def _forgiven_if_forced(self) -> Iterator[None]:
        try:
            yield
        except SlurmPowerError as error:
            self._refuse(str(error))

    def _announce(self, verb: str, what: str) -> bool:
        """Report an action, as "Would remove" or "Removing", and return whether to take it."""
        self.report(f"Would {verb} {what}" if self.dry_run else f"{verb.title().removesuffix('e')}ing {what}")
        return not self.dry_run

    def _load_config(self) -> Config | None:
        """Load the config, or else an agent's copy. On a shared /etc/slurm, another host may have removed it."""
        layout = self.layout
        copies = sorted(path_under(layout.root, Config().paths.run).glob(f"node/*/{LAST_GOOD}"))
        for path in (path_under(layout.root, layout.config), *copies):
            if path.exists():
                with self._forgiven_if_forced():
                    return load_with_text(path, layout.root)[0]
        if "node" in layout.load_manifest().roles and layout.root == HOST_ROOT and not self.release_caps:
            self._refuse(f"{layout.config} is gone, and with it the safe caps; restore it, or add --release-caps")
        return None

    def _read_site(self, config: Config, *, needs_slurm: bool) -> Site | None:
        with self._forgiven_if_forced():
            try:
                return read_site(config.slurm.client())
            except SlurmError as error:
                if needs_slurm:
                    self._refuse(f"{error}\nour site factors and reservations can be cleared only while slurmctld runs")
        return None

    def _removable_scripts(self, conf: Path, site: Site | None, files: list[Path], scripts: list[Path]) -> list[Path]:
        """Slurm can do without our own files, which --force removes, but not without a script of ours that it names."""
        if not self.force:
            if not (named := slurm_files.references_to(conf, site, {*files, *scripts})):
                return scripts
            lines = "\n".join(f"  {printable(line, 200)}" for line in named)
            fix = "take those lines out, restart slurmctld and the slurmds, and run this again"
            raise SlurmPowerError(f"Slurm still names our files, so nothing was removed:\n{lines}\n{fix}")
        for line in slurm_files.references_to(conf, site, set(files)):
            self.report(f"Take this line out, since its file is going: {printable(line, 200)}")
        is_unknown = not site and not conf.exists()
        kept = [path for path in scripts if is_unknown or slurm_files.references_to(conf, site, {path})]
        for path in kept:
            self.report(f"Keeping {path} for Slurm; it does nothing now, so take it out of slurm.conf and delete it")
        return [path for path in scripts if path not in kept]

    def _stop_daemons(self, config: Config, files: list[str]) -> None:
        if self.dry_run:
            return
        if systemd.manages(self.layout) and (units := systemd.long_running_units(files)):
            systemd.systemctl("stop", *units)
        run = config.paths.run
        locks = [run / name / f"{name}.lock" for name in systemd.WATCHDOG_TIMEOUTS_S]
        for lock in (*locks, *run.glob("node/*/agent.lock")):
            try:
                with contextlib.suppress(FileNotFoundError), locked(lock, timeout_s=5):
                    pass
            except LockBusyError:
                raise SlurmPowerError(f"the {lock.stem} still runs, holding {lock}; stop it, and try again") from None
        for folder in run.glob("node/*"):  # An agent that was killed may have left jobs suspended.
            resume_abandoned(folder)

    def _clear_slurm(self, config: Config, site: Site) -> None:
        """Take back our site factors, boosts and reservations. Drains stay, since those nodes may be broken."""
        if site.is_backup_here:
            with contextlib.suppress(SlurmPowerError):
                ask_liveness(config)  # Its reservations may be guarding a panel, or holding nodes for a moving job.
                self.report("Leaving our site factors and reservations to the first controller, which still runs")
                return
        slurm = config.slurm.client()
        if cleared := clear_site_factors(config, dry_run=self.dry_run):
            self._announce("clear", f"our site factors on {cleared} pending jobs")
        journal = journal_file(config.paths.shared_dir).load()
        if (journal.placements or journal.second_requeues) and self._announce("take", "back our jobs' boosts"):
            Applier(config.slurm).abandon(journal)
        for name in reservations.names(slurm):
            if name.startswith(RESERVATION_PREFIX) and self._announce("delete", f"the reservation {name}"):
                reservations.delete(slurm, name)
        for node in slurm.nodes().values():
            if node.is_drained and node.reason.startswith(REASON_PREFIX):
                resume = f"scontrol update NodeName={node.name} State=RESUME"
                self.report(f"{node.name} stays drained ({printable(node.reason)}); once it is repaired: {resume}")

    def _lift_caps(self, config: Config) -> None:
        """Lift the jobs' caps, since no epilog will. Safe caps stay unless released, since no dimmerd will run."""
        off = Override(mode="off", parts=("caps", "dimmer") if self.release_caps else ("caps",))
        final_config = config.model_copy(update={"override": (*config.override, off)})
        for node in sorted(path.parent.name for path in config.paths.state.glob("node/*/standing.json")):
            if not self._announce("lift", f"{'all caps' if self.release_caps else 'the caps of jobs'} on {node}"):
                continue
            with standalone_caps(node, final_config) as caps:
                caps.give_up_leases(for_good=True)
                view = caps.view
            if view.original_limits_w and not view.gpus:
                raise SlurmPowerError(f"NVML does not answer on {node}, so its GPUs are still capped; try again")
            for gpu in view.gpus:
                if (site_w := view.original_limits_w.get(gpu.uuid, gpu.limit_w)) != gpu.limit_w:
                    why = f"until the next reboot, for its panel; to lift that: nvidia-smi -i {gpu.index} -pl {site_w}"
                    self.report(f"{node} gpu{gpu.index} stays at {gpu.limit_w} W {why}")

    def _remove_files(self, files: list[Path], created_folders: set[Path]) -> None:
        ours = (self.layout.lib, Path("/opt/slurm-power"))
        for path in files:
            if "site-packages" not in path.parts:
                self._announce("remove", str(path))
            if not self.dry_run:
                path_under(self.layout.root, path).unlink(missing_ok=True)
        if self.dry_run:
            return
        folders = {folder for path in files for folder in path.parents if any(map(folder.is_relative_to, ours))}
        remove_empty_folders(folders | created_folders, self.layout.root)

    def _remove_data(self, config: Config) -> None:
        paths, old_config = config.paths, Path(f"{self.layout.config}.old")
        # The shared folder goes with the history. Other hosts leave it to the controllers that still run.
        has_history = path_under(self.layout.root, paths.state / "recorder").exists()
        shared = [paths.shared] if paths.shared and paths.shared != paths.state and has_history else []
        kept = [] if self.purge else [self.layout.config, old_config, paths.key, paths.state, *shared]
        if self.purge and has_history and not self.dry_run:
            notes = path_under(self.layout.root, notes_path(paths))
            with contextlib.suppress(OSError):  # It is no link, unless it is shared with a backup controller.
                if notes.readlink().name == SHARED_NOTES_NAME:
                    notes.readlink().unlink()
        for path in (paths.run, *shared, paths.state, paths.key, self.layout.config, old_config):
            if not (full_path := path_under(self.layout.root, path)).exists():
                continue
            if path in kept:
                self.report(f"Keeping {path}; --purge removes it")
            elif self._announce("remove", str(path)):
                _remove_own(full_path, ("watchdog", "prioritizer") if path in shared else _OWN_FOLDERS)


def _remove_own(path: Path, folders: tuple[str, ...]) -> None:
    """Remove a file, or only our own `folders` and pauses from a folder, which may hold other things too."""
    if not path.is_dir():
        path.unlink()
        return
    for name in folders:
        shutil.rmtree(path / name, ignore_errors=True)
    for part in PAUSABLE_PARTS:
        pause_file(path, part).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.rmdir()
