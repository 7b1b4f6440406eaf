"""A config that includes a generated power tree."""

import json

import pytest

from slurm_power.agent import last_good
from slurm_power.cli.main import main
from slurm_power.config.load import (
    ConfigError,
    LiveConfig,
    config_digest,
    load_config,
    load_contact,
    load_with_text,
    parse_config,
)
from slurm_power.lab.cluster import wait_for
from slurm_power.setup.config_source import Fetched
from slurm_power.setup.install import existing_config_text
from slurm_power.setup.layout import InstallLayout

OWN = 'mode = "enforce"\n{include}\n[[device]]\nname = "hall"\nbudget = "90kW"\n\n[caps]\nmax = "700W"'
TREE = """\
# Generated.
[[hardware]]
nodes = "n[1-2]"
gpus = 4
gpu_max = "700W"
overhead = "300W"

[[device]]
name = "rpp1"
parent = "hall"
budget = "4600W"
nodes = "n[1-2]"
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tree.toml").write_text(TREE)
    (tmp_path / "own.toml").write_text(OWN.format(include='include = "tree.toml"'))
    return tmp_path / "own.toml"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit):
            main(["config", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def budgets_w(config):
    return [device.budget for device in config.device]


@pytest.mark.parametrize(
    "include",
    ['include = "tree.toml" # [x]', "'include'=['{}/tree.toml']", 'include = [ # a ] "\n  "./tree.toml",\n]'],
)
def test_the_joined_text_is_the_same_config_in_one_file(path, include):
    path.write_text(OWN.format(include=include.replace("{}", str(path.parent))))
    config, text = load_with_text(path)
    by_hand = f"{OWN.format(include='')}\n{TREE}"
    assert (config, parse_config(text)) == (parse_config(by_hand),) * 2
    assert config_digest(text) == config_digest(by_hand) == LiveConfig(path).digest


@pytest.mark.parametrize(
    ("tree", "said"),
    [
        (TREE.replace("4600W", "lots"), r"tree.toml:11: device\[1\].budget: "),
        (TREE.replace('"hall"', '"hell"'), r'tree.toml:10: device\[1\].parent: "hell" is not a device'),
        (TREE.replace("gpus = 4", "gpus = four"), "tree.toml:4: not TOML"),
        (TREE + "[caps]\nmin = '1W'", 'tree.toml:13: "caps": an included file holds only'),
        ('include = "own.toml"\n' + TREE, 'tree.toml:1: "include": an included file holds only'),
        ('device = [{name = "x"}]', 'tree.toml:1: "device": an included file holds only'),
        ('[device.meter]\ntype = "redfish"', 'tree.toml:1: "device": an included file holds only'),
        ("# It failed.\n", r"own.toml:2: include: \S+tree.toml holds no power tree"),
        ("", r"own.toml:2: include: \S+tree.toml holds no power tree; generate it again$"),
        (None, r"own.toml:2: include: cannot read \S+tree.toml: No such file"),
    ],
)
def test_a_mistake_in_the_tree_names_its_file_and_line_and_stops_nobody_from_pausing(path, tree, said):
    path.with_name("tree.toml").unlink()
    if tree is not None:
        path.with_name("tree.toml").write_text(tree)
    with pytest.raises(ConfigError, match=said):
        load_config(path)
    assert load_contact(path).controller.hosts


@pytest.mark.parametrize(
    ("own", "said"),
    [
        (OWN.format(include='include = "tree.toml"').replace("700W", "x"), "own.toml:8: caps.max: "),
        (OWN.format(include="include = 7"), "own.toml:2: include: 7 names no file"),
        (OWN.format(include='include = ["\\u0000"]'), "own.toml:2: include: .* names no file"),
        (OWN.format(include="") + '\ninclude = "tree.toml"', "own.toml:9: caps.include: .* move it to the top"),
        (OWN.format(include='"\\u0069nclude" = "tree.toml"'), "include was not followed"),
        (OWN.format(include='include = ["tree.toml", "tree.toml"]'), r'tree.toml:9: device\[1\].name: "rpp1" is used'),
    ],
)
def test_a_mistake_in_the_configs_own_file(path, own, said):
    path.write_text(own)
    with pytest.raises(ConfigError, match=said):
        load_config(path)


def test_check_gives_each_mistakes_file(path, run):
    path.write_text(path.read_text().replace("700W", "x"))
    path.with_name("tree.toml").write_text(TREE.replace("4600W", "lots"))
    mistakes = json.loads(run("check", path, "--json"))["mistakes"]
    assert [(m["file"], m["line"]) for m in mistakes] == [(str(path), 8), (f"{path.parent}/tree.toml", 11)]


def test_a_daemon_follows_the_tree_and_one_that_comes_after_its_include(path):
    live = LiveConfig(path)
    first = live.digest
    path.with_name("tree.toml").write_text(TREE.replace("4600W", "5kW"))
    wait_for("the new tree", live.refresh, 10)
    assert (budgets_w(live.current), live.digest == first) == ([90_000, 5000], False)

    path.write_text(OWN.format(include='include = "later.toml"'))
    with pytest.raises(ConfigError, match="cannot read"):
        wait_for("the edit to settle", live.refresh, 10)
    assert (live.refresh(), budgets_w(live.current)) == (False, [90_000, 5000])
    path.with_name("later.toml").write_text(TREE)
    wait_for("the tree that was missing", live.refresh, 10)
    assert live.digest == first


def test_the_last_good_copy_keeps_the_safe_caps_when_the_tree_is_lost(path, tmp_path):
    path.write_text(f'{path.read_text()}\n[paths]\nrun = "{tmp_path}/run"')
    good = last_good.load_for_hook(path, tmp_path / "run/node/n1")
    path.with_name("tree.toml").write_text("")
    for config in (last_good.load_for_hook(path, tmp_path / "run/node/n1"), last_good.load_at_boot(path, "n1")):
        assert config.safe_caps_w() == good.safe_caps_w() != {}


@pytest.mark.parametrize("tree", [TREE.replace("4600W", "5kW"), TREE.replace("4600W", "lots"), None])
def test_a_fetch_never_takes_away_an_include(path, mocker, capsys, tree):
    """The file may be the controller's own, or shared with it. Every later tree would then be ignored."""
    own = path.read_text()
    mocker.patch("slurm_power.cli.config._fetch", return_value=Fetched(load_with_text(path)[1], b""))
    path.with_name("tree.toml").unlink()
    if tree:
        path.with_name("tree.toml").write_text(tree)
    with pytest.raises(SystemExit, match="1"):
        main(["config", "fetch", "--config", str(path)])
    assert (path.read_text(), "delete that line" in capsys.readouterr().err) == (own, True)


def test_a_fetch_leaves_the_same_files_alone_and_brings_the_tree_to_a_host_with_no_include(path, run, mocker):
    mocker.patch("slurm_power.cli.config._fetch", return_value=Fetched(load_with_text(path)[1], b""))
    path.with_name("tree.toml").write_text(f"# At another time.\n{TREE}")
    assert run("fetch", "--config", path) == "Nothing changed.\n"
    path.write_text(own := OWN.format(include="").replace("[[device]]", '[[device]]\nparent = "in the tree"'))
    assert "Replaced" in run("fetch", "--config", path)
    assert (budgets_w(load_config(path)), path.with_name("own.toml.old").read_text()) == ([90_000, 4600], own)


def test_an_image_includes_its_own_tree_and_not_this_hosts(path, tmp_path):
    path.write_text(OWN.format(include='include = "/tree.toml"'))
    text = existing_config_text(InstallLayout(config=tmp_path.parents[-1] / "own.toml", root=tmp_path))
    assert budgets_w(parse_config(text)) == [90_000, 4600]
