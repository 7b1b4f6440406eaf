"""The prioritizer where slurmctld does not call our filter, and so cannot compare and set."""

import pytest

from tests.cluster.test_queue import pending, wait_factors

pytestmark = pytest.mark.slow
SPEC = {"nodes": 1, "has_tree": False}


def test_it_sets_no_factor_but_takes_its_own_back(site):
    site.start("--gres=gpu:4")
    ours, theirs = pending(site), pending(site, "--hold")
    wait_factors(site, ours)
    site.set_factor_by_hand(theirs, 1007)
    site.cli("lab", "kill", "prioritizer")
    site.edit_slurm_conf(lambda conf: conf.replace("JobSubmitPlugins=lua\n", ""))
    site.run("scontrol", "release", str(theirs))
    new = pending(site)
    wait_factors(site, theirs)
    site.cli("lab", "start", "prioritizer")
    log = site.lab.logs / "prioritizer.log"
    site.until("the reason in the log", lambda: "only the job-submit filter can" in log.read_text())
    assert site.slurm.site_factors()[new] == 0
    site.cli("lab", "kill", "prioritizer")
    site.cli("prioritizer", "--clear")
    assert site.slurm.site_factors() == {ours: 0, theirs: 1007, new: 0}
