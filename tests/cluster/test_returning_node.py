"""With no person, a job that waits for its dead node starts there again as a new run."""

import pytest

from tests.cluster import test_isolation as isolation
from tests.cluster.hooks import logging_hook
from tests.cluster.test_restart_prolog import SCRIPT

SPEC = isolation.SPEC | {"first_job_id": 530_000}
WATCHDOG = isolation.WATCHDOG

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("node", "fault"), [("n1", "power-loss"), ("n2", "cable-cut")])
def test_it_gets_the_sites_prolog(site, node, fault):
    site.until("the node to be armed", lambda: len(isolation.armings(site).get(node, (0, ()))[1]) == 3)
    log = site.folder / f"prologs-{node}.log"
    with logging_hook(site, "prolog", log):
        job = site.start(f"-w{node}", "--gres=gpu:1", "--gpu-power=300W", script=f"srun true; {SCRIPT}")
        site.wait_output(job, "run 0")
        site.cli("lab", "fault", node, fault)
        site.wait_state(job, "PENDING", attempt=1)
        site.wait_replies()
        site.cli("lab", "repair", node)
        assert "run 1 at 300 W" in site.wait_output(job, "run 1")
    assert log.read_text().split() == ["prolog", str(job)] * 2
    assert not site.new_events("missed_prolog")
