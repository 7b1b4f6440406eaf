"""Makes the files that we install, from templates or C sources, and writes each one atomically."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically

HOST_ROOT = Path("/")


@dataclass(frozen=True)
class PlannedFile:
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


def is_current(item: PlannedFile, root: Path = HOST_ROOT) -> bool:
    """Whether the file on disk is already as planned."""
    path = path_under(root, item.path)
    if item.keep_existing:
        return os.path.lexists(path)
    if isinstance(item.content, Path):
        return path.is_symlink() and path.readlink() == item.content
    return path.is_file() and path.stat().st_mode & 0o7777 == item.mode and path.read_bytes() == item.content


def link_atomically(path: Path, target: Path | str) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)


def write_files(items: Iterable[PlannedFile], root: Path = HOST_ROOT) -> None:
    """Write the files. Each is replaced atomically, so a running hook sees the old file or the new one."""
    for item in items:
        path = path_under(root, item.path)
        make_folder(path.parent)
        if isinstance(item.content, Path):
            link_atomically(path, item.content)
        else:
            write_atomically(path, item.content, mode=item.mode)


def remove_empty_folders(folders: Iterable[Path], root: Path) -> None:
    """Remove those that hold nothing but Python's caches."""
    for folder in sorted(folders, reverse=True):
        shutil.rmtree(path_under(root, folder / "__pycache__"), ignore_errors=True)
        with contextlib.suppress(OSError):
            path_under(root, folder).rmdir()


_PACKAGE = Path(__file__).resolve().parent.parent


def asset(name: str) -> Path:
    """A file of prolog/, epilog/, spank/ or etc/, which a wheel has under share/, and a checkout at its top."""
    share = _PACKAGE / "share"
    return (share if share.is_dir() else _PACKAGE.parent) / name


def render_template(name: str, /, **values: object) -> bytes:
    """A template with each @NAME@ replaced."""
    return re.sub(r"@([A-Z_]+)@", lambda match: str(values[match[1].lower()]), asset(name).read_text()).encode()


def build_library(source: Path, library: Path, *flags: str) -> None:
    """Compile one C file into a shared library."""
    compiler = shlex.split(os.environ.get("CC") or "cc") + shlex.split(os.environ.get("CFLAGS", ""))
    # Renamed into place, since a library that is rewritten while loaded crashes its process.
    draft = library.with_name(f".{library.name}.new")
    argv = [*compiler, "-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-o", str(draft), str(source), *flags]
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=120)
    except OSError as error:
        raise SlurmPowerError(f"cannot run {compiler[0]}: {error.strerror}; install gcc, or set CC") from None
    if done.returncode:
        hint = "the compiler said"
        if "spank.h" in done.stderr:
            hint = "install Slurm's headers (libslurm-dev, slurm-devel), or set CFLAGS=-I/their/folder"
        raise SlurmPowerError(f"cannot compile {source.name}; {hint}:\n{done.stderr.strip()[:2000]}")
    draft.chmod(0o755)
    draft.replace(library)
