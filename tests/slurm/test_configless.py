"""What Slurm's commands are told on a host with no slurm.conf. tests/docker/test_auth_slurm.py runs the real ones."""

import pytest

from slurm_power.slurm import client
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.own_job import submit
from slurm_power.slurm.records import SlurmError

SERVER = "127.0.0.1:1"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Where a sackd or slurmd would keep slurm.conf."""
    monkeypatch.setattr(client, "USUAL_CONFS", (tmp_path / "etc.conf", tmp_path / "cached.conf"))
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("SLURM_CONF_SERVER", SERVER)
    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "${SLURM_CONF-unset} $SLURM_CONF_SERVER" >&2; exit 1\n')
    (tmp_path / "sbatch").chmod(0o755)
    return tmp_path / "cached.conf"


@pytest.mark.parametrize(
    "call",
    [
        lambda conf, folder: Slurm(conf, folder).run("sbatch"),
        lambda conf, folder: submit(Slurm(conf, folder), [], {}),
    ],
    ids=["a query", "a submission"],
)
def test_slurm_is_left_to_fetch_its_files_only_where_none_is_named_or_found(cache, monkeypatch, call):
    with pytest.raises(SlurmError, match=f": unset {SERVER}$"):
        call(None, cache.parent)
    with pytest.raises(SlurmError, match=r"cached\.conf does not exist; set SLURM_CONF"):
        call(cache, cache.parent)
    cache.touch()
    with pytest.raises(SlurmError, match=f": {cache} {SERVER}$"):
        call(None, cache.parent)
    monkeypatch.setenv("SLURM_CONF", f"{cache}.gone")
    with pytest.raises(SlurmError, match="gone does not exist; set SLURM_CONF"):
        call(None, cache.parent)
