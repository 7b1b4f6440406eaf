"""Compute nodes do without the heavy libraries, and other hosts get them."""

import subprocess
import sys

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.libraries import NOT_ON_NODES, node_requirements, requirements
from slurm_power.setup import install

# The hooks are `agent.hook`, and `agent.standalone` when no agent runs.
NODE_CODE = """
import pathlib
import slurm_power.agent.daemon, slurm_power.agent.hook, slurm_power.agent.standalone, slurm_power.gpu.nvml
import slurm_power.job.run, slurm_power.setup.doctor.hardware, slurm_power.setup.doctor.run
from slurm_power.cli.manuals import manual_files

manual_files(pathlib.Path())  # install makes the man pages, for which it imports every command.
"""


def run_without_heavy_libraries(code):
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_NODES}))"
    return subprocess.run([sys.executable, "-c", f"{hide}\n{code}"], capture_output=True, text=True)


def test_the_agent_the_hooks_the_wrapper_and_install_need_no_heavy_library():
    done = run_without_heavy_libraries(NODE_CODE)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_agent_the_hooks_and_the_wrapper_import_no_http_client():
    done = run_without_heavy_libraries(
        "import slurm_power.agent.daemon, slurm_power.agent.hook, slurm_power.agent.standalone, slurm_power.job.run\n"
        "from slurm_power.cli.main import main\n"
        "try: main(['run', '--help'])\n"
        "finally: assert not {'aiohttp', 'requests', 'yarl'} & set(sys.modules)"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_command_that_lacks_a_library_says_how_to_get_it():
    done = run_without_heavy_libraries("from slurm_power.cli.main import main; main(['simulate', 'power'])")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "needs highspy; compute nodes are installed without it" in done.stderr


def test_a_node_gets_every_other_library_and_the_extras_that_it_asks_for():
    assert node_requirements().keys() == requirements().keys() - set(NOT_ON_NODES) > {"click", "numpy"}
    assert node_requirements(["plot", "snmp"]).keys() - node_requirements().keys() == {"matplotlib", "gufo-snmp"}
    with pytest.raises(SystemExit, match='no extra "plots"'):
        node_requirements(["plots"])


def test_a_host_from_install_sh_gets_the_heavy_libraries_with_its_first_other_role(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    assert install._missing_libraries(["controller"]) == ()  # We never run pip in somebody else's environment.
    (tmp_path / "made-by-install.sh").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert install._missing_libraries(["node"]) == ()
    assert install._missing_libraries(["node", "controller"]) == install._missing_libraries(["login"]) == ("highspy",)


def test_adding_libraries_pins_those_in_use_and_a_failure_gives_the_next_step(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\n{ echo "$*"; cat; } > "$0.log"; exit 1\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(SlurmPowerError, match=r"pip could not add scipy.*run `slurm-power install` again"):
        install._add_libraries(["scipy"])
    log = (tmp_path / "python.log").read_text()
    assert ("--constraint=/dev/stdin scipy>=" in log, "\nnumpy==" in log) == (True, True)
