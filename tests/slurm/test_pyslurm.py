"""The pyslurm back end's helper processes and messages, with a stand-in for pyslurm, so that they run everywhere."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from slurm_power.lab.cluster import wait_for
from slurm_power.slurm import pyslurm_backend
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError

OR_COMMANDS = 'or set backend = "commands" under [slurm]'
# It gives its process id as a node's name, which tells the helpers apart.
STAND_IN = """
import os, pathlib, time, types

class RPCError(Exception):
    errno = 0

def load():
    folder = pathlib.Path(os.environ["SLURM_CONF"]).parent
    if (folder / "hang").exists():
        (folder / "hanging").write_text(str(os.getpid()))
        while (folder / "hanging").exists():
            time.sleep(0.02)
    node = types.SimpleNamespace(name=str(os.getpid()), state="IDLE", reason="", partitions=[], configured_gres={})
    return {node.name: node}

Nodes = types.SimpleNamespace(load=load)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Returns a back end on a machine with the given Slurm and pyslurm."""
    others = [folder for folder in sys.path if not list(Path(folder).glob("pyslurm*"))]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *others])

    def install(slurm="25.11.7", pyslurm="25.11.2", source=STAND_IN, timeout_s=60):
        (tmp_path / "slurm.conf").touch()
        (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho slurm {slurm}\n")
        (tmp_path / "sinfo").chmod(0o755)
        if pyslurm:
            (tmp_path / "pyslurm.py").write_text(source)
            (info := tmp_path / f"pyslurm-{pyslurm}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: pyslurm\nVersion: {pyslurm}\n")
        return Slurm(tmp_path / "slurm.conf", tmp_path, timeout_s, "pyslurm")

    return install


def complaint(backend):
    with pytest.raises(SlurmError) as caught:
        backend.nodes()
    return str(caught.value)


def helper_pid(backend):
    return int(*backend.nodes())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_missing_pyslurm_names_the_release_to_install(installed):
    assert complaint(installed(slurm="22.05.8", pyslurm=None)) == (
        f"pyslurm is not installed; install pyslurm 22.05.x, built against this cluster's Slurm 22.05, {OR_COMMANDS}"
    )


def test_a_pyslurm_for_another_release_names_both(installed):
    assert complaint(installed(slurm="24.11.5")) == (
        "pyslurm 25.11.2 was built for another release; "
        f"install pyslurm 24.11.x, built against this cluster's Slurm 24.11, {OR_COMMANDS}"
    )


def test_a_release_matches_without_its_leading_zero(installed):
    assert helper_pid(installed(slurm="26.05.1", pyslurm="26.5.0"))


def test_a_libslurm_that_does_not_load_names_the_cause_and_both_versions(installed):
    said = complaint(installed(source="raise ImportError('libslurmfull.so: cannot open shared object file')"))
    assert said.startswith("pyslurm 25.11.2 crashed: ImportError: libslurmfull.so: cannot open shared object file; ")
    assert said.endswith(f"built against this cluster's Slurm 25.11, {OR_COMMANDS}")


def test_a_libslurm_that_exits_is_quoted(installed):
    said = complaint(installed(source="import os; os.write(2, b'fatal: bad line 3\\n'); os._exit(1)"))
    assert said.startswith("pyslurm 25.11.2 crashed: fatal: bad line 3; check ")
    assert said.endswith(f"Slurm 25.11, {OR_COMMANDS}")


def test_a_bug_in_pyslurm_is_a_slurm_error(installed):
    said = complaint(installed(source=STAND_IN + "del Nodes"))
    assert said.startswith("pyslurm could not read nodes: AttributeError")


def test_connecting_touches_nothing_and_the_caller_never_imports_pyslurm(installed, tmp_path):
    assert "does not exist; set SLURM_CONF" in complaint(Slurm(tmp_path / "none.conf", tmp_path, 1, "pyslurm"))
    assert helper_pid(installed()) != os.getpid()
    assert "pyslurm" not in sys.modules


def test_a_helper_is_kept_until_it_dies_or_slurm_conf_changes(installed, tmp_path):
    backend = installed()
    first = helper_pid(backend)
    assert helper_pid(Slurm(tmp_path / "slurm.conf", tmp_path, 60, "pyslurm")) == first
    psutil.Process(first).kill()
    wait_for("the helper's end", lambda: has_ended(first), 60)
    second = helper_pid(backend)
    os.utime(tmp_path / "slurm.conf", (1, 1))
    assert len({first, second, helper_pid(backend)}) == 3


def test_a_call_that_hangs_is_killed_and_the_next_one_works(installed, tmp_path):
    backend = installed()
    first = helper_pid(backend)
    (tmp_path / "hang").touch()
    hasty = Slurm(tmp_path / "slurm.conf", tmp_path, 0.2, "pyslurm")
    assert complaint(hasty) == "pyslurm gave no answer in 0.2 s; is slurmctld up?"
    assert has_ended(first)
    (tmp_path / "hang").unlink()
    assert helper_pid(backend) != first


def test_a_call_that_hangs_holds_up_no_other_thread(installed, tmp_path):
    backend = installed()
    (tmp_path / "hang").touch()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(helper_pid, backend)
        wait_for("the call to hang", (tmp_path / "hanging").exists, 60)
        (tmp_path / "hang").unlink()
        quick = helper_pid(backend)
        assert not slow.done()
        (tmp_path / "hanging").unlink()
        assert slow.result() != quick


def test_a_helper_ends_with_a_killed_daemon(installed, tmp_path):
    installed()
    daemon = (
        "import os, pathlib; from slurm_power.slurm.client import Slurm; here = pathlib.Path.cwd();"
        "print(*Slurm(here / 'slurm.conf', here, 60, 'pyslurm').nodes(), flush=True);"
        "os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", daemon], cwd=tmp_path, capture_output=True, timeout=60)
    wait_for("the helper's end", lambda: has_ended(int(done.stdout)), 60)


@pytest.mark.parametrize(
    ("gres", "gpus"), [({}, 0), ({"gpu:h100": 4, "gpu:a100": 2, "shard": 800}, 6), ({"gpu": 3090}, None)]
)
def test_a_gpu_type_taken_for_a_count_is_left_to_the_commands(gres, gpus):
    node = SimpleNamespace(name="n1", state="IDLE", reason=None, partitions=[], configured_gres=gres)
    found = pyslurm_backend.read_nodes(SimpleNamespace(Nodes=SimpleNamespace(load=lambda: {"n1": node})), None)
    assert (found and found["n1"].gpus) == gpus
