"""install and uninstall beside a real Slurm, into folders of the test's own. tests/docker has them on whole hosts."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from slurm_power.cli.main import main
from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.lab.cluster import ask_service_manager
from slurm_power.lab.services import service_names
from slurm_power.libraries import NOT_ON_NODES
from slurm_power.prioritizer.state import FactorLedger
from slurm_power.service.pause import pause_file
from slurm_power.setup.doctor.run import run_checks
from slurm_power.setup.install import apply_plan, plan_host
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import Site
from slurm_power.setup.uninstall import Uninstaller
from slurm_power.slurm import reservations
from slurm_power.slurm.records import SlurmError

SPEC = {"nodes": 2}
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
SYSTEMCTL = """#!/bin/sh
case $1 in
is-active) shift && for _ in "$@"; do echo active; done ;;
restart) [ -e "$0.fixed" ] || { printf 'Job for %s.service failed.\\nSee the log.\\n' a b >&2; exit 1; } ;;
esac
"""


@pytest.fixture
def layout(site, tmp_path):
    return InstallLayout(
        config=site.lab.config_path,
        lib=tmp_path / "lib",
        units=tmp_path / "units",
        command=tmp_path / "bin/slurm-power",
        share=tmp_path / "share",
    )


@pytest.fixture
def image(tmp_path):
    (tmp_path / "image/usr/bin").mkdir(parents=True)
    (tmp_path / "image/usr/bin" / PYTHON).touch()
    return tmp_path / "image"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def stop_the_suite(site):
    for name in service_names(site.lab):
        if not name.startswith(("slurm", "munge")):
            ask_service_manager(site.lab, "kill", name)


def test_a_second_install_changes_nothing_and_takes_no_role_away(layout, site):
    theirs = (site.lab.etc / "job_submit.lua").read_bytes()
    first = plan_host(layout)
    assert first.roles == ["controller", "node"]
    apply_plan(first)
    assert plan_host(layout).changes == []
    assert (site.lab.etc / "job_submit.lua").read_bytes() == theirs
    assert site.run(layout.command, "--version").startswith("slurm-power ")
    assert {item.path.name for item in plan_host(layout, ["login"]).changes} == {"manifest.json"}
    with pytest.raises(SlurmPowerError, match='Slurm has no node "n9"'):
        plan_host(layout, node="n9")


def test_a_unit_that_does_not_start_hides_nothing_and_is_restarted_by_the_next_install(
    layout, tmp_path, monkeypatch, capsys
):
    systemctl = tmp_path / "systemctl"
    systemctl.write_text(SYSTEMCTL)
    systemctl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("slurm_power.setup.systemd.manages", lambda _: True)
    monkeypatch.setattr("slurm_power.cli.install._layout", lambda *_: layout)
    monkeypatch.setattr("slurm_power.cli.install.manual_files", lambda *_: [])

    def install(*options):
        with pytest.raises(SystemExit) as ended:
            main(["install", *options])
        return ended.value.code, *capsys.readouterr()

    status, out, err = install()
    assert (status, f"Wrote {layout.lib}/prolog\n" in out, "Add to " in out, "Not finished" in out) == (1, *[True] * 3)
    assert err.startswith("slurm-power: Job for a.service failed.\nslurm-power: Job for b.service failed.\n")
    assert "a.service" in json.loads(install("--json")[1])["error"]
    (tmp_path / "systemctl.fixed").touch()
    second, third = (json.loads(install("--json")[1]) for _ in range(2))
    assert (second["changed"], second["written"], "slurm-power-agent.service" in second["started"]) == (True, [], True)
    assert (third["changed"], third["started"]) == (False, [])


def test_with_slurm_down_install_goes_by_the_last_one_and_a_forced_uninstall_goes_on(layout, tmp_path, monkeypatch):
    paths = f'[paths]\nstate = "{tmp_path}/state"\nrun = "{tmp_path}/run"\nkey = "{tmp_path}/key"\n'
    own = re.sub(r"(?s)\[paths\].*?\n\n", paths, layout.config.read_text())
    layout = replace(layout, config=tmp_path / "own.toml")
    layout.config.write_text(own)
    apply_plan(plan_host(layout))
    for module in ("install", "uninstall"):
        monkeypatch.setattr(f"slurm_power.setup.{module}.read_site", Mock(side_effect=SlurmError("no answer")))
    (layout.lib / "gpupower.so").write_text("outdated")
    assert [item.path.name for item in plan_host(layout).changes] == ["gpupower.so"]
    with pytest.raises(SlurmPowerError, match="only while slurmctld runs"):
        Uninstaller(layout, print).run()
    Uninstaller(layout, print, force=True).run()
    assert not layout.lib.exists()
    with pytest.raises(SlurmPowerError, match="no answer"):
        plan_host(layout)


@pytest.mark.parametrize("others", [[], ["controller"]])
def test_a_host_that_slurm_knows_by_another_name_keeps_it_and_its_other_roles(layout, monkeypatch, others):
    monkeypatch.setattr(Site, "local_nodes", [])
    monkeypatch.setattr(Site, "_controllers_here", [bool(others)])
    apply_plan(plan_host(layout, node="n2"))
    upgrade = plan_host(layout)
    assert (upgrade.roles, upgrade.changes) == ([*others, "node"], [])
    assert "agent --node n2" in upgrade.daemons_to_start_by_hand
    assert " agent --node n2\n" in (layout.units / "slurm-power-agent.service").read_text()


def test_doctor_reads_the_gpus_of_a_host_that_slurm_knows_by_another_name(site, layout, monkeypatch):
    monkeypatch.setattr(Site, "local_nodes", [])
    monkeypatch.setattr("slurm_power.setup.slurm_files.plugin_line", lambda _: None)  # It leads to the lab's own files.
    apply_plan(plan_host(layout, node="n2"))
    site.cli("lab", "fault", "n2", "no-persistence")
    result = next(result for check, result in run_checks(layout) if check == "gpus")
    assert "n2: persistence mode is off" in result.message


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(layout):
    apply_plan(plan_host(layout))
    units = sorted(layout.units.glob("slurm-power*"))
    assert len(units) == 8
    # systemd sets these up for the mkdir too, and fails the unit for a folder that is missing and has no dash.
    writable = [line for unit in units for line in unit.read_text().splitlines() if line.startswith("ReadWritePaths=")]
    assert {path[0] for line in writable for path in line.split("=")[1].split()} == {"-"}
    done = subprocess.run(["systemd-analyze", "verify", "--man=no", *units], capture_output=True, text=True)
    # An unknown key is only a warning, so any word about our units counts.
    assert (done.returncode, [line for line in done.stderr.splitlines() if "slurm-power" in line]) == (0, [])


def test_a_daemon_tells_systemd_that_it_is_ready_and_alive(site, layout):
    apply_plan(plan_host(layout))
    unit = (layout.units / "slurm-power-agent.service").read_text()
    commands = {
        line.split("=")[0]: line.split("=", 1)[1].lstrip("-+").split()
        for line in unit.splitlines()
        if line.startswith("Exec")
    }
    safe_w = site.json("curtail", "rpp1", "--to", "70%")["curtailments"][0]["safe_cap_w"]
    site.start("-wn1", "--gres=gpu:1")
    ask_service_manager(site.lab, "kill", "agent:n1")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0slurm-power-test-{os.getpid()}")
        systemd.settimeout(60)
        agent = subprocess.Popen(commands["ExecStart"], env={"NOTIFY_SOCKET": f"@slurm-power-test-{os.getpid()}"})
        try:
            # An agent shows life while it waits for its first look at the GPUs, too.
            site.until("the agent to be ready", lambda: systemd.recv(99) == b"READY=1")
            assert [systemd.recv(99) for _ in range(2)] == [b"WATCHDOG=1", b"WATCHDOG=1"]
            site.until("lent watts", lambda: site.limits_w("n1")[0] == 700)
        finally:
            agent.kill()
            agent.wait()
    site.run(*commands["ExecStopPost"])
    assert site.limits_w("n1")[0] == safe_w


def test_a_node_gets_the_key_from_the_controller(site, tmp_path):
    (tmp_path / "own.toml").write_text(site.first_config.replace(f"{site.lab.etc}/slurm-power.key", f"{tmp_path}/key"))
    site.cli("config", "key", "--fetch", "--config", tmp_path / "own.toml")
    assert (tmp_path / "key").read_bytes() == (site.lab.etc / "slurm-power.key").read_bytes()
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_an_image_is_made_from_a_bundle_with_no_compiler_or_slurm(site, image, tmp_path):
    site.cli("install", "--make-bundle", tmp_path / "bundle", "--config", tmp_path / "none.toml")
    offline = {"PATH": "/nonexistent", "SLURM_CONF": "/nonexistent"}

    def run(*arguments):
        argv = [sys.executable, "-m", "slurm_power", *arguments, "--root", image]
        return subprocess.run(argv, env=offline, capture_output=True, text=True, check=True).stdout

    before = files_in(image)
    (image / "usr/local/share/man").mkdir(parents=True)
    assert "Would write /usr/local/lib/slurm-power/prolog" in run(
        "install", "--bundle", tmp_path / "bundle", "--dry-run"
    )
    assert files_in(image) == before
    run("install", "--bundle", tmp_path / "bundle")
    assert "Nothing changed" in run("install", "--bundle", tmp_path / "bundle")

    assert not [name for name in files_in(image) | files_in(tmp_path / "bundle") if name.endswith(".key")]
    assert (image / "etc/systemd/system/multi-user.target.wants/slurm-power-agent.service").is_symlink()
    assert (
        "/opt/slurm-power/image/bin/python -I /opt/slurm-power/image/"
        in (image / "usr/local/lib/slurm-power/prolog").read_text()
    )
    assert {"man/man1/slurm-power.1", "bash-completion/completions/slurm-power"} < files_in(image / "usr/local/share")
    starter = image / "etc/slurm/slurm-power.toml"
    assert load_config(starter).mode == "observe"
    starter.write_text(
        starter.read_text()
        .replace("\n# [[", "\n[[")
        .replace("\n# nodes", "\nnodes")
        .replace("\n# gpu", "\ngpu")
        .replace("\n# overhead", "\noverhead")
        .replace("\n# name", "\nname")
        .replace("\n# budget", "\nbudget")
    )
    assert set(load_config(starter).tree.feeds) == {"n1", "n2"}
    # -S: with nothing but what is in the image.
    packages = image / "opt/slurm-power/image/lib" / PYTHON / "site-packages"
    code = "import slurm_power.agent.daemon, slurm_power.gpu.nvml, slurm_power.setup.doctor.run"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=packages, check=True)

    assert not [name for name in NOT_ON_NODES if (packages / name).exists()]
    run("install", "login", "--bundle", tmp_path / "bundle")
    code = "import highspy, matplotlib.figure, scipy.fft"
    subprocess.run([sys.executable, "-BS", "-c", code], cwd=packages, check=True)

    shutil.rmtree(tmp_path / "bundle/more-packages")
    refusal = site.attempt("slurm-power", "install", "--root", image, "--bundle", tmp_path / "bundle").stderr
    assert "was made on a compute node" in refusal

    assert "Keeping /etc/slurm/slurm-power.toml" in run("uninstall")
    run("uninstall", "--purge")
    assert files_in(image) == before
    assert [path.name for path in (image / "usr/local/share").rglob("*")] == ["man"]


@pytest.mark.slow
def test_an_image_that_would_not_work_is_refused(site, image, tmp_path):
    (image / "etc").symlink_to(tmp_path)
    assert "leads out of" in site.attempt("slurm-power", "install", "--root", image).stderr
    (image / "etc").unlink()
    (image / "usr/bin" / PYTHON).unlink()
    assert f"has no /usr/bin/{PYTHON}" in site.attempt("slurm-power", "install", "--root", image).stderr
    assert "is no bundle" in site.attempt("slurm-power", "install", "--root", image, "--bundle", tmp_path).stderr
    assert files_in(image) == set()


def test_uninstall_refuses_while_slurm_names_our_files_or_a_daemon_runs(site, layout):
    apply_plan(plan_host(layout))
    plugstack = site.lab.etc / "plugstack.conf"
    first = plugstack.read_text()
    plugstack.write_text(f"{first}optional {layout.lib}/gpupower.so\n")
    with pytest.raises(SlurmPowerError, match=r"nothing was removed:\n.*plugstack.conf:2: optional"):
        Uninstaller(layout, print).run()
    printed = []
    Uninstaller(layout, printed.append, dry_run=True, force=True).run()
    assert any(line.startswith("Take this line out") and "plugstack.conf:2" in line for line in printed)
    plugstack.write_text(first)
    with pytest.raises(SlurmPowerError, match="dimmerd still runs"):
        Uninstaller(layout, print).run()
    assert plan_host(layout).changes == []


def test_the_shared_folder_is_made_checked_and_purged(site, layout, tmp_path):
    shared, state = tmp_path / "mount/shared", tmp_path / "state"
    paths = f'[paths]\nshared = "{shared}"\nstate = "{state}"\nrun = "{tmp_path}/run"\nkey = "{tmp_path}/key"\n'
    layout = replace(layout, config=tmp_path / "own.toml")
    layout.config.write_text(re.sub(r"(?s)\[paths\].*?\n\n", paths, site.first_config))

    def verdict():
        return next(result for check, result in run_checks(layout) if check == "shared")

    with pytest.raises(SlurmPowerError, match=r"cannot make the shared folder .* mount it"):
        apply_plan(plan_host(layout))
    assert "is missing" in verdict().message
    shared.parent.mkdir()
    apply_plan(plan_host(layout))
    assert verdict().level == ("ok" if os.geteuid() == 0 else "fault")

    site.start("-N2", "--gres=gpu:4")
    job_id = site.submit("--gres=gpu:4", "--wrap", "true")
    site.until("a site factor", lambda: site.slurm.site_factors().get(job_id))
    ask_service_manager(site.lab, "kill", "prioritizer")
    FactorLedger(load_config(layout.config).paths).save({str(job_id): [site.slurm.site_factors()[job_id]]})
    pause_file(shared, "watchdog").touch()
    (state / "recorder").mkdir(parents=True)
    Uninstaller(layout, print, purge=True).run()
    assert (site.slurm.site_factors()[job_id], shared.exists()) == (0, False)


def test_removing_a_backup_leaves_slurm_alone_while_the_first_controller_runs(site, layout, tmp_path, monkeypatch):
    monkeypatch.setattr(Site, "_controllers_here", [False, True])
    monkeypatch.setattr(Site, "daemons_here", lambda *_: ())
    paths = f'[paths]\nstate = "{tmp_path}/state"\nrun = "{tmp_path}/run"\nkey = "{tmp_path}/key"\n'
    layout = replace(layout, config=tmp_path / "own.toml")
    layout.config.write_text(re.sub(r"(?s)\[paths\].*?\n\n", paths, site.first_config))
    reservation = ("ReservationName=slurm-power-7", "StartTime=now+500days", "Duration=5", "Nodes=n1", "Users=root")
    site.run("scontrol", "create", "reservation", *reservation)

    def left_by_a_removal():
        apply_plan(plan_host(layout, ["controller"]))
        Uninstaller(layout, print).run()
        return reservations.names(site.slurm)

    assert left_by_a_removal() == ["slurm-power-7"]
    ask_service_manager(site.lab, "kill", "recorder")
    assert left_by_a_removal() == []


@pytest.mark.parametrize("release_caps", [False, True])
def test_uninstall_takes_back_what_is_ours_and_only_that(site, layout, release_caps):
    apply_plan(plan_host(layout))
    safe_w = site.json("curtail", "rpp1", "--to", "70%")["curtailments"][0]["safe_cap_w"]
    site.start("-wn1", "--gres=gpu:1", "--gpu-power=300W")
    site.until("the curtailment on n1", lambda: site.limits_w("n1")[1] < 700)
    ours, theirs = (site.submit("-wn1", "--gres=gpu:4", "--wrap", "true") for _ in range(2))
    site.until("site factors", lambda: all(site.slurm.site_factors().get(job) for job in (ours, theirs)))
    site.set_factor_by_hand(theirs, 77777)
    site.cli("lab", "fault", "n2", "xid63")
    site.wait_event("drain", node="n2")
    for name in ("slurm-power-7", "maintenance"):
        when = "StartTime=now+400days" if name == "maintenance" else "StartTime=now+500days"
        site.run(
            "scontrol", "create", "reservation", f"ReservationName={name}", when, "Duration=5", "Nodes=n1", "Users=root"
        )
    stop_the_suite(site)

    printed = []
    Uninstaller(layout, printed.append, dry_run=True, release_caps=release_caps).run()
    assert (plan_host(layout).changes, site.limits_w("n1")[0]) == ([], 300)
    printed.clear()
    Uninstaller(layout, printed.append, release_caps=release_caps).run()

    assert site.limits_w("n1") == [700 if release_caps else safe_w] * 4
    assert any("nvidia-smi -i 0 -pl 700" in line for line in printed) != release_caps
    assert (site.slurm.site_factors()[ours], site.slurm.site_factors()[theirs]) == (0, 77777)
    assert reservations.names(site.slurm) == ["maintenance"]
    assert any(line.startswith("n2 stays drained (pwr:xid63") for line in printed)
    assert files_in(Path(layout.lib).parent) == set()
    assert site.lab.config_path.exists()
    reservations.delete(site.slurm, "maintenance")
