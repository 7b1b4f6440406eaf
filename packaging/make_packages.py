"""Builds dist/slurm-power-node and dist/slurm-power as debs or RPMs, for the Python and the CPU type that run this.

Usage: make_packages.py deb|rpm. RELEASE and PACKAGER set those fields, and DIST the folder.
"""

import compileall
import gzip
import hashlib
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parent
PYTHON = f"python3.{sys.version_info.minor}"
NODE, CONTROLLER = "slurm-power-node", "slurm-power"
LIB = Path("usr/lib/slurm-power")
SHIPPED = LIB / "shipped"
LIBRARIES = {NODE: SHIPPED / "lib" / PYTHON / "site-packages", CONTROLLER: LIB / "more" / PYTHON}
# Not imported, since add_own_files must import the package from the built tree.
NOT_ON_NODES = runpy.run_path(str(SOURCE / "slurm_power/libraries.py"))["NOT_ON_NODES"]
# rich's syntax colouring and Markdown, which we do not use, and time zones, which the system has.
UNUSED = ("pygments", "markdown_it", "mdurl", "tzdata")
EXTRAS = ("modbus", "snmp")
OLDEST_GLIBC = 28  # 2.28, of RHEL 8
TOOLS = {"deb": ("dpkg-deb", "apt install dpkg"), "rpm": ("rpmbuild", "dnf install rpm-build, or apt install rpm")}


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{Path(argv[0]).name} failed; see above")
    return done.stdout.strip()


def write(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)


def render_template(template: Path, values: dict[str, str]) -> bytes:
    return re.sub(r"@([A-Z_]+)@", lambda match: values[match[1]], template.read_text()).encode()


def install_libraries(work: Path) -> None:
    """Install each package's libraries into its tree, from one resolution, so that all versions agree."""
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *(line for name in EXTRAS for line in project["optional-dependencies"][name])]
    for_nodes = [line for line in project["dependencies"] if not line.startswith(NOT_ON_NODES)]
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, OLDEST_GLIBC + 1))]
    portable = ["--only-binary=:all:", *(f"--platform={tag}_{platform.machine()}" for tag in tags)]

    run(sys.executable, "-m", "venv", work / "pip")
    pip, wheels = (f"{work}/pip/bin/pip", "--quiet"), work / "wheels"
    run(*pip, "download", "--dest", wheels, *portable, *needed)
    run(*pip, "wheel", "--no-deps", "--wheel-dir", work, SOURCE)
    install = (*pip, "--isolated", "install", "--no-index", "--no-compile", f"--find-links={wheels}", *portable)
    node, controller = (work / name / LIBRARIES[name] for name in (NODE, CONTROLLER))
    run(*install, "--target", node, *for_nodes)
    taken = {path.name.removesuffix(".dist-info").lower() for path in node.glob("*.dist-info")}
    others = [path for path in wheels.iterdir() if "-".join(path.name.lower().split("-")[:2]) not in taken]
    run(*install, "--no-deps", "--target", controller, *others)
    run(*install, "--no-deps", "--upgrade", "--target", node, *work.glob("*.whl"))
    for folder in (node, controller):
        trim(folder)
        compileall.compile_dir(folder, quiet=2, workers=0, stripdir=folder)
    # Relative, so that it holds for each copy of `shipped` and in an unpacked package.
    write(node / "slurm-power-more.pth", f"{os.path.relpath(LIBRARIES[CONTROLLER], LIBRARIES[NODE])}\n".encode())


def trim(folder: Path) -> None:
    """Delete what the libraries need only for their own tests, or for compiling against them."""
    unused_libraries = (path for name in UNUSED for path in folder.glob(f"{name}*"))
    for unused in (folder / "bin", folder / "share", *unused_libraries, *folder.rglob("tests")):
        shutil.rmtree(unused, ignore_errors=True)
    for path in folder.rglob("*"):
        is_ours = path.is_relative_to(folder / "slurm_power")
        if path.name == "direct_url.json" or (
            path.suffix in (".a", ".c", ".cpp", ".h", ".pc", ".pxd", ".pyi", ".pyx") and not is_ours
        ):
            path.unlink()
        elif path.is_file():
            if path.suffix == ".py" and (text := path.read_bytes()).startswith(b"#!"):
                path.write_bytes(b"# " + text[2:])  # It is only ever imported.
            is_script = ".sh" in path.suffixes
            path.chmod(0o755 if is_script or ".so" in path.suffixes else 0o644)


def add_own_files(work: Path, kind: str) -> dict[str, str]:
    """Add the plugins, manuals, command and scripts to the trees. Return the values for the templates."""
    tree = work / NODE
    sys.path[:0] = [str(work / name / LIBRARIES[name]) for name in (NODE, CONTROLLER)]
    from slurm_power import __version__
    from slurm_power.cli.manuals import manual_files
    from slurm_power.errors import SlurmPowerError
    from slurm_power.setup.hooks import prebuild_plugins

    try:
        plugins = b"".join(path.read_bytes() for path in prebuild_plugins())
    except SlurmPowerError as error:
        sys.exit(str(error))
    for item in manual_files(tree / "usr/share"):
        assert isinstance(item.content, bytes)
        if item.path.is_relative_to(tree / "usr/share/man"):
            write(Path(f"{item.path}.gz"), gzip.compress(item.content, mtime=0))
        else:
            write(item.path, item.content)
    if kind == "deb":
        (tree / "usr/share/zsh/site-functions").rename(tree / "usr/share/zsh/vendor-completions")

    write(tree / SHIPPED / "pyvenv.cfg", b"home = /usr/bin\ninclude-system-site-packages = false\n")
    (tree / SHIPPED / "bin").mkdir()
    (tree / SHIPPED / "bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    for name in ("python3", PYTHON):  # A job that install.sh's build began runs its probes here by such a name.
        (tree / SHIPPED / "bin" / name).symlink_to("python")
    (tree / SHIPPED / "lib64").symlink_to("lib")  # Red Hat's Python looks there.
    records = b"".join(path.read_bytes() for path in sorted(tree.rglob("RECORD")))
    write(tree / SHIPPED / "build-id", hashlib.sha256(PYTHON.encode() + records + plugins).hexdigest()[:12].encode())
    write(tree / "usr/bin/slurm-power", render_template(HERE / "slurm-power.in", {"PYTHON": PYTHON}), 0o755)
    write(tree / LIB / "activate", (HERE / "activate").read_bytes(), 0o755)
    write(tree / LIB / "retire.sh", (HERE / "retire.sh").read_bytes())
    for name in (NODE, CONTROLLER):
        write(work / name / "usr/share/doc" / name / "copyright", (SOURCE / "LICENSE").read_bytes())
        write(work / name / "usr/share/doc" / name / "CHANGELOG.md", (SOURCE / "CHANGELOG.md").read_bytes())

    # The time of the build, so that a later one is an upgrade.
    release = os.environ.get("RELEASE") or time.strftime("%Y%m%d%H%M%S", time.gmtime())
    return {
        "VERSION": __version__,
        "RELEASE": f"{release}.py3{sys.version_info.minor}",
        "PYTHON": PYTHON,
        "GLIBC": f"2.{max(OLDEST_GLIBC, *map(int, re.findall(rb'GLIBC_2[.]([0-9]+)', plugins)))}",
        "PACKAGER": os.environ.get("PACKAGER") or "slurm-power <root@localhost.localdomain>",
        "DATE": time.strftime("%a %b %d %Y"),
    }


def make_debs(work: Path, values: dict[str, str]) -> list[Path]:
    for name in (NODE, CONTROLLER):
        tree = work / name
        files = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
        sums = (
            f"{hashlib.md5(p.read_bytes(), usedforsecurity=False).hexdigest()}  {p.relative_to(tree)}\n" for p in files
        )
        own = {"ARCH": run("dpkg", "--print-architecture"), "SIZE_KB": run("du", "-sk", tree).split()[0]}
        write(tree / "DEBIAN/md5sums", "".join(sums).encode())
        for template in (HERE / "deb").glob(f"{name}.*"):
            content = render_template(template, values | own)
            write(tree / "DEBIAN" / template.suffix[1:], content, 0o755 if content.startswith(b"#!") else 0o644)
        run("dpkg-deb", "--root-owner-group", "-Zzstd", "-z6", "--build", tree, work)
    return list(work.glob("*.deb"))


def make_rpms(work: Path, values: dict[str, str]) -> list[Path]:
    write(work / "slurm-power.spec", render_template(HERE / "rpm/slurm-power.spec", values))
    macros = (f"--define=_topdir {work}/rpm", f"--define=trees {work}")
    run("rpmbuild", "--quiet", "-bb", *macros, work / "slurm-power.spec")
    return list(work.glob("rpm/RPMS/*/*.rpm"))


def main(kind: str) -> None:
    tool, step = TOOLS[kind]
    if not shutil.which(tool):
        sys.exit(f"`make {kind}` needs {tool}; run: {step}")
    os.umask(0o022)
    # With it, the tools would change the times of sources, and so outdate their byte code.
    os.environ.pop("SOURCE_DATE_EPOCH", None)
    dist = Path(os.environ.get("DIST") or SOURCE / "dist")
    dist.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        install_libraries(work)
        packages = (make_debs if kind == "deb" else make_rpms)(work, add_own_files(work, kind))
        for older in dist.glob(f"slurm-power*.py3{sys.version_info.minor}[._]*{kind}"):
            older.unlink()
        if kind == "rpm":  # rpmlint looks for it there.
            shutil.copyfile(HERE / "rpm/rpmlintrc", dist / "slurm-power.rpmlintrc")
        for package in sorted(packages):
            print(shutil.move(package, dist))


if __name__ == "__main__":
    main(sys.argv[1])
