"""Under job_container/tmpfs, a job whose prolog is skipped has no namespace, and every step of it dies.

Slurm makes real mounts for that, so the lab runs in a mount namespace of its own, with this file as a program.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from slurm_power.lab import build
from tests.cluster import test_restart_prolog as restart
from tests.cluster.site import site_of

OUTSIDE_TMP = "/mnt"  # A job does not see the host's /tmp.


@pytest.mark.slow
def test_a_job_gets_its_container_on_a_node_that_was_down():
    # Linux 6.18 numbers namespaces by CPU, and refuses Slurm's mount of one whose number is below that of ours.
    one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    unshare = [*one_cpu, "unshare", "--mount", "--propagation=private"]
    if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("it takes root, and the right to make a mount namespace")
    script = f'mount -t tmpfs none {OUTSIDE_TMP} && TMPDIR={OUTSIDE_TMP} exec "$0" -m {__name__}'
    root = Path(__file__).parents[2]
    done = subprocess.run([*unshare, "sh", "-c", script, sys.executable], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def with_containers(lab, plain=build.slurm_conf):
    (lab.etc / "job_container.conf").write_text(f"AutoBasePath=true\nBasePath={OUTSIDE_TMP}/containers\n")
    return plain(lab).replace("PrologFlags=Alloc", "PrologFlags=Contain\nJobContainerType=job_container/tmpfs")


def assert_runs_in_a_container(site, job):
    assert "run 1 at 300 W" in site.wait_output(job, "run 1")
    site.run("srun", f"--jobid={job}", "--overlap", "touch", "/tmp/in-the-container")
    assert list(Path(OUTSIDE_TMP, "containers").glob(f"**/{job}/.{job}/**/in-the-container"))
    site.cancel(job)


def main():
    with patch.object(build, "slurm_conf", with_containers), site_of(**restart.SPEC) as site:
        site.cli("lab", "kill", "watchdog")
        job = restart.start(site)
        restart.mark_down(site, job, "power-loss")
        restart.resume(site, job)
        site.cli("lab", "repair", "n1")
        assert_runs_in_a_container(site, job)

        job, missed = restart.start(site), restart.missed_jobs(site, site.folder)
        restart.cut_off_and_return(site, job)
        site.until("slurmd to hear of the job's end", lambda: missed.clear([job]) == (job,))
        restart.resume(site, job)
        assert_runs_in_a_container(site, job)


if __name__ == "__main__":
    main()
