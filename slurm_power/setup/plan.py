"""Makes the files that we install, from templates or C sources, and writes each one atomically."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically

HOST_ROOT = Path("/")


@dataclass(frozen=True)
class Item:
    """A file to install. `path` is as the host will see it, and `content` is the file's bytes or a link's target."""

    path: Path
    content: bytes | Path
    mode: int = 0o644
    keep_existing: bool = False  # Once it exists, the admin may edit it, so it is never overwritten.


def path_under(root: Path, path: Path) -> Path:
    """Where a host's path is found when that host's files are under `root`, as an image's are."""
    full_path = root / path.relative_to(HOST_ROOT)
    if not full_path.parent.resolve().is_relative_to(root.resolve()):
        raise SlurmPowerError(f"{full_path} leads out of {root} through a link; make that link relative")
    return full_path


def is_current(item: Item, root: Path = HOST_ROOT) -> bool:
    """Whether the file on disk is already as planned."""
    path = path_under(root, item.path)
    if item.keep_existing:
        return os.path.lexists(path)
    if isinstance(item.content, Path):
        return path.is_symlink() and path.readlink() == item.content
    return path.is_file() and path.stat().st_mode & 0o7777 == item.mode and path.read_bytes() == item.content


def put(items: Iterable[Item], root: Path = HOST_ROOT) -> None:
    """Write the files. Each is replaced atomically, so a running hook sees the old file or the new one."""
    for item in items:
        path = path_under(root, item.path)
        make_folder(path.parent)
        if isinstance(item.content, Path):
            draft = path.with_name(f".{path.name}.new")
            draft.unlink(missing_ok=True)
            draft.symlink_to(item.content)
            draft.replace(path)
        else:
            write_atomically(path, item.content, mode=item.mode)
