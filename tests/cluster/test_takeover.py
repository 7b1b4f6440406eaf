"""A real backup slurmctld, with a standby watchdog and prioritizer that share only `[paths] shared` with the first."""

import signal

from slurm_power.lab import cluster
from slurm_power.lab.layout import BACKUP_HOST

SPEC = {"nodes": 3, "gpus": 1, "has_tree": False, "has_backup": True, "first_job_id": 800_000}
WATCHDOG = "max_drains = 1"
DAEMONS = ("recorder", "watchdog", "prioritizer")


def log_of(site, name):
    return (site.lab.logs / f"{name}.log").read_text()


def taken_over(site):
    return sorted((e["details"]["part"], e["details"]["host"] == BACKUP_HOST) for e in site.new_events("takeover"))


def waiting_with_no_factor(site):
    job_id = site.submit("-N3", "--gres=gpu:1", "--wrap", "true")
    if not site.slurm.site_factors()[job_id]:
        return job_id
    site.run("scancel", str(job_id))
    return None


def hand_back(site):
    """The first slurmctld is held until the backup has saved, since on 26.05 it may find no job_state meanwhile."""
    standbys = log_of(site, "slurmctld-backup").count("background mode")
    cluster.ask_service_manager(site.lab, "start", "slurmctld")
    site.until("its call", lambda: "Performing RPC: REQUEST_CONTROL" in log_of(site, "slurmctld-backup"))
    first = cluster.processes(site.lab)["slurmctld"]
    first.send_signal(signal.SIGSTOP)
    try:
        site.until("the backup to yield", lambda: log_of(site, "slurmctld-backup").count("background mode") > standbys)
    finally:
        first.send_signal(signal.SIGCONT)


def test_the_backup_finishes_what_the_primary_began_and_hands_back(site):
    site.cli("pause", "prioritizer", "--reason", "audit")
    # It ignores SIGTERM, so Slurm takes 30 s to end it, and then only a watchdog spares it the requeue delay.
    job_id = site.start("--gres=gpu:1", script="trap '' TERM; echo deaf; sleep 600")
    site.wait_output(job_id, "deaf")
    (bad,) = site.status(job_id).nodes
    site.cli("lab", "fault", bad, "xid79")
    site.wait_event("requeue", job_id=job_id)
    reason = site.node(bad).reason
    waiting = site.until("the filter to hear of the pause", lambda: waiting_with_no_factor(site))
    saved = site.lab.folder / "state/slurmctld/node_state"
    site.until("slurmctld to save the drain", lambda: saved.exists() and b"pwr:xid79" in saved.read_bytes())
    assert site.status(job_id).state == "COMPLETING"
    site.kill_slurmctld(waiting)
    for name in (*DAEMONS, "dimmerd"):
        cluster.ask_service_manager(site.lab, "kill", name)

    site.until("the standby prioritizer", lambda: "paused by" in log_of(site, "prioritizer-backup"))
    (spare,) = site.wait_state(job_id, "RUNNING", attempt=1).nodes
    assert (spare != bad, site.node(bad).reason) == (True, reason)
    assert [pause["reason"] for pause in site.json("pause", "--list")["pauses"]] == ["audit"]
    assert site.slurm.site_factors()[waiting] == 0
    assert site.json("unpause")["pauses"] == []
    cluster.start(site.lab, "recorder")
    factor = site.until("the standby's site factor", lambda: site.slurm.site_factors()[waiting])

    (idle,) = set(site.lab.spec.node_names) - {bad, spare}
    site.cli("lab", "fault", idle, "xid63")
    site.until("the fleet limit", lambda: " brake: " in log_of(site, "watchdog-backup"))

    for name in DAEMONS:
        cluster.start(site.lab, name)
    hand_back(site)
    both_ways = [(part, is_backup) for part in ("prioritizer", "watchdog") for is_backup in (False, True)]
    site.until("the standbys' events, and the handover", lambda: taken_over(site) == both_ways)
    assert [len(site.new_events(kind)) for kind in ("drain", "requeue", "restart", "unpause")] == [1, 1, 1, 1]
    assert (site.status(job_id).attempt, site.node(bad).reason, site.node(idle).is_drained) == (1, reason, False)
    # The first prioritizer knows the standby's factor for its own, or it would leave it as an admin's.
    site.set_mode("off")
    site.until(f"the factor {factor} to go", lambda: site.slurm.site_factors()[waiting] == 0)

    cluster.ask_service_manager(site.lab, "kill", "watchdog")
    site.configure(site.first_config)
    verdict = "no watchdog acts, since none runs beside the active slurmctld"
    site.until("doctor to miss it", lambda: verdict in site.attempt("slurm-power", "doctor").stdout)
