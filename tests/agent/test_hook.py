"""The real hook scripts on one emulated node, with the environments that Slurm's releases give them."""

import subprocess
import sys
import threading
import time

import pytest

from slurm_power.agent.caps import node as node_module
from slurm_power.agent.caps.node import NodeCaps
from slurm_power.agent.daemon import HookServer
from slurm_power.agent.standalone import standalone_caps
from slurm_power.config.load import load_config
from slurm_power.files import locked
from slurm_power.gpu.driver import Driver
from slurm_power.gpu.records import WriteResult
from slurm_power.history.records import Event
from slurm_power.lab.gpu_board import LIBRARY
from slurm_power.setup.files import write_files
from slurm_power.setup.hooks import launchers
from slurm_power.setup.layout import InstallLayout

FLAG = "SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power"


class Node:
    def __init__(self, folder, board):
        self.folder, self.board = folder, board
        (folder / "boot_id").write_text("first")
        (folder / "slurm.conf").write_text("")
        (folder / "gres.conf").write_text("AutoDetect=nvml")
        self.configure("")

    def configure(self, more):
        folder = self.folder
        (folder / "c.toml").write_text(
            f'mode = "enforce"\n[paths]\nrun = "{folder}/run"\nstate = "{folder}/state"\nkey = "{folder}/none"\n'
            f'[slurm]\nbin = "{folder}"\n'
            f'[agent]\nnvml_library = "{folder}/%n/{LIBRARY}"\nboot_id_file = "{folder}/boot_id"\n'
            f"nvml_timeout_s = 30\n{more}"
        )
        self.config = load_config(folder / "c.toml")
        write_files(launchers(self.config, InstallLayout(config=folder / "c.toml", lib=folder)))

    def environment(self, **variables):
        usual = {
            "SLURMD_NODENAME": "n1",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_UID": "1",
            "SLURM_JOB_GPUS": "0",
            FLAG: "300W",
        }
        return usual | {"SLURM_CONF": str(self.folder / "slurm.conf")} | variables

    def hook(self, kind, **variables):
        done = subprocess.run([self.folder / kind], env=self.environment(**variables), capture_output=True, text=True)
        assert done.returncode == 0
        return done.stderr

    def limits_w(self):
        return [gpu.limit_mw // 1000 for gpu in self.board.read()]


@pytest.fixture
def node(tmp_path, board):
    return Node(tmp_path, board)


def test_uuids_outrank_positions(node):
    assert node.hook("prolog", CUDA_VISIBLE_DEVICES=node.board.read()[2].uuid.decode()) == ""
    assert node.limits_w() == [700, 700, 300, 700]
    node.hook("epilog")
    assert node.limits_w() == [700] * 4


def test_a_mig_uuid_caps_its_parent(node):
    with node.board.edit() as state:
        state.gpus[1].slices = 2
    node.hook("prolog", CUDA_VISIBLE_DEVICES="MIG-" + node.board.read()[1].uuid.decode()[4:39] + "2")
    assert node.limits_w() == [700, 300, 700, 700]


@pytest.mark.parametrize(
    ("variables", "squeue_says", "watts"),
    [({"SLURM_JOB_QOS": "low"}, "high", 250), ({}, "low", 250), ({}, "high", 300), ({}, None, 250)],
)
def test_the_qos_comes_from_the_prolog_or_else_from_slurm(node, variables, squeue_says, watts):
    node.configure('[[caps.rule]]\nqos = "low"\nmax = 250')
    line = f"7|7|N/A|N/A|N/A|RUNNING|0|1|1|1|N/A|N/A|N/A|N/A|N/A|n1|{squeue_says}|"
    answer = f"echo '{line}'" if squeue_says else "exit 1"
    (node.folder / "squeue").write_text(f"#!/bin/sh\n{answer}\n")
    (node.folder / "squeue").chmod(0o755)
    node.hook("prolog", **variables)
    assert node.limits_w()[0] == watts


def test_a_prolog_that_runs_twice_keeps_the_first_baseline(node):
    for kind in ("prolog", "prolog", "epilog"):
        node.hook(kind)
    assert node.limits_w() == [700] * 4


def test_a_reboot_that_keeps_the_run_folder_still_ends_the_claims(node):
    node.hook("prolog")
    (node.folder / "boot_id").write_text("second")
    with node.board.edit() as state:
        state.gpus[0].limit_mw = 600_000  # as the site's boot script set it
    node.hook("epilog", SLURM_JOB_ID="8")
    assert node.limits_w() == [600, 700, 700, 700]


def test_a_lost_run_folder_loses_no_baseline(node):
    node.hook("prolog")
    (node.folder / "run/node/n1/ledger.json").unlink()
    node.hook("epilog")
    assert node.limits_w() == [700] * 4


def test_a_failing_disk_blocks_raises_but_not_reductions(node):
    records = []
    (node.folder / "state").write_text("a file where the folder should be")
    caps = NodeCaps("n1", lambda: node.config, lambda record, keep=True: records.append(record))
    caps.run_hook("prolog", node.environment())
    caps.run_hook("epilog", node.environment())
    assert node.limits_w()[0] == 300
    assert [record.kind for record in records if isinstance(record, Event)] == ["disk_failed"]
    (node.folder / "state").unlink()
    caps.reconcile()
    caps.close()
    assert node.limits_w()[0] == 700


@pytest.mark.parametrize("breakage", ["config", "job id", "python"])
def test_our_own_failure_never_fails_the_hook(node, breakage):
    if breakage == "config":
        (node.folder / "c.toml").unlink()
    if breakage == "python":
        (node.folder / "prolog").write_text((node.folder / "prolog").read_text().replace(sys.executable, "/gone"))
    said = node.hook("prolog", SLURM_JOB_ID="x" if breakage == "job id" else "7")
    assert {"config": "cannot read", "job id": 'SLURM_JOB_ID is "x"', "python": "/gone"}[breakage] in said
    assert "Traceback" not in said


def test_a_users_own_variables_cannot_crowd_slurms_out_of_the_request(node):
    (folder := node.folder / "run/node/n1").mkdir(parents=True)
    heard = {}
    server = HookServer(folder, lambda _, variables: heard.update(variables) or b"done\n")
    threading.Thread(target=server.serve_one, daemon=True).start()
    node.hook("prolog", **{f"{FLAG}{number}": "x" * 4096 for number in range(300)}, SLURM_JOB_ACCOUNT="low")
    assert (heard["SLURM_JOB_ACCOUNT"], [name for name in heard if "SPANK" in name]) == ("low", [FLAG])
    assert (folder / "agent.sock").stat().st_mode & 0o077 == 0


def test_the_usual_path_imports_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import slurm_power.agent.hook; print(*set(sys.modules) - before)"
    imported = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.split(".")[0] for name in imported.split()} - sys.stdlib_module_names == {"slurm_power"}


def test_an_original_limit_outlives_a_hook_that_could_not_write_it(node):
    (node.folder / "state").write_text("a file where the folder should be")
    node.hook("prolog")
    (node.folder / "state").unlink()
    node.hook("epilog")
    assert node.limits_w() == [700] * 4


def test_state_that_cannot_be_read_stops_no_reduction(node):
    (node.folder / "state/node/n1/standing.json").mkdir(parents=True)
    node.hook("prolog")
    assert node.limits_w()[0] == 300


def test_a_gpu_that_vanishes_does_not_shift_slurms_numbers(node):
    node.hook("epilog")
    with node.board.edit() as state:
        state.slots[1], state.slots[2], state.count = state.slots[2], state.slots[3], 3
    node.hook("prolog", SLURM_JOB_GPUS="2")
    assert node.limits_w() == [700, 300, 700]


TREE = """
[[hardware]]
nodes = "n1"
gpus = 4
gpu_max = "700W"
overhead = "200W"

[[device]]
name = "rpp1"
budget = "1900W"
nodes = "n1"
"""


def test_the_way_to_the_safe_cap_waits_for_a_busy_lock_and_a_slow_nvml(node, monkeypatch):
    monkeypatch.setattr(node_module, "_LOCK_TIMEOUT_S", 0.05)
    node.configure(TREE)
    config = node.config.model_copy(update={"agent": node.config.agent.model_copy(update={"nvml_timeout_s": 0.05})})
    caps = NodeCaps("n1", lambda: config, lambda record, keep=True: None)
    stopping = threading.Thread(target=caps.give_up_leases)
    with node.board.edit() as state:
        state.is_hung = True
    with locked(caps.run_dir / "lock", 1):
        stopping.start()
        time.sleep(0.3)
    time.sleep(0.5)
    with node.board.edit() as state:
        state.is_hung = False
    stopping.join()
    caps.close()
    assert node.limits_w() == [config.safe_caps_w({}, ["n1"])["n1"]] * 4 != [700] * 4


def test_a_reset_does_not_bring_back_the_last_jobs_cap(node):
    with standalone_caps("n1", node.config) as caps:
        caps.run_hook("prolog", node.environment())
        assert node.limits_w()[0] == 300
        caps.run_hook("epilog", node.environment())
        with node.board.edit() as state:
            state.gpus[0].is_lost = 1
        with caps.without_nvml(), node.board.edit() as state:
            state.gpus[0].is_lost = 0
        caps.reconcile()
    assert node.limits_w() == [700] * 4


def test_a_tried_cap_that_does_not_come_off_at_once_is_not_forgotten(node, monkeypatch):
    set_limits, uuid = Driver.set_limits, node.board.read()[0].uuid.decode()

    def refuse_to_rise(driver, limits_w):
        return {uuid: WriteResult(error="Timeout")} if limits_w == {uuid: 700} else set_limits(driver, limits_w)

    with monkeypatch.context() as patch, standalone_caps("n1", node.config) as caps:
        patch.setattr(Driver, "set_limits", refuse_to_rise)
        caps.try_cap(uuid)
    assert node.limits_w()[0] == 200
    with standalone_caps("n1", node.config) as caps:
        caps.reconcile()
    assert node.limits_w() == [700] * 4
