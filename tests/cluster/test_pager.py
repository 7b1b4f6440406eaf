"""The pager beside a lab's real recorder."""

import pytest

from slurm_power.lab import cluster
from tests.recorder.targets import Hook, as_toml, target
from tests.recorder.test_notify_command import python

SPEC = {"nodes": 1}
pytestmark = pytest.mark.slow


def test_a_lost_recorder_pages_once_and_its_return_resolves_that_through_a_restart(site, tmp_path):
    config, log = tmp_path / "backup.toml", tmp_path / "log"
    pager = (log, "-m", "slurm_power", "pager", "--config", config)
    with Hook() as hook:
        config.write_text(f"{site.first_config}\n{as_toml(target(tmp_path, hook.url, min_severity='critical'))}")
        with python(*pager) as process:
            site.until("the pager's start", lambda: "pager started" in log.read_text())
            site.cli("lab", "kill", "recorder")
            site.until("the page", lambda: hook.accepted)
        assert process.wait() < 0
        with python(*pager):
            cluster.start(site.lab, "recorder")
            site.until("its end", lambda: hook.accepted[-1]["status"] == "resolved")
    sent = {body["id"]: (body["status"], body["key"]) for body in hook.accepted}  # After kill -9, one may come twice.
    assert list(sent.values()) == [("firing", "recorder_lost"), ("resolved", "recorder_lost")]
    assert "the recorder does not answer" in hook.accepted[0]["event"]["summary"]
    assert not site.new_events("recorder_lost")
