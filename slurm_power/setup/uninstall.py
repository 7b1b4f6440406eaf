"""Takes back what install and the daemons did, and only that."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_power.agent.health.suspension import resume_abandoned
from slurm_power.agent.last_good import LAST_GOOD
from slurm_power.agent.standalone import alone
from slurm_power.config.load import load_with_text
from slurm_power.config.schema import Config, Override
from slurm_power.errors import SlurmPowerError
from slurm_power.files import LockBusyError, locked
from slurm_power.prioritizer.filter_notes import notes_path
from slurm_power.prioritizer.passes import clear as clear_site_factors
from slurm_power.recorder.client import ask_roll
from slurm_power.service.pause import STOPS, pause_file
from slurm_power.setup import systemd, wiring
from slurm_power.setup.hooks import make_slurmctld_reload
from slurm_power.setup.install import digest
from slurm_power.setup.notes_folder import remove_shared_notes
from slurm_power.setup.places import Places
from slurm_power.setup.plan import HOST_ROOT, under
from slurm_power.setup.site import Site, survey
from slurm_power.slurm.commands import RESERVATION_PREFIX
from slurm_power.slurm.parse import SlurmError
from slurm_power.text import printable
from slurm_power.watchdog.apply import Applier
from slurm_power.watchdog.journal import REASON_PREFIX, journal_file


@dataclass(frozen=True)
class Uninstall:
    places: Places
    say: Callable[[str], None]
    dry_run: bool = False
    release_caps: bool = False
    purge: bool = False
    force: bool = False

    def run(self) -> None:
        places, manifest = self.places, self.places.manifest()
        found = self._config()
        config = found or Config()
        if not manifest.roles:
            self.say("slurm-power's hooks and units are not installed here.")
            if places.root == HOST_ROOT:
                with self._step():
                    self._stop_daemons(config, [])
            self._remove_data(config)
            return
        made = [Path(path) for path, first in manifest.made_for_site.items() if self._is_unedited(Path(path), first)]
        files = list(map(Path, manifest.files))

        site = None
        if places.root == HOST_ROOT:
            site = self._site(config, needs_slurm="controller" in manifest.roles)
            if self.force:
                made = self._unnamed(config, site, files, made)
            else:
                self._refuse_while_named(config, site, {*files, *made})
            with self._step():
                self._stop_daemons(config, manifest.files)
            if "controller" in manifest.roles and site and site.is_backup_here and _first_still_runs(config):
                self.say("Leaving our site factors and reservations to the first controller, whose daemons still run")
            elif "controller" in manifest.roles and site:
                with self._step():
                    self._clear_slurm(config)
            if found or self.release_caps:
                with self._step():
                    self._hand_back_gpus(config)
        notes = [path for path in (places.last_site, places.restart_due) if under(places.root, path).exists()]
        self._remove([*files, *made, *notes, places.manifest_path], set(map(Path, manifest.folders)))
        if site and self.force and "controller" in manifest.roles and not self.dry_run:
            make_slurmctld_reload(site.job_submit)  # It would go on running the filter that it has loaded.
        self._remove_data(config)
        if systemd.manages(places) and not self.dry_run:
            systemd.systemctl("daemon-reload")

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        try:
            yield
        except SlurmPowerError as error:
            if not self.force:
                raise
            for line in str(error).splitlines():
                self.say(f"Going on, though: {printable(line)}")

    def _config(self) -> Config | None:
        """Where /etc/slurm is shared, another host's uninstall may have taken the config already."""
        places = self.places
        copies = sorted(under(places.root, Config().paths.run).glob(f"node/*/{LAST_GOOD}"))
        for path in (under(places.root, places.config), *copies):
            if path.exists():
                with self._step():
                    return load_with_text(path, places.root)[0]
        if "node" in places.manifest().roles and places.root == HOST_ROOT and not self.release_caps:
            with self._step():
                raise SlurmPowerError(
                    f"{places.config} is gone, and with it the safe caps; restore it, or add --release-caps"
                )
        return None

    def _is_unedited(self, path: Path, first_digest: str) -> bool:
        here = under(self.places.root, path)
        return here.is_file() and digest(here.read_bytes()) == first_digest

    def _did(self, verb: str, past: str, what: str) -> None:
        self.say(f"Would {verb} {what}" if self.dry_run else f"{past} {what}")

    def _site(self, config: Config, *, needs_slurm: bool) -> Site | None:
        with self._step():
            try:
                return survey(config.slurm.commands())
            except SlurmError as error:
                if needs_slurm:
                    raise SlurmPowerError(
                        f"{error}\nour site factors and reservations can be cleared only while slurmctld runs"
                    ) from None
        return None

    def _refuse_while_named(self, config: Config, site: Site | None, files: set[Path]) -> None:
        if named := wiring.references(config.slurm.commands().conf, site, files):
            lines = "\n".join(f"  {printable(line, 200)}" for line in named)
            raise SlurmPowerError(
                f"Slurm still names our files, so nothing was removed:\n{lines}\n"
                "take those lines out, restart slurmctld and the slurmds, and run this again"
            )

    def _unnamed(self, config: Config, site: Site | None, files: list[Path], scripts: list[Path]) -> list[Path]:
        """Slurm can do without our own files, but not without a script that we made for the site and that it names."""
        conf = config.slurm.commands().conf
        kept = [path for path in scripts if (not site and not conf.exists()) or wiring.references(conf, site, {path})]
        for line in wiring.references(conf, site, set(files)):
            self.say(f"Take this line out, since its file is going: {printable(line, 200)}")
        for path in kept:
            self.say(f"Keeping {path} for Slurm; it does nothing now, so take it out of slurm.conf and delete it")
        return [path for path in scripts if path not in kept]

    def _stop_daemons(self, config: Config, files: list[str]) -> None:
        if self.dry_run:
            return
        if systemd.manages(self.places) and (units := systemd.lasting_units(files)):
            systemd.systemctl("stop", *units)
        run = config.paths.run
        for lock in (*(run / name / f"{name}.lock" for name in systemd.DAEMONS), *run.glob("node/*/agent.lock")):
            try:
                with contextlib.suppress(FileNotFoundError), locked(lock, timeout_s=5):
                    pass
            except LockBusyError:
                raise SlurmPowerError(
                    f"the {lock.stem} still runs, and holds {lock}; stop it, and run this again"
                ) from None
        for folder in run.glob("node/*"):  # An agent that was killed may have left jobs suspended.
            resume_abandoned(folder)

    def _clear_slurm(self, config: Config) -> None:
        slurm = config.slurm.commands()
        if cleared := clear_site_factors(config, dry_run=self.dry_run):
            self._did("clear", "Cleared", f"our site factors on {cleared} pending jobs")
        if (journal := journal_file(config.paths.shared_dir).load()).placements or journal.renewals:
            if not self.dry_run:
                Applier(config.slurm).abandon(journal)
            self._did("take", "Took", f"back our boosts of {len(journal.placements)} requeued jobs")
        for name in slurm.reservation_names():
            if name.startswith(RESERVATION_PREFIX):
                if not self.dry_run:
                    slurm.delete_reservation(name)
                self._did("delete", "Deleted", f"the reservation {name}")
        for node in slurm.nodes().values():
            if node.is_drained and node.reason.startswith(REASON_PREFIX):
                resume = f"scontrol update NodeName={node.name} State=RESUME"
                self.say(f"{node.name} stays drained ({printable(node.reason)}); once it is mended: {resume}")

    def _hand_back_gpus(self, config: Config) -> None:
        """No epilog will lift the jobs' caps, and no dimmerd will guard the panels."""
        off = Override(mode="off", parts=("caps", "dimmer") if self.release_caps else ("caps",))
        last = config.model_copy(update={"override": (*config.override, off)})
        for node in sorted(path.parent.name for path in config.paths.state.glob("node/*/standing.json")):
            if self.dry_run:
                self.say(f"Would lift the jobs' caps on {node}{', and any safe cap' * self.release_caps}")
                continue
            with alone(node, last) as caps:
                caps.give_up_leases(for_good=True)
                view = caps.view
            if view.baselines_w and not view.gpus:
                raise SlurmPowerError(f"NVML does not answer on {node}, so its GPUs are still capped; try again")
            for gpu in view.gpus:
                if (site_w := view.baselines_w.get(gpu.uuid, gpu.limit_w)) != gpu.limit_w:
                    self.say(
                        f"{node} gpu{gpu.index} stays at {gpu.limit_w} W until the next reboot, so that its panel is "
                        f"safe; to lift that: nvidia-smi -i {gpu.index} -pl {site_w}"
                    )

    def _remove(self, files: list[Path], made: set[Path]) -> None:
        ours = (self.places.lib, Path("/opt/slurm-power"))
        for path in files:
            if not self.dry_run:
                under(self.places.root, path).unlink(missing_ok=True)
            if "site-packages" not in path.parts:
                self._did("remove", "Removed", str(path))
        folders = {above for path in files for above in path.parents if any(map(above.is_relative_to, ours))}
        for folder in sorted(folders | made, reverse=True) if not self.dry_run else ():
            shutil.rmtree(under(self.places.root, folder / "__pycache__"), ignore_errors=True)
            with contextlib.suppress(OSError):  # It holds something that is not ours.
                under(self.places.root, folder).rmdir()

    def _remove_data(self, config: Config) -> None:
        paths, old_config = config.paths, Path(f"{self.places.config}.old")
        # The shared folder goes with the history. Other hosts leave it to the controllers that still run.
        has_history = under(self.places.root, paths.state / "recorder").exists()
        shared = [paths.shared] if paths.shared and paths.shared != paths.state and has_history else []
        kept = [] if self.purge else [self.places.config, old_config, paths.key, paths.state, *shared]
        if self.purge and has_history and not self.dry_run:
            remove_shared_notes(under(self.places.root, notes_path(paths)))
        for path in (paths.run, *shared, paths.state, paths.key, self.places.config, old_config):
            here = under(self.places.root, path)
            if not here.exists():
                continue
            if path in kept:
                self.say(f"Keeping {path}; --purge removes it")
                continue
            if not self.dry_run:
                _remove_own(
                    here, ("watchdog", "prioritizer") if path in shared else ("node", "filter", *systemd.DAEMONS)
                )
            self._did("remove", "Removed", str(path))


def _first_still_runs(config: Config) -> bool:
    """Its reservations may then be guarding a panel, or holding nodes for a job that is moving."""
    try:
        ask_roll(config)
    except SlurmPowerError:
        return False
    return True


def _remove_own(path: Path, folders: tuple[str, ...]) -> None:
    """A config may point `state` at a folder that holds other things too."""
    if not path.is_dir():
        path.unlink()
        return
    for name in folders:
        shutil.rmtree(path / name, ignore_errors=True)
    for part in STOPS:
        pause_file(path, part).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.rmdir()
