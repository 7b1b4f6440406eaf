"""The installed suite on separate hosts, with real accounts, on each Slurm release."""

import json

import pytest

from slurm_power.lab.layout import NODE_DRAW_W
from tests.docker.hosts import BASES, HOSTS, NODES, TRAIN, cluster


@pytest.fixture(scope="module", params=BASES)
def running(request):
    with cluster(request.param, suite="yes") as hosts:
        yield hosts


@pytest.fixture
def hosts(running):
    running.cancel_all()
    running.run("login", "slurm-power curtail --clear")
    running.until("every GPU at 700 W", lambda: set(running.limits_w(*NODES)) == {700})
    running.wait_idle()
    return running


def test_doctor_passes_and_a_second_install_changes_nothing(hosts):
    for host in HOSTS:
        assert hosts.run(host, "slurm-power doctor").endswith("Faults: 0. Warnings: 0.\n")
        assert "Nothing changed" in hosts.run(host, "/usr/src/slurm-power/install.sh")
    assert hosts.run("login", "slurm-power doctor", "user1").endswith("Faults: 0. Warnings: 0.\n")


def test_an_ordinary_user_caps_a_job_and_reads_its_energy_on_the_login_node(hosts):
    job = hosts.start("-wn3 --gres=gpu:2 --gpu-power=300W", f"echo cap $SLURM_POWER_CAP_W; {TRAIN}")
    hosts.wait_output(job, "cap 300")
    hosts.wait_output(job, "step 20")
    assert hosts.limits_w("n3") == [300, 300, 700, 700]
    hosts.cancel_all()
    assert hosts.limits_w("n3") == [700] * 4
    report = json.loads(hosts.run("login", f"slurm-power job {job} --json", "user1"))
    assert (report["cap_w"], report["energy_j"] > 1000) == (300, True)
    assert hosts.attempt("login", "ls /etc/slurm/slurm-power.key /var/lib/slurm-power").stdout == ""
    assert "may not fetch" in hosts.attempt("login", "slurm-power config key --fetch", "user1").stderr
    hosts.until("sacct's record", lambda: "CANCELLED" in hosts.run("login", f"sacct -nXj {job} -o state", "user1"))


def test_a_qos_bounds_a_job_at_submit_time_and_on_the_node(hosts):
    show = "--gres=gpu:1 sh -c 'echo $SLURM_POWER_CAP_W $SLURM_POWER_TIER'"
    refusal = "above the maximum for QOS scavenge; ask for 200W to 400W"
    assert refusal in hosts.attempt("login", f"srun --qos=scavenge --gpu-power=500W {show}", "user1").stderr
    assert refusal in hosts.attempt("login", f"srun --gpu-power=500W {show}", "user2").stderr, "it is their default QOS"
    assert hosts.run("login", f"srun {show}", "user2") == "400 flexible\n"
    assert hosts.run("login", f"srun --gpu-power=500W {show}", "user1") == "500 normal\n"
    assert hosts.run("login", f"srun --qos=urgent --power-tier=critical {show}", "user1") == "700 critical\n"

    job = hosts.run(
        "login", "sbatch --parsable -H --gpu-power=650W --gres=gpu:1 --wrap 'echo cap $SLURM_POWER_CAP_W'", "user1"
    ).strip()
    hosts.run("login", f"scontrol update JobId={job} QOS=scavenge && scontrol release {job}", "user1")
    hosts.wait_output(job, "cap 400")


def test_a_job_is_dimmed_evenly_and_runs_again_after_a_gpu_fault(hosts):
    job = hosts.start("-N3 --gres=gpu:4", TRAIN)
    hosts.wait_output(job, "step 10:")
    nodes = hosts.nodes_of(job)
    hosts.run("login", "slurm-power curtail rpp1 --to 60% && slurm-power curtail rpp2 --to 80%")
    hosts.until("one cap", lambda: len(limits_w := set(hosts.limits_w(*nodes))) == 1 and max(limits_w) < 700)

    hosts.lab(f"fault {nodes[0]} xid79")
    hosts.wait_output(job, "resumed from checkpoint")
    assert hosts.run("login", f"sinfo -hn {nodes[0]} -o %E").startswith("pwr:xid79")
    report = json.loads(hosts.run("login", f"slurm-power job {job} --json", "user1"))
    assert (report["dimmed_s"] > 0, report["attempts"][0]["cause"]) == (True, "xid79")
    hosts.lab(f"repair {nodes[0]}")
    hosts.lab(f"fault {nodes[0]} reboot")


def test_a_node_cut_from_the_network_falls_to_its_safe_cap_and_its_panel_keeps_its_budget(hosts):
    (order,) = json.loads(hosts.run("login", "slurm-power curtail rpp1 --to 70% --json"))["curtailments"]
    hosts.wait_output(hosts.start("-wn1 --gres=gpu:4", TRAIN), "step 10:")
    hosts.until("lent watts", lambda: hosts.limits_w("n1") == [700] * 4)
    draws_w = []

    def has_fallen():
        gpus = [gpu for gpu in json.loads(hosts.lab("gpus --json"))["gpus"] if gpu["node"] in ("n1", "n2")]
        draws_w.append(2 * NODE_DRAW_W + sum(gpu["draw_w"] for gpu in gpus))
        return all(gpu["limit_w"] == order["safe_cap_w"] for gpu in gpus[:4]) and gpus[0]["draw_w"] > 400

    hosts.run("login", "slurm-power pause watchdog")  # or the node would suspend its job, and the watchdog move it
    hosts.until("the nodes to hear of it", lambda: not hosts.armed())
    with hosts.cut_off("n1"):
        second = hosts.start("-wn2 --gres=gpu:4", TRAIN)
        hosts.until("the safe cap, under load", has_fallen)
        hosts.until("more steps", lambda: has_fallen() and "step 100:" in hosts.run("login", f"cat slurm-{second}.out"))
        assert 0.7 * order["to_w"] < max(draws_w) <= order["to_w"]
    hosts.until("equal shares", lambda: all(w > order["safe_cap_w"] for w in hosts.limits_w("n1", "n2")))
    assert "lease_expired" in hosts.run("login", "slurm-power events -w n1")
    hosts.until("its heartbeat", lambda: json.loads(hosts.run("login", "slurm-power node n1 --json"))["is_checked"])
    hosts.run("login", "slurm-power unpause")


def test_the_demo(hosts):
    output = hosts.script("demo")
    assert "resumed from checkpoint" in output
    assert output.index("(5 min) was submitted") < output.index("(480 min) was submitted")


def test_an_upgrade_under_a_running_job_loses_no_cap_or_state(hosts):
    job = hosts.start("-wn1 --gres=gpu:2 --gpu-power=300W", TRAIN)
    hosts.run("login", "slurm-power curtail rpp2 --to 90%")
    hosts.wait_output(job, "step 10:")
    before = json.loads(hosts.run("login", f"slurm-power job {job} --json"))
    for host in ("controller", "n1"):
        hosts.run(host, "sed -i 's/^__version__ = \"/&9/' /usr/src/slurm-power/slurm_power/__init__.py")
        assert "Installed." in hosts.run(host, "/usr/src/slurm-power/install.sh")
        assert hosts.run(host, "slurm-power --version").startswith("slurm-power 9")
    for name in ("recorder", "dimmerd", "watchdog", "prioritizer", "agent:n1"):
        hosts.lab(f"kill {name}")
        hosts.lab(f"start {name}")
        assert hosts.limits_w("n1")[:2] == [300, 300]
    assert "rpp2" in hosts.run("login", "slurm-power curtail")
    hosts.cancel_all()
    assert hosts.limits_w("n1") == [700] * 4

    def last_report():
        report = json.loads(hosts.run("login", f"slurm-power job {job} --json"))
        return report["attempts"][0]["has_ended"] and report

    after = hosts.until("the job's last record", last_report)
    assert (len(after["attempts"]), after["energy_is_estimate"], after["energy_j"] > before["energy_j"]) == (
        1,
        False,
        True,
    )
