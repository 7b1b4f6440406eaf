"""The last release wrote the files in stored/, in a lab. Each one's format or meaning has changed since."""

import json
import os
import shutil
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest

from slurm_power.agent.caps.state import BootState as NodeLedger
from slurm_power.agent.probes.gpu_history import GpuHistory
from slurm_power.config.schema import Paths
from slurm_power.dimmer.controller import SavedState
from slurm_power.dimmer.curtail import SavedCurtailments
from slurm_power.files import StateFile
from slurm_power.history.spool import Spool
from slurm_power.job.folder import RunFolder, sweep
from slurm_power.prioritizer.decide import QueueSnapshot, take_back
from slurm_power.prioritizer.policies import JobKind
from slurm_power.prioritizer.state import FactorLedger, RunTimes
from slurm_power.watchdog.listener import _Roster
from slurm_power.wire.messages import HealthMessage, decode
from tests.prioritizer.jobs import job

STORED = Path(__file__).with_name("stored")


def put(name, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(STORED / name, path))


def without_new_keys(new, old):
    if isinstance(old, dict):
        return {key: without_new_keys(new[key], old[key]) for key in old}
    if isinstance(old, list):
        return [without_new_keys(*pair) for pair in zip(new, old, strict=True)]
    return new


def check_is_whole(opened, old):
    assert without_new_keys(json.loads(msgspec.json.encode(opened)), old) == old


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("curtailments.json", SavedCurtailments),
        ("keepsake.json", SavedState),
        ("roster.json", _Roster),
        ("gpus.json", GpuHistory),
        ("ledger.json", NodeLedger),
    ],
)
def test_a_state_file_keeps_every_value(tmp_path, name, kind):
    opened = StateFile(put(name, tmp_path / name), kind, kind).load()
    check_is_whole(opened, json.loads((STORED / name).read_bytes())["data"])


def test_a_spooled_finding_keeps_every_value_and_its_turn(tmp_path):
    old = put("finding.msgpack", tmp_path / "00000000000000000001-9949bef7")
    spool = Spool(tmp_path)
    spool.put(b"later", is_alert=True)
    assert spool.names()[0] == old.name
    values = msgspec.msgpack.decode(old.read_bytes()[1:])
    check_is_whole(decode(old.read_bytes(), HealthMessage), json.loads(json.dumps(values)))


def test_site_factors_from_before_the_filters_notes_are_still_ours(tmp_path):
    put("site-factors.json", tmp_path / "prioritizer/site-factors.json")
    owned = FactorLedger(Paths(state=tmp_path)).owned
    assert take_back(QueueSnapshot([job(5), job(6), job(8)], {5: 4967, 6: 4287, 8: 500}, owned)) == {"5": 0, "6": 0}


def test_a_users_one_mean_for_all_gpu_jobs_holds_for_the_sizes_that_it_came_from(tmp_path):
    put("run-times.json", tmp_path / "prioritizer/run-times.json")
    predictor = RunTimes(Paths(state=tmp_path)).predictor
    kinds = [JobKind(600, 0, *rest) for rest in ((1, "small"), (2, "big"), (1, "new"), (2, "new"), (64, "new"))]
    run_s = predictor.run_s(np.array([predictor.number(kind) for kind in kinds]), np.full(len(kinds), 600.0))
    assert run_s.tolist() == [450.5, 338.875, 338.875, 338.875, 600]


def test_a_wrappers_folder_that_names_no_cluster_is_its_jobs_past_and_is_not_swept_early(tmp_path):
    record = put("run.json", tmp_path / "job-4/0-pid23885/run.json")
    assert [folder.path for folder in RunFolder(tmp_path / "job-4/1-pid7").earlier("python train.py")] == [
        record.parent
    ]
    for days, is_kept in ((1, True), (31, False)):
        os.utime(record, (time.time() - days * 86_400,) * 2)
        sweep(RunFolder(tmp_path / "job-9/0-pid8"), "lab", ended_jobs=lambda job_ids: job_ids)
        assert record.exists() == is_kept
