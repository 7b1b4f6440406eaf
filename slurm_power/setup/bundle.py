"""A bundle: a folder with all that an image needs, so that installing there needs no network, compiler or Slurm."""

import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import msgspec

import slurm_power
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile, make_folder
from slurm_power.libraries import node_requirements, requirements
from slurm_power.setup.files import PlannedFile, asset, path_under
from slurm_power.setup.hooks import PLUGIN
from slurm_power.setup.layout import Role
from slurm_power.setup.site import Site

IMAGE_VENV = Path("/opt/slurm-power/image")
_PACKAGE = Path(slurm_power.__file__).parent
_ASSETS = ("prolog", "epilog", "spank", "etc")
_CONFIG = "slurm-power.toml"

# The folders of Python packages: those for every image, and those that a compute node's image does without.
_NODE_PACKAGES, _MORE_PACKAGES = "packages", "more-packages"


class _BundleInfo(msgspec.Struct, frozen=True):
    python: str
    machine: str
    build: str
    site: Site


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)


def _own_files() -> dict[Path, Path]:
    """Our own files, by their path in a wheel, whether we run from a wheel or from a checkout."""
    files = {path.relative_to(_PACKAGE.parent): path for path in _files_in(_PACKAGE)}
    for name in _ASSETS:
        files |= {Path("slurm_power/share") / p.relative_to(asset("")): p for p in _files_in(asset(name))}
    return files


def build_digest() -> str:
    digest = hashlib.sha256()
    for name, path in sorted(_own_files().items()):
        digest.update(f"{name}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def _library_files(names: Iterable[str]) -> dict[Path, Path]:
    """The installed files of these libraries and of all that they need, by their path in site-packages."""
    files, seen, waiting = {}, set(), list(names)
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        try:
            listed = metadata.files(name) or []
        except metadata.PackageNotFoundError:
            continue  # It is for another platform, or this host is a compute node and lacks it.
        waiting += requirements(name)
        for file in listed:
            source = Path(str(file.locate()))
            # A deb or an RPM leaves out the libraries' tests and headers.
            if ".." not in file.parts and file.suffix != ".pyc" and source.exists():
                files[Path(file)] = source
    return files


def make_bundle(folder: Path, site: Site, config_text: str, plugin: bytes) -> None:
    info = StateFile(folder / "bundle.json", _BundleInfo, lambda: _BundleInfo("", "", "", site))
    if folder.exists() and any(folder.iterdir()) and not info.path.exists():
        raise SlurmPowerError(f"{folder} holds other files; name a new folder for the bundle")
    node_files = _own_files() | _library_files(node_requirements())
    more_files = {name: source for name, source in _library_files(requirements()).items() if name not in node_files}
    for packages, files in ((folder / _NODE_PACKAGES, node_files), (folder / _MORE_PACKAGES, more_files)):
        shutil.rmtree(packages, ignore_errors=True)
        for name, source in files.items():
            shutil.copyfile(source, make_folder((packages / name).parent) / name.name)
    (folder / PLUGIN).write_bytes(plugin)
    (folder / _CONFIG).write_text(config_text, encoding="utf-8")
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if not info.save(_BundleInfo(python, platform.machine(), build_digest(), site)):
        raise SlurmPowerError(f"cannot write {info.path}; free some space there")
    info.path.chmod(0o644)


class Bundle:
    def __init__(self, folder: Path) -> None:
        def refuse_missing() -> _BundleInfo:
            raise SlurmPowerError(f"{folder} is no bundle; make one with `slurm-power install --make-bundle FOLDER`")

        self._folder = folder
        self.info = info = StateFile(folder / "bundle.json", _BundleInfo, refuse_missing).load()
        if info.build != build_digest():  # Our templates would be put around another release's code.
            command = f"PYTHONPATH={folder}/{_NODE_PACKAGES} {info.python} -m slurm_power install ..."
            raise SlurmPowerError(f"{folder} is from another build of slurm-power; make it again, or run: {command}")
        self.plugin = (folder / PLUGIN).read_bytes()
        self.config_text = (folder / _CONFIG).read_text(encoding="utf-8")
        self.packages = IMAGE_VENV / "lib" / info.python / "site-packages"

    def environment(self, root: Path, roles: Collection[Role]) -> Iterator[PlannedFile]:
        """The files of a virtual environment on the image's own Python."""
        pythons = [Path(folder) / self.info.python for folder in ("/usr/bin", "/usr/local/bin")]
        if not (python := next((path for path in pythons if os.path.lexists(path_under(root, path))), None)):
            fix = "install it in the image, or make the bundle with the image's Python"
            raise SlurmPowerError(f"{root} has no {pythons[0]} ({self.info.machine}), which the bundle needs; {fix}")
        settings = f"home = {python.parent}\ninclude-system-site-packages = false\n"
        yield PlannedFile(IMAGE_VENV / "pyvenv.cfg", settings.encode())
        yield PlannedFile(IMAGE_VENV / "bin/python", python)
        yield PlannedFile(IMAGE_VENV / "lib64", Path("lib"))  # Red Hat's Python looks there.
        names = [_NODE_PACKAGES] if set(roles) == {"node"} else [_NODE_PACKAGES, _MORE_PACKAGES]
        for name in names:
            if not (folder := self._folder / name).exists():
                raise SlurmPowerError(f"the bundle was made on a compute node, and lacks {name}/; use another host")
            for path in _files_in(folder):
                yield PlannedFile(self.packages / path.relative_to(folder), path.read_bytes())
