"""The prioritizer, on a one-node cluster that a blocker keeps full.

It learns from every job that ends here, so tests that compare jobs use time limits of their own.
"""

import json
import time

import pytest

from slurm_power.lab import cluster

SPEC = {"nodes": 1, "has_tree": False}


def pending(site, *options):
    return site.submit("--gres=gpu:4", *options, "--wrap", "echo $SLURM_JOB_ID >> order")


def wait_factors(site, *jobs):
    site.until("site factors", lambda: all(site.slurm.site_factors().get(job) for job in jobs))
    return [site.slurm.site_factors()[job] for job in jobs]


def first_factor(site, *options):
    job_id = pending(site, *options)
    factor = site.slurm.site_factors().get(job_id)
    site.run("scancel", str(job_id))
    return factor


def place(site, job, **facts):
    def explained():
        done = site.attempt("slurm-power", "job", str(job), "--json")
        queue = done.returncode == 0 and json.loads(done.stdout)["queue"]
        return queue if queue and facts.items() <= queue.items() else None

    return site.until(f"job {job} with {facts}", explained)


def test_a_short_job_overtakes_a_long_one(site):
    blocker = site.start("--gres=gpu:4")
    long, short = pending(site, "--time=8:00:00"), pending(site, "--time=5")
    assert place(site, long, place=2, jobs=2)["site_factor"] < place(site, short, place=1)["site_factor"]
    site.cancel(blocker)
    site.wait_state(long, "COMPLETED")
    assert (site.folder / "order").read_text().split()[-2:] == [str(short), str(long)]


def test_without_the_prioritizer_the_long_job_goes_first(site):
    site.set_mode("observe")
    blocker = site.start("--gres=gpu:4")
    site.until("the filter to give no more factors", lambda: not first_factor(site))
    long, short = pending(site, "--time=9:00:00"), pending(site, "--time=6")
    assert place(site, short, jobs=2, set_by="observe", place=2)["policy_place"] == 1
    assert "pending jobs would get site factors" in site.wait_event("would_reorder")["summary"]
    site.cancel(blocker)
    site.wait_state(short, "COMPLETED")
    assert (site.folder / "order").read_text().split()[-2:] == [str(long), str(short)]


def test_a_small_job_outranks_a_large_one_and_arrays_count(site):
    site.start("--gres=gpu:4")
    large = pending(site, "--time=60")
    small = site.submit("--array=1-50%2", "--gres=gpu:1", "--time=60", "--wrap", "true")
    assert place(site, small, jobs=2)["site_factor"] > place(site, large, jobs=2)["site_factor"]


def test_an_admins_factor_and_hold_stay_and_ours_go_when_switched_off(site):
    site.start("--gres=gpu:4")
    theirs, ours, held = pending(site), pending(site), pending(site, "--hold")
    wait_factors(site, theirs, ours)
    site.set_factor_by_hand(theirs, 77777)
    site.cli("lab", "kill", "prioritizer")
    site.cli("lab", "start", "prioritizer")
    place(site, pending(site), set_by="prioritizer")
    site.set_mode("off")
    site.until("our factor to go", lambda: site.slurm.site_factors()[ours] == 0)
    assert site.slurm.site_factors()[theirs] == 77777
    assert site.run("squeue", "-h", "-j", str(held), "-o", "%r").strip() == "JobHeldUser"


def test_a_write_from_an_old_reading_replaces_no_admins_factor(site):
    site.start("--gres=gpu:4")
    changed, pinned, ours, array = pending(site), pending(site), pending(site), pending(site, "--array=1-3")
    wait_factors(site, changed, pinned, ours, array)
    site.cli("lab", "kill", "prioritizer")
    read = site.slurm.site_factors()
    for job, factor in ((changed, 50_000), (pinned, read[pinned]), (f"{array}_2", 60_000)):
        site.set_factor_by_hand(job, factor)
    before = site.slurm.site_factors()
    for factor in (107, 0):
        after = site.slurm.set_site_factors(dict.fromkeys(map(str, read), factor), {str(j): read[j] for j in read})
        assert after == before | {ours: factor, array: factor}
        read |= {ours: factor, array: factor}


@pytest.mark.slow
def test_an_admins_factor_that_looks_like_a_first_factor_stays_even_if_slurmctld_restarts(site):
    site.start("--gres=gpu:4")
    site.until("first factors", lambda: first_factor(site))
    held = pending(site, "--hold")
    site.set_factor_by_hand(held, 1007)
    site.kill_slurmctld(held)
    site.cli("lab", "start", "slurmctld")
    site.until("the release", lambda: site.attempt("scontrol", "release", str(held)).returncode == 0)
    assert place(site, held, set_by="another")["site_factor"] == 1007
    assert site.slurm.set_site_factors({str(held): 0}, {str(held): 1007})[held] == 1007


def test_a_job_that_grows_loses_its_factor_in_that_update(site):
    site.start("--gres=gpu:4")
    site.until("first factors", lambda: first_factor(site))
    site.cli("lab", "kill", "prioritizer")
    ours, theirs = pending(site, "--time=1"), pending(site, "--time=1")
    site.set_factor_by_hand(theirs, 1007)
    site.run("scontrol", "update", f"JobId={ours},{theirs}", "TimeLimit=600")
    assert site.slurm.site_factors() == {ours: 0, theirs: 1007}


def test_other_updates_leave_a_factor_ours(site):
    site.start("--gres=gpu:4")
    job_id = pending(site)
    wait_factors(site, job_id)
    site.cli("lab", "kill", "prioritizer")
    for change in ("Comment=x", "Nice=5", "AdminComment=y", "StartTime=now", "Requeue=0", "ResetAccrueTime"):
        site.run("scontrol", "update", f"JobId={job_id}", change)
    assert site.slurm.set_site_factors({str(job_id): 0}, {str(job_id): site.slurm.site_factors()[job_id]}) == {
        job_id: 0
    }


def test_a_pause_outlasts_a_restart_and_ends_by_itself(site):
    site.start("--gres=gpu:4")
    log = site.lab.logs / "prioritizer.log"
    told = log.read_text().count("paused by")
    site.cli("pause", "prioritizer", "--reason", "audit")
    # A pass that began before the pause could still hand the filter new factors.
    site.until("a pass under the pause", lambda: log.read_text().count("paused by") > told)
    site.until("the filter to give no more factors", lambda: not first_factor(site))
    site.cli("lab", "kill", "prioritizer")
    job_id, told = pending(site), log.read_text().count("paused by")
    site.cli("lab", "start", "prioritizer")
    site.until("the prioritizer to see the pause", lambda: log.read_text().count("paused by") > told)
    assert "site factors are paused by" in site.attempt("slurm-power", "doctor").stdout
    assert site.slurm.site_factors()[job_id] == 0
    site.cli("pause", "prioritizer", "--for", "1s")
    wait_factors(site, job_id)
    assert "has run out" in site.wait_event("unpause")["summary"]


def test_hostile_names_and_comments_are_only_text(site):
    site.start("--gres=gpu:4")
    forged = pending(
        site, b"--job-name=\xff\xfe|\n1|x".decode(errors="surrogateescape"), "--comment=a\nJobId=9 Priority=1"
    )
    assert place(site, forged, jobs=1)["site_factor"] > 0
    assert site.slurm.jobs()[forged].state == "PENDING"


def test_an_account_cannot_pass_for_another_line_of_squeue(site):
    account = f"x\n{pending(site, '--hold') + 1}|other|b"
    assert site.slurm.allocation(pending(site, "--hold", f"--account={account}"))[:2] == ("gpu", account)


def test_the_filter_gives_first_factors_which_can_be_cleared_and_stop_without_a_prioritizer(site):
    site.start("--gres=gpu:4")
    site.configure(site.first_config.replace("[prioritizer]", "[prioritizer]\nstrength = 50_000"))
    site.until("the new table", lambda: first_factor(site, "--time=1") > 10_000)
    site.cli("lab", "kill", "prioritizer")
    long, short, theirs = pending(site, "--time=8:00:00"), pending(site, "--time=5"), pending(site)
    site.run("scontrol", "update", f"JobId={theirs}", "SiteFactor=1000")
    factors = site.slurm.site_factors()
    assert 0 < factors[long] < factors[short]
    assert site.cli("prioritizer", "--clear") == "Cleared our site factors on 2 pending jobs.\n"
    assert site.slurm.site_factors() == {long: 0, short: 0, theirs: 1000}
    site.until("the filter to give no more factors", lambda: not first_factor(site))


def test_a_job_that_ended_early_takes_its_run_time_off_the_next_and_job_says_why(site):
    early = site.submit("--gres=gpu:4", "--time=7:00:00", "--job-name=eval-1", "--wrap", "sleep 1")
    site.wait_state(early, "COMPLETED")
    site.start("--gres=gpu:4")
    unknown = pending(site, "--time=8:30:00", "--job-name=train")
    known, held = pending(site, "--time=7:00:00", "--job-name=eval-2"), pending(site, "--hold")
    assert place(site, known, place=1, predicted_from="similar jobs")["predicted_s"] in range(25_140, 25_200)
    assert place(site, unknown, place=2, jobs=2, set_by="prioritizer")["predicted_s"] == 8.5 * 3600
    assert "number 2 of 2 in gpu" in site.cli("job", unknown)
    place(site, held, place=None)
    assert "JobHeldUser" in site.cli("job", held)


def test_an_arrays_tasks_are_ranked_beside_one_that_is_held_or_an_admins(site):
    site.start("--gres=gpu:4")
    array = site.submit("--array=1-9:2,20-22", "--hold", "--exclusive", "--gres=gpu:1", "--wrap", "true")
    site.run("scontrol", "update", f"JobId={array}_3", "SiteFactor=500")
    site.run("scontrol", "release", f"{array}_[1,3,7,9,20-22]")
    site.until("the tasks' factor", lambda: place(site, f"{array}_21", set_by="prioritizer", gpus=4)["site_factor"])
    assert place(site, f"{array}_3", set_by="another")["site_factor"] == 500
    place(site, f"{array}_5", reason="JobHeldUser", place=None)
    assert "no record of job" in site.attempt("slurm-power", "job", f"{array}_2").stderr


def test_with_a_journal_that_cannot_be_written_it_only_takes_factors_back(site):
    site.start("--gres=gpu:4")
    job_id = pending(site)
    place(site, job_id, set_by="prioritizer")
    state = site.lab.folder / "state/slurm-power/prioritizer/site-factors.json"
    table = site.lab.run_dir / "slurm-power/prioritizer/first-factors"
    state.unlink()
    state.mkdir()
    try:
        site.run("scancel", str(pending(site)))
        pending(site)
        site.until("a failed write", lambda: "cannot write" in (site.lab.logs / "prioritizer.log").read_text())
        site.until("the table to age", lambda: time.time() - table.stat().st_mtime > 2.5)
        site.set_mode("off")
        site.until("our factor to go", lambda: site.slurm.site_factors()[job_id] == 0)
    finally:
        state.rmdir()


def test_an_admins_priority_is_left_alone_and_stops_nothing(site):
    site.start("--gres=gpu:4")
    fixed, other = pending(site, "--time=10:00:00"), pending(site, "--time=7")
    site.run("scontrol", "update", f"JobId={fixed}", "Priority=900000")
    assert place(site, fixed, place=1, set_by="another")["priority"] == 900_000
    assert place(site, other, place=2, set_by="prioritizer")["policy_place"] == 1


def test_a_prioritizer_that_the_lab_has_started_misses_no_edit_of_the_config(site):
    site.cli("lab", "kill", "prioritizer")
    cluster.start(site.lab, "prioritizer")
    site.set_mode("observe")
    assert "mode is observe" in (site.lab.logs / "prioritizer.log").read_text().rpartition(" started with ")[2]
