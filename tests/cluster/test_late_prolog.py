"""slurmd 22.05 skips the prolog of a job that comes back at once beside a busy one. The plugin makes up for it.

Later releases skip none. There the same restarts must come out as well, with every prolog started by slurmd.
"""

import os
import pwd
import shutil
import time
from contextlib import contextmanager

import pytest

from slurm_power.files import write_atomically
from tests.cluster.hooks import hook_beginning_with, other_plugin_with

SPEC = {"has_tree": False, "nodes": 2, "first_job_id": 530_000}
NODES = ("n1", "n2")
ENOUGH_RESTARTS = 3  # to show that a release skips nothing; 22.05 seldom gets through as many
LATE_LINE = "slurmd has skipped the prolog of job"


class Restarts:
    """`log` has a line for each run of the site's prolog, and for each task, in their order."""

    def __init__(self, site):
        self.site = site
        self.log = site.folder / "late.log"
        self.log.write_text("")
        self.slurmd_skips = site.slurm.version() < (23, 2)
        # More lines for a late prolog, or where there is none, for that of the first restart.
        self.extra = site.folder / "extra.sh"
        self.extra.write_text("")
        is_meant = "$SLURM_POWER_LATE_PROLOG" if self.slurmd_skips else "$SLURM_JOB_RESTART_COUNT = 1"
        run = "$SLURM_JOB_ID-$SLURM_JOB_RESTART_COUNT-$SLURMD_NODENAME"
        self.site_line = (
            f"echo {run.replace('-', ' ')} prolog >> {self.log}; cat /proc/$$/environ > {site.folder}/variables-{run}\n"
            f"if [ $SLURM_POWER_LATE_PROLOG ]; then touch {site.folder}/late-{run}; fi\n"
            f"if [ {is_meant} ]; then touch {site.folder}/extra-{run}; . {self.extra}; fi"
        )

    def start(self, *options):
        task = f"echo $SLURM_JOB_ID ${{SLURM_RESTART_COUNT:-0}} $SLURMD_NODENAME $SLURM_POWER_CAP_W >> {self.log}"
        step = f"SLURM_JOB_ACCOUNT=forged SLURM_JOB_GPUS=3 SPANK_X=1 srun --overlap --gpu-power=700W sh -c '{task}'"
        script = f"{task}; {step} & {step} & wait; echo run ${{SLURM_RESTART_COUNT:-0}}; sleep 600"
        job = self.site.start("-N2", "--gres=gpu:2", "--gpu-power=300W", *options, script=script)
        self.site.wait_output(job, "run 0")
        assert self.lines(job, 0, "n2") == ["prolog", "300", "300"]
        return job

    def lines(self, job, attempt, node):
        words = (line.split() for line in self.log.read_text().splitlines())
        return [" ".join(line[3:]) for line in words if line[:3] == [str(job), str(attempt), node]]

    def variables(self, job, attempt, node):
        text = (self.site.folder / f"variables-{job}-{attempt}-{node}").read_text()
        return dict(pair.split("=", 1) for pair in text.split("\0") if pair)

    def assert_variables_are_slurmds(self, job, attempt, node):
        first, last = self.variables(job, 0, node), self.variables(job, attempt, node)
        changed = {"SLURM_JOB_RESTART_COUNT": str(attempt)}
        if self.slurmd_skips:
            changed["SLURM_POWER_LATE_PROLOG"] = "1"
        else:
            of_each_run = {"SLURM_JOB_START_TIME", "SLURM_JOB_END_TIME"} | {"SLURM_JOB_SLUID"} & first.keys()
            changed |= {name: last[name] for name in of_each_run}
        assert last == first | changed

    def slurmd_log(self, node):
        return (self.site.lab.logs / f"slurmd-{node}.log").read_text()

    def was_skipped(self, job, attempt, node):
        return (self.site.folder / f"late-{job}-{attempt}-{node}").exists()

    def is_enough(self, attempt, jobs):
        """Whether this restart has shown what there is to see. `jobs` has a job's id for each node."""
        skipped = [self.was_skipped(job, attempt, node) for node, job in jobs.items()]
        return all(skipped) if self.slurmd_skips else attempt >= ENOUGH_RESTARTS

    def assert_never_late(self):
        assert not list(self.site.folder.glob("late-*"))
        assert not any(LATE_LINE in self.slurmd_log(node) for node in NODES)
        assert not any("has had no prolog" in self.agent_log(node) for node in NODES)

    def agent_log(self, node):
        return (self.site.lab.logs / f"agent-{node}.log").read_text()

    def restart(self, job, after_s=1):
        """Return the new attempt, once it has started. After 3 s, only a neighbour can cause a skip."""
        attempt = self.site.status(job).attempt + 1
        self.site.run("scontrol", "requeue", str(job))
        self.site.wait_state(job, "PENDING", attempt)
        begins_at = int(time.time()) + after_s  # A credential must be from a later second than the revocation.
        self.site.until("the next second", lambda: time.time() >= begins_at)
        self.site.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        self.site.until("its start", lambda: (now := self.site.status(job)).state != "PENDING" or now.attempt > attempt)
        return attempt

    def restart_enough(self, job, nodes=NODES, after_s=1):
        """The neighbour's steps make a skip likely, but not certain. Each run on the way has its prolog once, too."""
        for _ in range(20):
            attempt = self.restart(job, after_s)
            self.site.wait_output(job, f"run {attempt}\n")
            assert self.lines(job, attempt, "n1") == ["prolog", "300", "300", "300"]
            assert self.lines(job, attempt, "n2") == ["prolog", "300", "300"]
            if self.is_enough(attempt, dict.fromkeys(nodes, job)):
                return attempt
        pytest.fail("slurmd has not skipped the prolog")

    def restart_until_extra_on_n1(self, job):
        """For extra lines that do not let the job run."""

        def has_begun():
            return (self.site.folder / f"extra-{job}-{attempt}-n1").exists()

        for _ in range(20):
            attempt = self.restart(job)
            output = f"run {attempt}\n"
            self.site.until("those lines, or the run", lambda run=output: has_begun() or run in self.site.output(job))
            if has_begun():
                return attempt
        pytest.fail("slurmd has not skipped the prolog")


@pytest.fixture
def restarts(site):
    site.cli("lab", "kill", "watchdog")
    restarts = Restarts(site)
    with hook_beginning_with(site, "prolog", restarts.site_line):
        yield restarts
    if not restarts.slurmd_skips:
        restarts.assert_never_late()


def start_neighbour(site, nodes="n[1-2]"):
    return site.start(f"-w{nodes}", script="while srun true; do :; done")


def test_a_job_gets_its_prolog_once_before_its_tasks_and_with_slurmds_variables(site, restarts):
    job = restarts.start("--account=real", "--comment=a b", "-c2")
    start_neighbour(site)
    attempt = restarts.restart_enough(job)
    for node in NODES:
        if site.slurm.version() < (26, 5):
            assert f"reissued job credential for job {job}" in restarts.slurmd_log(node)
        else:  # slurmd keeps a credential for each run, by its SLUID.
            assert len({restarts.variables(job, run, node)["SLURM_JOB_SLUID"] for run in (0, attempt)}) == 2
        assert (f"{LATE_LINE} {job}" in restarts.slurmd_log(node)) == restarts.slurmd_skips
        restarts.assert_variables_are_slurmds(job, attempt, node)
    assert site.limits_w() == [300, 300, 700, 700] * 2
    assert not site.new_events("missed_prolog")


@pytest.mark.slow
def test_with_no_agent_and_a_slow_prolog_every_step_waits(site, restarts):
    job = restarts.start()
    start_neighbour(site, "n2")
    site.cli("lab", "kill", "agent:n2")
    restarts.extra.write_text("sleep 3")
    restarts.restart_enough(job, ["n2"])
    assert site.limits_w("n2") == [300, 300, 700, 700]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prolog", "epilog"])
def test_the_cap_outlasts_another_plugins_script(site, restarts, kind):
    with other_plugin_with(site, kind):
        site.cli("lab", "kill", "watchdog")
        job = restarts.start()
        start_neighbour(site, "n2")
        restarts.restart_enough(job, ["n2"])
        assert site.limits_w() == [300, 300, 700, 700] * 2


def restart_parts_enough(site, restarts, whole, parts):
    """`parts` has the job id and the cap on each node. A part has one task, which writes its line of the log."""

    def wait_for_tasks(attempt):
        for node, (job, cap) in parts.items():
            site.until(f"a task on {node}", lambda job=job, node=node: len(restarts.lines(job, attempt, node)) > 1)
            assert restarts.lines(job, attempt, node) == ["prolog", cap]

    wait_for_tasks(0)
    start_neighbour(site)
    for attempt in range(1, 20):
        site.run("scontrol", "requeue", whole)
        for job, _ in parts.values():
            site.wait_state(job, "PENDING", attempt)
        begins_at = int(time.time()) + 1
        site.until("the next second", lambda begins_at=begins_at: time.time() >= begins_at)
        site.run("scontrol", "update", f"JobId={whole}", "StartTime=now")
        wait_for_tasks(attempt)
        if restarts.is_enough(attempt, {node: job for node, (job, _) in parts.items()}):
            for node, (job, _) in parts.items():
                restarts.assert_variables_are_slurmds(job, attempt, node)
            return
    pytest.fail("slurmd has not skipped the prolog")


def logging_task(restarts, job_id="$SLURM_JOB_ID"):
    return f"echo {job_id} ${{SLURM_RESTART_COUNT:-0}} $SLURMD_NODENAME $SLURM_POWER_CAP_W >> {restarts.log}; sleep 600"


@pytest.mark.slow
@pytest.mark.parametrize("task", [0, 1], ids=["with an id of its own", "with the array's id"])
def test_a_task_of_an_array_gets_its_prolog(site, restarts, task):
    array = site.submit("-a0-1", "-wn1", "--gres=gpu:1", "--gpu-power=300W", "--wrap", logging_task(restarts))
    site.wait_limits("n1", [300, 300, 700, 700])
    job = int(site.run("squeue", "-h", f"-j{array}_{task}", "-o%A"))
    assert (job == array) == (task == 1)
    restart_parts_enough(site, restarts, f"{array}_{task}", {"n1": (job, "300")})
    assert site.limits_w("n1") == [300, 300, 700, 700]


@pytest.mark.slow
def test_each_part_of_a_heterogeneous_job_gets_its_prolog(site, restarts):
    task = site.folder / "part.sh"
    task.write_text(logging_task(restarts, "$((SLURM_JOB_ID_HET_GROUP_0 + SLURM_PROCID))"))
    first, second = ("-wn1", "--gres=gpu:1", "--gpu-power=250W"), ("-wn2", "--gres=gpu:2", "--gpu-power=350W")
    leader = site.submit(*first, ":", *second, "--wrap", f"srun --het-group=0,1 sh {task}")
    restart_parts_enough(site, restarts, str(leader), {"n1": (leader, "250"), "n2": (leader + 1, "350")})
    assert site.limits_w() == [250, 700, 700, 700, 350, 350, 700, 700]


@contextmanager
def slurm_conf_with(site, lines, instead_of="PrologFlags=Alloc"):
    plain = site.lab.slurm_conf.read_text()
    try:
        write_atomically(site.lab.slurm_conf, plain.replace(instead_of, lines).encode(), mode=0o644)
        site.run("scontrol", "reconfigure")
        yield
    finally:
        write_atomically(site.lab.slurm_conf, plain.encode(), mode=0o644)
        site.run("scontrol", "reconfigure")
        site.wait_registered()  # Until then, Slurm answers a RESUME with an error.


@pytest.mark.slow
def test_a_batch_script_starts_though_slurmd_forgets_the_job_after_skipping_its_prolog(site, restarts):
    """With a slow prolog on n2, DeferBatch widens the gap between the two messages from milliseconds to seconds."""
    if os.geteuid():
        pytest.skip("it takes root to switch user")
    site.folder.chmod(0o777)
    restarts.log.chmod(0o666)
    start_neighbour(site, "n1")
    nobody = pwd.getpwnam("nobody")  # Newer releases refuse this user by name.
    owner = (f"--uid={nobody.pw_uid}", f"--gid={nobody.pw_gid}")
    with slurm_conf_with(site, "PrologFlags=Alloc,DeferBatch"):
        job = restarts.start(*owner)
        with hook_beginning_with(site, "prolog", "[ $SLURMD_NODENAME = n2 ] && sleep 3"):
            attempt = restarts.restart_enough(job, ["n1"], after_s=3)
    assert (f"job {job} has had no prolog and no step here yet" in restarts.agent_log("n1")) == restarts.slurmd_skips
    assert (site.status(job).attempt, site.node("n1").is_drained) == (attempt, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "said"),
    [("echo no scratch space; exit 3", "ended with status 3: no scratch space"), ("sleep 600", "took longer than")],
)
def test_a_late_prolog_that_fails_drains_the_node_and_holds_the_job(site, restarts, lines, said):
    restarts.extra.write_text(f"if [ $SLURMD_NODENAME = n1 ]; then {lines}; fi")
    with slurm_conf_with(site, "PrologFlags=Alloc\nPrologEpilogTimeout=15"):
        job = restarts.start()
        start_neighbour(site, "n1")
        attempt = restarts.restart_until_extra_on_n1(job)
        site.until("the job to be held", lambda: "held" in site.run("squeue", "-h", f"-j{job}", "-o%r").lower())
    site.wait_state(job, "PENDING", attempt + 1)
    assert (site.node("n1").reason, restarts.lines(job, attempt, "n1")) == ("Prolog error", ["prolog"])
    assert (said in restarts.slurmd_log("n1")) == restarts.slurmd_skips  # Or slurmd has said it in its own words.

    restarts.extra.write_text("")
    site.run("scontrol", "update", "NodeName=n1", "State=RESUME")
    site.run("scontrol", "release", str(job))
    site.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    site.wait_output(job, f"run {attempt + 1}\n")
    assert restarts.lines(job, attempt + 1, "n1") == ["prolog", "300", "300", "300"]


@pytest.mark.slow
def test_a_job_that_is_cancelled_in_a_late_prolog_runs_nothing_and_costs_no_node(site, restarts):
    sleep = "sleep 600" if restarts.slurmd_skips else "sleep 3"  # slurmd lets a prolog of its own run to its end.
    restarts.extra.write_text(f"[ $SLURMD_NODENAME = n1 ] && {shutil.which('scancel')} $SLURM_JOB_ID && {sleep}")
    job = restarts.start()
    start_neighbour(site, "n1")
    log = site.lab.logs / "slurmctld.log"
    silences = log.read_text().count("not responding")
    attempt = restarts.restart_until_extra_on_n1(job)

    def has_ended():
        assert "*" not in site.run("sinfo", "-h", "-nn1", "-o%t"), "slurmctld finds that n1 does not respond"
        return site.status(job).state == "CANCELLED"

    site.until("the job's end", has_ended)
    assert log.read_text().count("not responding") == silences
    assert (site.node("n1").is_drained, restarts.lines(job, attempt, "n1")) == (False, ["prolog"])


@pytest.mark.slow
def test_under_observe_slurmd_is_left_to_itself(site, restarts):
    job = restarts.start()
    site.set_mode("observe")
    start_neighbour(site, "n2")
    for _ in range(20):
        attempt = restarts.restart(job)
        site.wait_output(job, f"run {attempt}\n")
        assert not restarts.was_skipped(job, attempt, "n2")
        has_had_prolog = "prolog" in restarts.lines(job, attempt, "n2")
        assert has_had_prolog or restarts.slurmd_skips
        if not has_had_prolog or restarts.is_enough(attempt, {"n2": job}):
            return
    pytest.fail("slurmd has not skipped the prolog")


@pytest.mark.slow
def test_a_pattern_runs_in_slurmds_order_and_steps_wait_for_the_scripts_after_ours(site, restarts):
    ours, folder = site.lab.etc / "slurm-power/prolog", site.folder / "prolog.d"
    folder.mkdir()
    (folder / "2").symlink_to(ours)
    last = f"#!/bin/sh\nsleep 3\necho $SLURM_JOB_ID $SLURM_JOB_RESTART_COUNT $SLURMD_NODENAME last >> {restarts.log}\n"
    write_atomically(folder / "1", last.encode(), mode=0o755)
    start_neighbour(site, "n1")
    with slurm_conf_with(site, f"Prolog={folder}/*", instead_of=f"Prolog={ours}"):
        job = site.start("-wn1", "--gres=gpu:1")
        for _ in range(20):
            attempt = restarts.restart(job)
            site.until("our prolog", lambda attempt=attempt: restarts.lines(job, attempt, "n1"))
            site.until("its claim", lambda: (site.lab.run_dir / f"slurm-power/node/n1/jobs/{job}").exists())
            task = f"echo {job} {attempt} n1 task >> {restarts.log}"
            site.run("srun", f"--jobid={job}", "--overlap", "sh", "-c", task)
            assert restarts.lines(job, attempt, "n1") == ["prolog", "last", "task"]
            if restarts.is_enough(attempt, {"n1": job}):
                return
    pytest.fail("slurmd has not skipped the prolog")


@pytest.mark.slow
@pytest.mark.parametrize("is_heterogeneous", [False, True])
def test_a_node_where_the_job_starts_no_step_gets_its_prolog(site, restarts, is_heterogeneous):
    share = ("--gres=gpu:2", "--gpu-power=300W")
    parts = ("-wn1", *share, ":", "-wn2", *share) if is_heterogeneous else ("-N2", *share)
    whole = site.submit(*parts, "--wrap", "sleep 600")
    job = whole + 1 if is_heterogeneous else whole
    site.wait_limits("n2", [300, 300, 700, 700])
    start_neighbour(site, "n2")
    for _ in range(20):
        attempt = restarts.restart(whole)
        site.until("the prolog on n2", lambda attempt=attempt: restarts.lines(job, attempt, "n2"))
        site.wait_limits("n2", [300, 300, 700, 700])
        if restarts.is_enough(attempt, {"n2": job}):
            site.until("the empty step's end", lambda: "slurm-power" not in site.run("squeue", "-hs", "-o%j"))
            assert (site.status(job).state, restarts.lines(job, attempt, "n2")) == ("RUNNING", ["prolog"])
            assert not site.new_events("missed_prolog")
            return
    pytest.fail("slurmd has not skipped the prolog")


@pytest.mark.slow
def test_a_step_that_is_cancelled_in_a_late_prolog_starts_no_task(site, restarts):
    steps = f"{shutil.which('squeue')} -hs -j$SLURM_JOB_ID -o%i | /bin/grep -v batch"
    restarts.extra.write_text(f"[ $SLURMD_NODENAME = n2 ] && {shutil.which('scancel')} $({steps}) && /bin/sleep 4")
    task = f"echo $SLURM_JOB_ID ${{SLURM_RESTART_COUNT:-0}} n2 task >> {restarts.log}"
    script = f"srun -N1 -n1 -wn2 sh -c '{task}'; echo run ${{SLURM_RESTART_COUNT:-0}}; sleep 600"
    job = site.start("-N2", "--gres=gpu:1", script=script)
    site.wait_output(job, "run 0")
    start_neighbour(site, "n2")
    for _ in range(20):
        attempt = restarts.restart(job)
        site.wait_output(job, f"run {attempt}\n")
        if restarts.is_enough(attempt, {"n2": job}):
            site.until("the step's end", lambda: site.run("squeue", "-hs", f"-j{job}", "-o%j").split() == ["batch"])
            # Beside a prolog of slurmd's own there is no step yet to cancel.
            lines = ["prolog"] if restarts.slurmd_skips else ["prolog", "task"]
            assert (site.status(job).state, restarts.lines(job, attempt, "n2")) == ("RUNNING", lines)
            return
    pytest.fail("slurmd has not skipped the prolog")


@pytest.mark.slow
def test_a_script_that_leaves_early_after_our_line_runs_once(site, restarts):
    ours, script = site.lab.etc / "slurm-power/prolog", site.folder / "one.sh"
    say = f"echo >> {restarts.log} $SLURM_JOB_ID $SLURM_JOB_RESTART_COUNT $SLURMD_NODENAME"
    lines = f"#!/bin/sh\n{ours} || true\n{say} site\n[ $SLURM_JOB_RESTART_COUNT = 0 ] || exit 0\n{say} set up\n"
    write_atomically(script, lines.encode(), mode=0o755)
    with slurm_conf_with(site, f"Prolog={script}", instead_of=f"Prolog={ours}"):
        job = site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W", script=logging_task(restarts))
        site.until("its task", lambda: "300" in restarts.lines(job, 0, "n1"))
        attempt = restarts.restart(job, after_s=4)
        site.until("its next task", lambda: "300" in restarts.lines(job, attempt, "n1"))
    assert restarts.lines(job, attempt, "n1") == ["prolog", "site", "300"]
