"""Where the job-submit filter keeps its notes. It writes them as the Slurm user."""

import contextlib
import os
from pathlib import Path

from slurm_power.files import make_folder
from slurm_power.setup.site import Site

_SHARED_NAME = "slurm-power-filter-notes"


def prepare_notes(notes: Path, site: Site) -> None:
    """With a backup controller, `notes` becomes a link to one file in StateSaveLocation.

    Not in `[paths] shared`, which may hang by itself: the filter writes under a lock under which slurmctld already
    writes to StateSaveLocation.
    """
    make_folder(notes.parent)
    if site.shared_folder:
        # Where it is not mounted, or root is squashed and the prioritizer might not read them, they stay here.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _link(notes, site.shared_folder.with_name(_SHARED_NAME), site.slurm_uid)
    elif notes.is_symlink() and not notes.exists():
        notes.unlink()
    for path in (notes.parent, notes):
        with contextlib.suppress(FileNotFoundError):
            os.chown(path, site.slurm_uid, -1, follow_symlinks=False)


def _link(notes: Path, shared: Path, slurm_uid: int) -> None:
    """The first controller to be installed brings its notes along."""
    own = notes.read_bytes() if notes.is_file() and not notes.is_symlink() else b""
    with contextlib.suppress(FileExistsError), open(shared, "xb") as file:
        os.fchown(file.fileno(), slurm_uid, -1)
        file.write(own)
    draft = notes.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(shared)
    draft.replace(notes)


def remove_shared_notes(notes: Path) -> None:
    if notes.is_symlink() and (shared := notes.readlink()).name == _SHARED_NAME:
        with contextlib.suppress(OSError):
            shared.unlink()
