"""packaging/find-python.sh, among stand-ins for other distributions' Pythons."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "packaging/find-python.sh"


@pytest.fixture
def find(tmp_path):
    def find(minors, os_release="", without_venv=(), **variables):
        """`minors` gives each name's release. Each stand-in runs the real test, with its own version."""
        for name, minor in minors.items():
            ensurepip = "None" if name in without_venv else "sys"
            setup = f"import sys; sys.version_info = (3, {minor}); sys.modules['ensurepip'] = {ensurepip}"
            (tmp_path / name).write_text(f'#!/bin/sh\nexec {sys.executable} -S -c "{setup}; $3"\n')
            (tmp_path / name).chmod(0o755)
        (tmp_path / "os-release").write_text(os_release.replace(";", "\n"))
        variables |= {"PATH": "/usr/bin:/bin", "PYTHON_FOLDERS": tmp_path, "OS_RELEASE": tmp_path / "os-release"}
        done = subprocess.run(["sh", SCRIPT], env=variables, capture_output=True, text=True)
        return done.returncode, (done.stdout + done.stderr).strip().replace(f"{tmp_path}/", "")

    return find


def test_the_systems_own_comes_first_and_then_the_newest_that_has_venv(find):
    others = {"python3.11": 11, "python3.12": 12, "python3.13": 13}
    assert find({"python3": 11, **others}) == (0, "python3")
    assert find({"python3": 9, **others}, without_venv=["python3.13"]) == (0, "python3.12")


@pytest.mark.parametrize(
    ("os_release", "step"),
    [
        ('ID="rocky";ID_LIKE="rhel centos fedora";VERSION_ID="9.4"', "dnf install python3.12"),
        ('ID="rhel";ID_LIKE="fedora";VERSION_ID="8.10"', "dnf install python3.12"),
        ('ID="centos";ID_LIKE="rhel fedora";VERSION_ID="9"', "dnf install python3.12"),
        ('ID=ubuntu;ID_LIKE=debian;VERSION_ID="22.04"', "apt install python3.11-venv"),
        ('ID=debian;VERSION_ID="13"', "apt install python3-venv"),
        ('ID="sles";ID_LIKE="suse";VERSION_ID="15.6"', "zypper install python311"),
        ("", "set PYTHON to it"),
    ],
)
def test_with_none_it_names_the_distributions_package(find, os_release, step):
    status, output = find({"python3": 9, "python3.10": 10}, os_release)
    assert (status, output.endswith(step)) == (1, True)


def test_a_python_that_lacks_only_venv_gets_that_packages_name(find):
    output = "slurm-power: python3.11 has no venv; run: apt install python3.11-venv"
    assert find({"python3": 10, "python3.11": 11}, without_venv=["python3.11"]) == (1, output)


def test_one_that_was_asked_for_is_never_passed_over(find, tmp_path):
    status, output = find({"python3": 12, "old": 9}, PYTHON=tmp_path / "old")
    assert (status, "PYTHON=old is not Python 3.11" in output) == (1, True)


def test_root_runs_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "venv.py").write_text("open('ran', 'w')")
    done = subprocess.run(["sh", SCRIPT], env={"PYTHON": sys.executable}, cwd=tmp_path, capture_output=True)
    assert (done.returncode, (tmp_path / "ran").exists()) == (0, False)
