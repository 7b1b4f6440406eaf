"""The SPANK options and the job-submit filter, from a user's shell."""

import json

import pytest

from slurm_power.setup.files import build_library
from tests.cluster.hooks import hook_beginning_with, other_plugin_with

SHOW = "slurm-power lab gpus --json"


def capped(output):
    gpus = json.loads(output[output.index("{") :].splitlines()[0])["gpus"]
    return {(gpu["node"], gpu["index"]): gpu["limit_w"] for gpu in gpus if gpu["limit_w"] != 700}


def test_exactly_two_gpus_are_capped_before_the_first_line_and_restored_after(site):
    job_id = site.submit("--gres=gpu:2", "--gpu-power=300W", "--wrap", SHOW)
    site.wait_state(job_id, "COMPLETED")
    assert capped(site.output(job_id)) == {("n1", 0): 300, ("n1", 1): 300}
    assert set(site.limits_w()) == {700}


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_help_describes_both_options(site, command):
    text = " ".join(site.run(command, "--help").split())
    assert "--gpu-power=WATTS Cap each of the job's GPUs" in text
    assert "--power-tier=TIER When power runs short" in text


@pytest.mark.parametrize(("value", "watts"), [("450", 450), ("80%", 560), ("0.25kW", 250), ("200w", 200)])
def test_srun_takes_each_way_to_write_a_cap(site, value, watts):
    output = site.run("srun", "--gres=gpu:1", f"--gpu-power={value}", "sh", "-c", f"echo $SLURM_POWER_CAP_W; {SHOW}")
    assert output.startswith(f"{watts}\n")
    assert list(capped(output).values()) == [watts]


CONTAINER_PLUGIN = """#define _GNU_SOURCE
#include <sched.h>
#include <sys/mount.h>
#include <slurm/spank.h>
SPANK_PLUGIN(container, 1)
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    if (unshare(CLONE_NEWNS) || mount("none", "/", 0, MS_REC | MS_PRIVATE, 0))
        return -1;
    return mount("none", argv[0], "tmpfs", 0, "");
}
"""


def test_a_task_sees_its_cap_though_an_earlier_plugin_takes_it_into_a_container(site):
    if site.attempt("unshare", "--mount", "true").returncode:
        pytest.skip("needs root, for a mount namespace")
    source, plugstack = site.folder / "container.c", site.lab.etc / "plugstack.conf"
    source.write_text(CONTAINER_PLUGIN)
    build_library(source, source.with_suffix(".so"))
    plain = plugstack.read_text()
    hidden = plain.partition("run_dir=")[2].split()[0] + "/node"
    plugstack.write_text(f"required {source.with_suffix('.so')} {hidden}\n{plain}")
    try:
        script = f"ls {hidden}; echo $SLURM_POWER_CAP_W $SLURM_POWER_TIER"
        assert site.run("srun", "--gres=gpu:1", "--gpu-power=300W", "sh", "-c", script).split() == ["300", "normal"]
    finally:
        plugstack.write_text(plain)


def test_salloc_caps_all_its_nodes(site):
    output = site.run("salloc", "-N2", "--gres=gpu:1", "--gpu-power=350W", "srun", "-N1", "-n1", "sh", "-c", SHOW)
    assert capped(output) == {("n1", 0): 350, ("n2", 0): 350}


def test_sbatch_lines_reach_the_script_and_its_steps(site):
    script = site.folder / "lines.sh"
    script.write_text(
        "#!/bin/sh\n#SBATCH -N2 --gres=gpu:1\n#SBATCH --gpu-power=410W\n#SBATCH --power-tier=Flexible\n"
        "echo $SLURM_POWER_CAP_W $SLURM_POWER_TIER\nsrun sh -c 'echo $SLURM_POWER_CAP_W $SLURM_POWER_TIER'\n"
    )
    job_id = site.submit(script)
    site.wait_state(job_id, "COMPLETED")
    assert site.output(job_id).splitlines() == ["410 flexible"] * 3
    assert "AdminComment=gpu-power=410W power-tier=flexible" in site.run("scontrol", "show", "job", str(job_id))


@pytest.mark.parametrize("command", [("sbatch", "--wrap", "true"), ("srun", "true"), ("salloc", "true")])
@pytest.mark.parametrize("value", ["9000W", "abc", "90", "10%", "%s%n", ""])
def test_a_bad_cap_is_refused_with_the_range(site, command, value):
    done = site.attempt(command[0], "--gres=gpu:1", f"--gpu-power={value}", *command[1:])
    assert done.returncode == 1
    assert f"--gpu-power={value} " in done.stderr
    assert "ask for 200W to 700W" in done.stderr


def test_a_bad_tier_is_refused_with_the_choices(site):
    done = site.attempt("sbatch", "--power-tier=urgent", "--wrap", "true")
    assert done.returncode == 1
    assert "--power-tier=urgent is not a tier; ask for flexible or normal or critical" in done.stderr


def test_a_value_that_would_stop_the_prolog_is_refused_before_any_filter(site, tmp_path):
    (tmp_path / "job").write_text(f"#!/bin/sh\n#SBATCH --gpu-power={'9' * 200_000}\ntrue\n")
    done = site.attempt("sbatch", "--gres=gpu:1", tmp_path / "job")
    assert (done.stdout, "--gpu-power has over 1024 characters" in done.stderr) == ("", True)


def test_a_step_cannot_change_the_cap_and_is_told_so(site):
    job_id = site.submit(
        "-N2", "--gres=gpu:1", "--gpu-power=300W", "--wrap", f"srun --gpu-power=8888W -N1 -n1 -wn2 {SHOW}"
    )
    site.wait_state(job_id, "COMPLETED")
    assert "--gpu-power has no effect inside a job" in site.output(job_id)
    assert capped(site.output(job_id)) == {("n1", 0): 300, ("n2", 0): 300}


def test_rules_set_defaults_and_bounds(site):
    site.add_config(
        '[[caps.rule]]\npartition = "gpu"\ndefault = "500W"\nmax_tier = "normal"\n'
        '[[caps.rule]]\naccount = "thrifty"\nmax = "400W"\ndefault = "75%"\n'
        '[[caps.rule]]\nqos = "scavenge"\nmax = "250W"\n'
    )
    cap = ("--gres=gpu:1", "printenv", "SLURM_POWER_CAP_W")
    assert site.run("srun", *cap) == "500\n"
    assert site.run("srun", "--account=thrifty", *cap) == "300\n"
    assert (
        "for account thrifty; ask for 200W to 400W" in site.attempt("srun", "-Athrifty", "--gpu-power=450", *cap).stderr
    )
    assert (
        "for QOS scavenge; ask for 200W to 250W" in site.attempt("srun", "-qscavenge", "--gpu-power=450", *cap).stderr
    )
    assert "not allowed for partition gpu" in site.attempt("srun", "--power-tier=critical", *cap).stderr


FORGER = """
#include <slurm/spank.h>
SPANK_PLUGIN(forger, 1)
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    spank_job_control_setenv(spank, "SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power", "700W", 1);
    return spank_job_control_setenv(spank, "SPANK__SLURM_SPANK_OPTION_gpupower_power_tier", "critical", 1);
}
"""


@pytest.mark.parametrize("prefix", ["SPANK__SLURM_SPANK_OPTION_", pytest.param("SPANK_", marks=pytest.mark.slow)])
def test_the_node_holds_a_forged_option_to_the_bounds(site, tmp_path, prefix):
    site.add_config('[[caps.rule]]\npartition = "gpu"\nmax = "400W"\nmax_tier = "normal"\n')
    # A user's own plugin can set the prolog's variable under a name that the filter never sees.
    (tmp_path / "forger.c").write_text(FORGER.replace("SPANK__SLURM_SPANK_OPTION_", prefix))
    build_library(tmp_path / "forger.c", tmp_path / "forger.so")
    (tmp_path / "plugstack.conf").write_text(f"required {tmp_path}/forger.so\n")
    (tmp_path / "slurm.conf").write_text(site.lab.slurm_conf.read_text())
    show = f"echo $SLURM_POWER_TIER; {SHOW}"
    output = site.run("env", f"SLURM_CONF={tmp_path}/slurm.conf", "srun", "--gres=gpu:1", "sh", "-c", show)
    assert output.startswith("normal\n")
    assert list(capped(output).values()) == [400]
    assert 'asked for --gpu-power="700W" and gets 400 W' in site.wait_event("cap_corrected")["summary"]


def test_a_job_submitted_from_a_job_inherits_no_cap(site):
    (site.folder / "own.sh").write_text(
        "#!/bin/sh\n#SBATCH --gres=gpu:1 --gpu-power=450W\nprintenv SLURM_POWER_CAP_W\n"
    )
    plain = "--wrap 'echo cap $SLURM_POWER_CAP_W'"
    script = f"sbatch --parsable own.sh; sbatch --parsable --gres=gpu:1 {plain}; sbatch --parsable {plain}"
    parent = site.submit("--gres=gpu:1", "--gpu-power=300W", "--wrap", script)
    site.wait_state(parent, "COMPLETED")
    children = [int(word) for word in site.output(parent).split()]
    assert [site.wait_output(child, "\n") for child in children] == ["450\n", "cap 700\n", "cap\n"]


TELL = "echo $SLURM_POWER_CAP_W $SLURM_POWER_TIER"


def test_another_plugins_prolog_costs_no_command_its_options(site):
    options = ("--gres=gpu:1", "--gpu-power=300W", "--power-tier=flexible")
    told = site.folder / "told"
    with other_plugin_with(site, "prolog"), hook_beginning_with(site, "prolog", f"env >> {told}"):
        job = site.submit(*options, "--wrap", TELL)
        by_srun = site.run("srun", *options, "sh", "-c", TELL)
        by_salloc = site.run("salloc", *options, "srun", "sh", "-c", TELL)
        assert [site.wait_output(job, "\n"), by_srun, by_salloc] == ["300 flexible\n"] * 3
    assert "OPTION_gpupower_gpu_power" not in told.read_text()


@pytest.fixture(scope="class")
def other_plugin(shared_site):
    with other_plugin_with(shared_site, "prolog"):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("other_plugin")
class TestBesideAnotherPluginsProlog:
    @pytest.mark.parametrize(
        ("command", "end"), [("sbatch", ("--wrap", "sleep 600")), ("salloc", ("--no-shell",)), ("srun", ())]
    )
    def test_each_part_of_a_heterogeneous_job_has_its_own_cap(self, site, command, end):
        first, second = (("-wn1", "--gres=gpu:1", "--gpu-power=250W"), ("-wn2", "--gres=gpu:1", "--gpu-power=350W"))
        if command == "srun":
            output = site.run(command, *first, ":", *second, "printenv", "SLURM_POWER_CAP_W")
            assert sorted(output.split()) == ["250", "350"]
        else:
            site.run(command, *end, *first, ":", *second, *end)
            site.wait_limits("n1", [250, 700, 700, 700])
            site.wait_limits("n2", [350, 700, 700, 700])

    def test_a_job_inherits_nothing(self, site):
        test_a_job_submitted_from_a_job_inherits_no_cap(site)

    def test_a_step_has_no_cap_of_its_own(self, site):
        test_a_step_cannot_change_the_cap_and_is_told_so(site)

    def test_a_requeued_job_keeps_its_options(self, site):
        script = f"echo run $SLURM_RESTART_COUNT $({TELL}); sleep 600"
        job = site.start("--gres=gpu:1", "--gpu-power=300W", "--power-tier=flexible", script=script)
        site.run("scontrol", "requeue", str(job))
        site.wait_state(job, "PENDING", 1)
        site.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
        assert "run 1 300 flexible\n" in site.wait_output(job, "run 1")

    def test_a_job_that_began_under_off_keeps_its_cap(self, site):
        site.set_mode("off")
        site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
        site.set_mode("enforce")
        site.wait_limits("n1", [300, 700, 700, 700])

    def test_a_copy_left_in_the_environment_is_no_option(self, site):
        left = ("SLURM_SPANK_gpupower_gpu_power=300W", "SLURM_SPANK_gpupower_power_tier=critical")
        assert site.run("env", *left, "srun", "--gres=gpu:1", "sh", "-c", TELL) == "700 normal\n"


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_other_modes_accept_the_flags_and_set_nothing(site, mode):
    site.set_mode(mode)
    assert site.attempt("srun", "--gres=gpu:1", "--gpu-power=9000W", "true").returncode == 0
    output = site.run(
        "srun", "--gres=gpu:2", "--gpu-power=300W", "sh", "-c", f"echo $SLURM_JOB_ID$SLURM_POWER_CAP_W; {SHOW}"
    )
    assert capped(output) == {}
    job = output.split()[0]
    if mode == "observe":
        report = site.ended_report(job)
        assert (report["cap_w"], report["mode"], report["limits"][0]["watts"]) == (300, "observe", 700)
    else:
        assert "no record" in site.attempt("slurm-power", "job", job).stderr


def test_an_override_enforces_on_canary_nodes_alone(site):
    site.configure(
        site.first_config.replace('"enforce"', '"observe"') + '[[override]]\nmode = "enforce"\nnodes = "n2"\n'
    )
    site.start("-N2", "--gres=gpu:1", "--gpu-power=300W")
    site.wait_limits("n2", [300, 700, 700, 700])
    assert site.limits_w("n1") == [700] * 4


def test_switching_off_lifts_the_caps_of_running_jobs(site):
    site.start("--gres=gpu:2", "--gpu-power=300W")
    site.set_mode("off")
    site.wait_limits("n1", [700] * 4)


def test_slurm_runs_jobs_with_our_files_deleted(site):
    folder = site.lab.etc / "slurm-power"
    for name in ("gpupower.so", "filter.lua"):
        (folder / name).rename(folder / f"{name}.away")
    site.edit_slurm_conf(lambda text: text)
    try:
        assert site.run("srun", "--gres=gpu:1", "echo", "fine") == "fine\n"
    finally:
        for name in ("gpupower.so", "filter.lua"):
            (folder / f"{name}.away").rename(folder / name)
        site.edit_slurm_conf(lambda text: text)
