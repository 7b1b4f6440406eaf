"""Builds the guests' disk, and leaves their logs after a failure."""

import hashlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from slurm_power.lab import redfish
from slurm_power.lab.build import build_hardware
from slurm_power.lab.gpu_board import GpuBoard
from slurm_power.lab.layout import Lab, LabSpec
from tests.vm.cluster import Cluster
from tests.vm.guests import NODES, Guest

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "slurm-power/vm")
PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "socat": "socat",
}


def build(script, *arguments):
    subprocess.run([HERE / script, *arguments], env=os.environ | {"PYTHON": sys.executable}, check=True)


def base_root():
    base = CACHE / hashlib.sha256((HERE / "base.sh").read_bytes()).hexdigest()[:12]
    if not base.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        CACHE.mkdir(parents=True)
        build("base.sh", CACHE / "draft")
        (CACHE / "draft").rename(base)
    return base


def emulated_hardware(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        spec = LabSpec(nodes=len(NODES), ports={"bmc": probe.getsockname()[1]}, run_dir=str(folder / "run"))
    lab = Lab(folder)
    build_hardware(lab, spec)
    for node in NODES:
        with GpuBoard(lab.node_dir(node)).edit() as state:
            state.settled_ns = 0  # A guest has a clock of its own.
    lab.etc.mkdir()
    redfish.password_path(lab).write_text(secrets.token_urlsafe())
    return lab


@pytest.fixture(scope="session")
def machines(request):
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        pytest.exit(f"install these Debian packages first: {' '.join(missing)}", 1)
    if os.geteuid():
        pytest.exit("run this as root, which it takes to build the guests' disk", 1)
    folder = Path(tempfile.mkdtemp(prefix="slurm-power-vm-", dir="/var/tmp"))
    try:
        lab = emulated_hardware(folder / "lab")
        cluster = Cluster(lab)
        redfish.serve_bmcs(lab, cluster)
        build("disk.sh", base_root(), folder)
        yield cluster
    finally:
        for path in folder.iterdir():
            if path.suffix != ".log" or not request.session.testsfailed:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if any(folder.iterdir()):
            request.config.add_cleanup(lambda: print(f"The guests' logs are in {folder}"))
        else:
            folder.rmdir()


@pytest.fixture(scope="module")
def booted(machines, request):
    """New guests for each file, which names them in GUESTS."""
    try:
        machines.boot(request.module.GUESTS)
        yield machines
    finally:
        machines.each(Guest.power_off)
