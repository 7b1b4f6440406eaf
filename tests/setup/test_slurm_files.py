"""What install asks of sites with different hooks."""

import socket

import pytest

from slurm_power.config.load import parse_config
from slurm_power.config.review import takeover_problems
from slurm_power.config.schema import Config
from slurm_power.setup import slurm_files, systemd
from slurm_power.setup.config_source import starter_config
from slurm_power.setup.files import write_files
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.site import Site


@pytest.fixture
def layout(tmp_path):
    return InstallLayout(config=tmp_path / "slurm-power.toml", lib=tmp_path / "lib")


def site_with(folder, **settings):
    listed = {key: value if isinstance(value, list) else [str(value)] for key, value in settings.items()}
    return Site(release=(24, 11), conf=str(folder / "slurm.conf"), bin_dir="", settings=listed, nodes={})


def missing_lines_of(site, layout, check):
    write_files(slurm_files.site_scripts(site, layout, ["node"]))
    return [
        missing.line
        for missing in slurm_files.missing_lines(site, Config(), layout, ["node"])
        if missing.check == check
    ]


def test_a_site_with_no_hooks_gets_scripts_that_outlive_us(tmp_path, layout):
    asked = missing_lines_of(site_with(tmp_path), layout, "hooks")
    assert asked == [f"Prolog={tmp_path}/power-prolog.sh", f"Epilog={tmp_path}/power-epilog.sh"]
    assert missing_lines_of(site_with(tmp_path, **dict(line.split("=") for line in asked)), layout, "hooks") == []


def test_a_hook_folder_gets_one_more_script_and_a_single_script_one_more_line(tmp_path, layout):
    (tmp_path / "epilog.sh").write_text("#!/bin/sh\ntheirs\n")
    site = site_with(tmp_path, Prolog=tmp_path / "prolog.d/*", Epilog=tmp_path / "epilog.sh")
    assert missing_lines_of(site, layout, "hooks") == [f"{layout.lib}/epilog || true"]
    assert (tmp_path / "epilog.sh").read_text() == "#!/bin/sh\ntheirs\n"
    assert [path.name for path in (tmp_path / "prolog.d").iterdir()] == ["00-slurm-power.sh"]


def test_a_sites_own_flags_and_plugins_are_kept(tmp_path, layout):
    site = site_with(tmp_path, PrologFlags="X11", JobSubmitPlugins="require_timelimit")
    assert missing_lines_of(site, layout, "prolog-flags") == ["PrologFlags=X11,Alloc"]
    assert missing_lines_of(site, layout, "filter") == ["JobSubmitPlugins=require_timelimit,lua"]


def test_a_script_is_needed_while_it_is_all_that_a_hook_folder_holds(tmp_path):
    conf, ours = tmp_path / "slurm.conf", tmp_path / "00-slurm-power.sh"
    conf.write_text(f"Prolog={tmp_path}/*.sh\n")
    ours.touch()
    assert slurm_files.references_to(conf, None, {ours}) == [f"{conf}:1: Prolog={tmp_path}/*.sh"]
    (tmp_path / "theirs.sh").touch()
    assert slurm_files.references_to(conf, None, {ours}) == []


@pytest.mark.parametrize(
    "line",
    [
        "Prolog=power-prolog.sh",  # A configless slurmd gets it from the controller.
        "Prolog={link}/power-prolog.sh",
        'SlurmdDebug=info Prolog="{link}/power-pro*"',
        "Prolog={link}/theirs.sh",
        "Include %c.conf",
    ],
)
def test_a_script_is_needed_however_slurms_files_lead_to_it(tmp_path, line):
    conf, ours, link = tmp_path / "slurm.conf", tmp_path / "power-prolog.sh", tmp_path / "link"
    link.symlink_to(tmp_path)
    ours.touch()
    (tmp_path / "theirs.sh").write_text(f"#!/bin/sh\n{link}/power-prolog.sh\n")
    (tmp_path / "gpu.conf").write_text(f"Prolog={ours}\n")
    conf.write_text(line.format(link=link))
    assert len(slurm_files.references_to(conf, None, {ours})) == 1


def test_references_are_found_through_includes_but_not_in_comments(tmp_path):
    ours = tmp_path / "power-prolog.sh"
    (tmp_path / "slurm.conf").write_text(f"# Prolog={ours}\nInclude more.conf\nJobSubmitPlugins=lua\n")
    (tmp_path / "more.conf").write_text(f'\r\nprolog="{ours}"\r\nEpilog={ours}.other\r\n')
    assert slurm_files.references_to(tmp_path / "slurm.conf", None, {ours}) == [
        f'{tmp_path}/more.conf:2: prolog="{ours}"'
    ]
    assert (
        "JobSubmitPlugins" in slurm_files.references_to(tmp_path / "slurm.conf", None, {tmp_path / "job_submit.lua"})[0]
    )


@pytest.mark.parametrize(
    ("script", "is_wired"),
    [
        ("exit 0\n{call}", False),
        ("if x; then\n  exit 1\nfi\n{call}\nexit 0", True),
        ("exec 2>/dev/null\n{call}", True),
        ("run-parts {folder}", True),
    ],
)
def test_our_line_counts_only_where_the_script_reaches_it(tmp_path, layout, script, is_wired):
    call = slurm_files.hook_call(layout.lib, "prolog")
    (tmp_path / "more.d").mkdir()
    (tmp_path / "more.d/50-power").write_text(f"#!/bin/sh\n{call}\n")
    (tmp_path / "prolog.sh").write_text("#!/bin/sh\n" + script.format(call=call, folder=tmp_path / "more.d"))
    assert (
        call not in missing_lines_of(site_with(tmp_path, Prolog=tmp_path / "prolog.sh"), layout, "hooks")
    ) == is_wired


@pytest.mark.parametrize(
    ("tail", "consequence"),
    [("{}\nreturn 0", None), ("return 0\n{}", "syntax error"), ("--[[\n{}\n]]", "does not load")],
)
def test_a_filter_line_that_lua_never_runs(tmp_path, layout, tail, consequence):
    script = "function slurm_job_submit()\n  return 0\nend\n" + tail.format(slurm_files.filter_call(layout.lib))
    (tmp_path / "job_submit.lua").write_text(script)
    found = slurm_files.missing_lines(site_with(tmp_path, JobSubmitPlugins="lua"), Config(), layout, ["controller"])
    assert [consequence in missing.consequence for missing in found if missing.check == "filter"] == (
        [True] if consequence else []
    )


def test_a_node_whose_prolog_is_missing_is_told_that_it_will_drain(tmp_path, layout):
    found = slurm_files.missing_lines(site_with(tmp_path, Prolog=tmp_path / "gone.sh"), Config(), layout, ["node"])
    assert "matches no file here" in found[0].consequence


def test_a_backup_controller_gets_the_filter_but_no_daemon(tmp_path, layout):
    site = site_with(tmp_path, SlurmctldHost=["elsewhere(192.0.2.1)", socket.gethostname().upper() + ".example.org"])
    assert (site.local_roles, site.is_backup_here) == (["controller"], True)
    names = {item.path.name for item in systemd.unit_files(Config(), layout, site.local_roles, site, None)}
    assert names == {"slurm-power.target", "slurm-power-filter.path", "slurm-power-filter.service"}


@pytest.mark.parametrize(
    ("hosts", "daemons"), [("first", []), ("first,10.9.8.7", ["dimmerd", "watchdog", "prioritizer", "pager"])]
)
def test_a_backup_controller_runs_the_standbys_if_it_is_listed(tmp_path, layout, hosts, daemons):
    site = site_with(tmp_path, SlurmctldHost=["first", f"{socket.gethostname()}(10.9.8.7)"])
    units = systemd.unit_files(Config(controller={"hosts": hosts}), layout, ["controller"], site, None)
    assert [unit.path.name for unit in units if unit.path.suffix == ".service"] == [
        f"slurm-power-{name}.service" for name in (*daemons, "filter")
    ]


def test_with_a_backup_the_starter_shares_a_folder_that_all_daemons_but_dimmerd_may_write(tmp_path, layout):
    site = site_with(tmp_path, SlurmctldHost=[socket.gethostname(), "second"], StateSaveLocation="/nfs/state")
    config = parse_config(starter_config(site))
    assert takeover_problems(config) == []
    units = systemd.unit_files(config, layout, ["controller"], site, None)
    writers = [u.path.stem for u in units if b"\nReadWritePaths=-/nfs/state/slurm-power\n" in bytes(u.content)]
    assert writers == [f"slurm-power-{name}" for name in ("watchdog", "prioritizer", "recorder")]
    alone = site_with(tmp_path, SlurmctldHost="first", StateSaveLocation="/nfs/state")
    assert parse_config(starter_config(alone)).paths.shared is None


def test_each_service_logs_under_its_own_name(tmp_path, layout):
    site = site_with(tmp_path, SlurmctldHost=socket.gethostname())
    units = systemd.unit_files(Config(), layout, ["controller", "node"], site, None)
    services = [unit for unit in units if unit.path.suffix == ".service" and isinstance(unit.content, bytes)]
    assert {f"\nSyslogIdentifier={unit.path.stem}\n".encode() in unit.content for unit in services} == {True}


def test_an_upgrade_restarts_each_daemon_once(tmp_path, monkeypatch):
    (tmp_path / "systemctl").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    systemd.start_units(["a.service", "all.target"], restart=True)
    systemd.start_units([], restart=True)
    assert (tmp_path / "systemctl.log").read_text() == "restart a.service\nstart a.service all.target\n"
