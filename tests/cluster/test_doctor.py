"""`doctor` passes the lab, and names each mistake that is planted in it."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from slurm_power.config.load import parse_config
from slurm_power.lab.cluster import ask_service_manager
from slurm_power.setup.doctor.endpoints import check_fences
from slurm_power.setup.doctor.results import CheckContext
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import SiteNode, read_site

SPEC = {"nodes": 2}


def diagnosis(site, *options):
    done = site.attempt("slurm-power", "doctor", "--json", *options)
    report = json.loads(done.stdout)
    assert done.returncode == (1 if report["faults"] else 0)
    bad = [check for check in report["checks"] if check["level"] in ("fault", "warning")]
    assert all(check["fix"] for check in bad)
    return [f"{check['level']} {check['check']}: {check['message']} => {check['fix']}" for check in bad]


def assert_named(site, *expected, options=()):
    found = diagnosis(site, *options)
    assert [text for text in expected if not any(text in line for line in found)] == [], found


def wait_named(site, text):
    site.until(f"doctor to say {text!r}", lambda: any(text in line for line in diagnosis(site)))


@contextmanager
def edited(path, old, new):
    before = path.read_bytes()
    assert old.encode() in before
    path.write_bytes(before.replace(old.encode(), new.encode()))
    try:
        yield
    finally:
        path.write_bytes(before)


def test_the_lab_passes(site):
    assert diagnosis(site) == []


def test_what_is_said_of_fences(site):
    real = read_site(site.slurm)

    def fence_report(text, slurm=real):
        layout = InstallLayout(config=site.lab.config_path)
        found = check_fences(CheckContext(parse_config(text), "", slurm, layout, ["controller"], None))
        return "\n".join(f"{result.level}: {result.message}" for result in found)

    text, nodes = site.first_config, 'type = "redfish"\nnodes = "n[1-2]"'
    assert fence_report(text) == "ok: the fence gives the power state of 2 nodes"
    assert re.fullmatch(r"note: there is no .*wait for Slurm's own SlurmdTimeout.*", fence_report(""))
    assert "note: there is no [[fence]] for n2:" in fence_report(text.replace(nodes, nodes.replace("[1-2]", "1")))
    assert "warning: [[fence]] names n3," in fence_report(text.replace(nodes, nodes.replace("2", "3")))
    assert "note: n2 is among the controllers" in fence_report(
        text.replace('hosts = "127.0.0.1', 'hosts = "127.0.0.1,n2')
    )
    assert "fault: n1's fence: it answered HTTP 401" in fence_report(text.replace('"admin"', '"guest"'))
    aliased = replace(real, settings={"SlurmctldHost": ["head(10.0.0.1)"]}, nodes={"n1": SiteNode("head.site", 4)})
    assert "fault: n1 runs slurmctld" in fence_report(text, aliased)
    assert site.cli("doctor").endswith("Faults: 0. Warnings: 0.\n")


def test_mistakes_in_slurm_conf(site, tmp_path):
    rival = tmp_path / "exclusive-gpu"
    rival.write_text("#!/bin/sh\n# /usr/local/lib/slurm-power/prolog\nnvidia-smi -i 0 -pl 700\n")
    first = site.lab.slurm_conf.read_text()
    ours = ("Prolog=", "Epilog=", "PrologFlags", "JobSubmitPlugins", "PriorityType", "JobFileAppend", "RebootProgram")
    kept = "".join(line for line in first.splitlines(True) if not line.startswith(ours))
    site.edit_slurm_conf(lambda _: f"{kept}Prolog={rival}\nPriorityType=priority/basic\nJobRequeue=0\nKillWait=300\n")
    site.configure(site.with_watchdog('remedies = "reboot"'))
    try:
        assert_named(
            site,
            f"fault hooks: Prolog={rival} does not call ours",
            f"fault hooks: Slurm cannot run {rival}",
            "fault hooks: Slurm has no Epilog",
            "=> add to slurm.conf: PrologFlags=Alloc",
            "=> add to slurm.conf: JobSubmitPlugins=lua",
            "fault priority: PriorityType is priority/basic",
            "=> add to slurm.conf: JobFileAppend=1",
            "fault requeue: with JobRequeue=0",
            "fault recovery: `remedies` has reboot",
            "warning recovery: KillWait is 300 s",
            f"fault other-tools: {rival}:3 (Prolog) sets power limits too",
        )
    finally:
        site.edit_slurm_conf(lambda _: first)


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("slurm-power/gpupower.so", "built for Slurm 0x1", "built for Slurm 0x2", "fault plugin: "),
        ("plugstack.conf", "optional", "# optional", "does not load the plugin"),
        ("plugstack.conf", "optional", "required", "a missing plugin would fail every job"),
        ("plugstack.conf", "run_dir=", "run_dir=/old", "jobs do not see their caps"),
        ("slurm-power/prolog", sys.executable, "/old/python", "runs /old/python, which is gone"),
        ("job_submit.lua", "pcall", "-- pcall", "does not load our filter"),
        (
            "job_submit.lua",
            'filter.lua")',
            'filter.lua")\nfunction slurm_job_submit() return 0 end',
            "before both of its functions",
        ),
        ("slurm-power/filter.lua", "700", "900", "older than the config => run `slurm-power config filter`"),
        ("gres.conf", "nvidia3", "nvidia9", 'fault numbering: n1: Slurm\'s GPU "1" is none of the 4'),
    ],
)
def test_a_mistake_in_a_file(site, file, old, new, expected):
    with edited(site.lab.etc / file, old, new):
        assert_named(site, expected)


@pytest.mark.parametrize(
    ("file", "mode", "expected"),
    [
        ("slurm-power.key", 0o644, "has mode 644, so others can use it => run chmod 600"),
        ("slurm-power/prolog", 0o777, "fault permissions: anybody can write to"),
        ("slurm-power", 0o777, "fault permissions: anybody can write to"),
        ("slurm-power.toml", 0o600, "fault permissions: users cannot read"),
    ],
)
def test_a_wrong_permission(site, file, mode, expected):
    path = site.lab.etc / file
    before = path.stat().st_mode
    path.chmod(mode)
    try:
        assert_named(site, expected)
    finally:
        path.chmod(before)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("FloorPDUs/rpp2", "FloorPDUs/gone", "fault meters: rpp2's meter: it answered HTTP 404"),
        ('nodes = "n2"\n', "", "fault tree: n2 is in no [[device]]"),
        ("gpus = 4", "gpus = 2", "but its [[hardware]] says 2 of 700 W"),
        ('max = "700W"\nmax_tier', 'max = "650W"\nmax_tier', "differs from the controller's config"),
        ("version = 1", "verison = 1", "verison: unknown key => did you mean version?"),
    ],
)
def test_a_mistake_in_this_hosts_config(site, tmp_path, old, new, expected):
    assert old in site.first_config
    (tmp_path / "own.toml").write_text(site.first_config.replace(old, new))
    assert_named(site, expected, options=("--config", tmp_path / "own.toml"))


def test_persistence_mode_and_a_tool_that_resets_limits(site):
    site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    site.cli("lab", "fault", "n1", "limit-reset")
    site.cli("lab", "fault", "n2", "no-persistence", "--gpu", 3)
    site.wait_event("limit_reset")
    assert_named(site, "fault gpus: n2: persistence mode is off on GPU 3", "changed our limits on n1")


@pytest.mark.slow
def test_a_silent_agent_and_a_silent_daemon(site):
    site.cli("lab", "kill", "agent:n2")
    site.cli("lab", "kill", "watchdog")
    wait_named(site, "fault agents: the agent of n2 has not been heard from")
    wait_named(site, "fault daemons: watchdog has not been heard from")
    site.cli("lab", "kill", "recorder")
    assert_named(site, "fault daemons: the recorder does not answer")


def test_a_node_with_another_config_is_named_and_can_fetch_the_controllers(site, tmp_path):
    own = tmp_path / "own.toml"
    own.write_text(site.first_config.replace('min = "200W"', 'min = "250W"'))
    ask_service_manager(site.lab, "kill", "agent:n2")
    agent = subprocess.Popen(["slurm-power", "agent", "--node", "n2", "--config", own], env=site.environment)
    try:
        wait_named(site, "fault same-config: the config on n2 differs")
        assert "Replaced" in site.cli("config", "fetch", "--config", own)
        assert own.read_text() == site.first_config
        site.until("n2 to agree", lambda: not any("same-config" in line for line in diagnosis(site)))
    finally:
        agent.terminate()
        agent.wait()
