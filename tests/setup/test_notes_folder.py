import os

from slurm_power.config.load import parse_config
from slurm_power.config.schema import Paths
from slurm_power.prioritizer.decide import notes_path, read_notes
from slurm_power.setup.install import prepare_notes
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import Site
from slurm_power.setup.uninstall import Uninstaller


def installed(state, location, *hosts):
    settings = {"SlurmctldHost": [*hosts], "StateSaveLocation": [str(location)], "SlurmUser": [f"u({os.getuid()})"]}
    paths = Paths(state=state)
    prepare_notes(notes_path(paths), Site(release=(22, 5), conf="", bin_dir="", settings=settings, nodes={}))
    return paths


def test_a_new_backup_shares_the_first_controllers_notes(tmp_path):
    first = installed(tmp_path / "first", tmp_path, "a")
    notes_path(first).write_text("7 1 47\n")
    assert not list(tmp_path.glob("slurm-power*"))
    installed(first.state, tmp_path, "a", "b")
    backup = installed(tmp_path / "backup", tmp_path, "a", "b")
    assert read_notes(backup).values == {"7": 47}
    with notes_path(backup).open("a") as file:
        file.write("7\n8 1 0\n")
    assert read_notes(installed(first.state, tmp_path, "a", "b")).values == {"8": 0}


def test_the_notes_stay_here_while_there_is_nowhere_to_share_them(tmp_path):
    (location := tmp_path / "saved").mkdir()
    assert notes_path(installed(tmp_path / "first", location, "a", "b")).is_symlink()
    location.rename(tmp_path / "moved")
    assert not notes_path(installed(tmp_path / "first", tmp_path / "moved", "a")).is_symlink()
    assert not notes_path(installed(tmp_path / "first", location, "a", "b")).is_symlink()


def test_only_the_first_controllers_purge_takes_the_shared_notes(tmp_path):
    config = parse_config('[paths]\nstate = "/state"')
    (tmp_path / "first/state/recorder").mkdir(parents=True)
    for host, left in (("backup", 1), ("first", 0)):
        installed(tmp_path / host / "state", tmp_path, "a", "b")
        Uninstaller(InstallLayout(root=tmp_path / host, config=tmp_path / "none.toml"), print, purge=True)._remove_data(
            config
        )
        assert len(list(tmp_path.glob("slurm-power*"))) == left
